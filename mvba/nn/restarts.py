"""Restarts: a second look at an image in which the slots missed something."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mvba.nn.decoders import Decoded
from mvba.nn.layers import VISIBLE_AREA

_SAMPLES = 32  # pixels along a side at which a restart is judged
_MISSED = 0.6  # the squared error around a pixel, in the inputs' units, that calls for a restart
_SLOT_COST = 1e-3  # of a slot in use, so that a spare one does not take a sliver
_NEEDED_GAIN = 0.95  # a restart must bring the loss below this share of what it was


def better_places(
    inputs: Tensor,
    features: Tensor,
    places: Tensor,
    reconstructed: Tensor,
    masks: Tensor,
    decode_from: Callable[[Tensor, Tensor, Tensor], Decoded],
) -> Tensor:
    """Restarts each object slot in turn where the error is largest, and keeps the best try.

    Args:
        inputs: What the model reconstructs, B x C x H x W.
        features: The encoder's output, B x F x h x w.
        places: The cells at which the slots began, B x K.
        reconstructed: What the present slots make of the inputs, B x C x H x W.
        masks: Their masks, B x K x H x W.
        decode_from: Takes features, other places and pixels. It binds anew, and decodes.

    Returns:
        The cells to begin at instead.
    """
    image_size = inputs.shape[2]
    height, width = features.shape[2:]
    step = max(1, image_size // _SAMPLES)
    lines = torch.arange(step // 2, image_size, step, device=inputs.device)
    pixels = (lines[:, None] * image_size + lines).flatten()
    cell_rows = lines[:, None] * height // image_size
    cells = (cell_rows * width + lines * width // image_size).flatten()  # of each of those pixels
    target = inputs.flatten(2)[:, :, pixels]

    def judge(mixture: Tensor, shares: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the loss of each image, and the error of each pixel."""
        errors = (mixture - wanted).square().mean(1)
        slots_in_use = (shares[:, 1:].mean(2) / VISIBLE_AREA).clamp(max=1).sum(1)
        return errors.mean(1) + _SLOT_COST * slots_in_use, errors

    losses, errors = judge(
        reconstructed.flatten(2)[:, :, pixels], masks.flatten(2)[:, :, pixels], target
    )
    local_errors = F.avg_pool2d(errors.view(-1, 1, len(lines), len(lines)), 3, 1, 1)
    worst = local_errors.flatten(1).max(1)
    missed = (worst.values > _MISSED).nonzero()[:, 0]
    if not len(missed):
        return places

    best_places = places.clone()
    loss_to_beat = _NEEDED_GAIN * losses[missed]
    for slot in range(1, places.shape[1]):
        moved = places[missed]
        moved[:, slot] = cells[worst.indices[missed]]
        decoded = decode_from(features[missed], moved, pixels.expand(len(missed), -1))
        losses, _ = judge(decoded.mixture, decoded.masks, target[missed])
        best_places[missed] = moved.where((losses < loss_to_beat)[:, None], best_places[missed])
        loss_to_beat = loss_to_beat.fmin(losses)
    return best_places
