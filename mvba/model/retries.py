"""A second look at an image in which the first slots missed something."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mvba.model.outputs import VISIBLE, Binding, Painting

_SAMPLES = 32  # pixels along a side at which a try is judged
_MISSED = 0.6  # squared error around a pixel, in the inputs' units, from which to try again
_SLOT_COST = 1e-3  # of a slot in use, so that a spare one does not take a sliver
_GAIN = 0.95  # a try must bring the loss below this share of what it was


def better_places(
    inputs: Tensor,
    first: Binding,
    places: Tensor,
    bind: Callable[[Tensor, Tensor], Binding],
    paint: Callable[[Tensor, Tensor, Tensor], Painting],
) -> Tensor:
    """Starts each object slot in turn where the inputs are rebuilt worst, and keeps the best try.

    `places` are the cells B x K at which the slots of `first` began. `bind` takes features and
    places. Only the inputs judge a try: no true mask is seen.
    """
    side, (height, width) = inputs.shape[2], first.features.shape[2:]
    step = max(1, side // _SAMPLES)
    lines = torch.arange(step // 2, side, step, device=inputs.device)
    pixels = (lines[:, None] * side + lines).flatten()
    cells = (lines[:, None] * height // side * width + lines * width // side).flatten()

    def judged(bound: Binding, target: Tensor) -> tuple[Tensor, Tensor]:
        out = paint(bound.slots, bound.maps, pixels.expand(len(target), -1))
        errors = (out.mixture - target).square().mean(1)
        used = (out.masks[:, 1:].mean(2) / VISIBLE).clamp(max=1).sum(1)
        return errors.mean(1) + _SLOT_COST * used, errors

    target = inputs.flatten(2)[:, :, pixels]
    loss, errors = judged(first, target)
    worst = F.avg_pool2d(errors.view(-1, 1, len(lines), len(lines)), 3, 1, 1).flatten(1).max(1)
    rows, best = (worst.values > _MISSED).nonzero()[:, 0], places.clone()
    least = _GAIN * loss[rows]
    for slot in range(1, places.shape[1]) if len(rows) else ():
        moved = places[rows]
        moved[:, slot] = cells[worst.indices[rows]]
        loss = judged(bind(first.features[rows], moved), target[rows])[0]
        best[rows] = moved.where((loss < least)[:, None], best[rows])
        least = least.fmin(loss)
    return best
