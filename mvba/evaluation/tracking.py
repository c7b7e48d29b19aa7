"""Follows objects through a clip with any image model."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from datamodules.batches import as_floats
from datamodules.clips import Clip
from datamodules.readers.base import Item
from datamodules.readers.images import crop_box, fit_image
from datamodules.sample import IGNORE
from datamodules.utils.errors import require
from mvba.evaluation.prediction import segments_in
from mvba.evaluation.sources import ModelSource, open_model
from mvba.metrics.video import ClipScores
from mvba.models.base import SlotModel, checked_images
from mvba.models.decomposition import Decomposition, concatenated, map_parts
from mvba.models.video import CarriedSlots
from mvba.module import MVBAModule
from mvba.postprocess.linking import LINKERS, Linker
from probing.device import exact_float32

Labels = NDArray[np.integer]
_CARRIED = "carried"
_FRAMES_AT_ONCE = 8
_WITHOUT_SLOTS = ("reconstruction", "features", "labels")  # the parts that have no axis of slots


def track(model: ModelSource, frames: Any, method: str | None = None) -> Decomposition:
    """Splits frames, T x 3 x H x W in [0, 1], so that slot k stays one object throughout.

    `model` is whatever `evaluate` takes. Under the method `carried`, each frame's slots start from
    those of the frame before. Under `memory`, and the baselines `overlap` and `colour`, each frame
    is split alone. The default is `carried` if the model can do that, and otherwise `memory`.
    """
    frames = checked_images(frames)
    # A module of the user's does not say what size it takes, so it gets that of the frames.
    is_custom = isinstance(model, nn.Module) and not isinstance(model, SlotModel | MVBAModule)
    settings = {"data.image_size": max(frames.shape[2:])} if is_custom else {}
    opened = open_model(model, settings).model
    methods = methods_of(opened)
    method = method or methods[0]
    require(method in methods, f"method: {opened.title} has {', '.join(methods)}, not {method!r}")
    return concatenated(Tracker(opened, [method])(frames)[method])


def methods_of(model: SlotModel) -> list[str]:
    """The ways in which a model can follow objects. Its own comes first, and baselines follow."""
    return [_CARRIED, *LINKERS] if model.carries_slots else list(LINKERS)


class Tracker:
    """Follows one clip by several methods at once. Each call takes its next few frames.

    Carried slots are linked by `memory` too. A slot whose object is hidden starts anew elsewhere,
    and it is the linker that keeps the object's track free until it returns.
    """

    def __init__(self, model: SlotModel, methods: list[str]) -> None:
        self.model = model
        self.carried_slots = CarriedSlots(model)
        self.linkers = {x: LINKERS["memory" if x == _CARRIED else x]() for x in methods}

    def __call__(self, frames: Tensor) -> dict[str, list[Decomposition]]:
        model = self.model
        with exact_float32():
            inputs = None
            if _CARRIED in self.linkers:  # so that a backbone runs once for all methods
                with model.inference():
                    inputs = torch.cat([model.prepare(x.to(model.mean)) for x in frames.split(1)])
            is_split_alone = self.linkers.keys() - {_CARRIED}
            alone = model.decompose_batch(frames, inputs) if is_split_alone else None
            tracked = {}
            for method, linker in self.linkers.items():
                out = alone if method != _CARRIED else self.carried_slots(frames, inputs)
                assert out is not None
                require(out.masks.isfinite().all(), f"the output of {model.title} is not finite")
                tracked[method] = list(_linked(out, frames, linker))
        return tracked


def tracked_frames(
    model: SlotModel, clip: Clip, fit: str, crop: float, methods: list[str]
) -> Iterator[tuple[Item, dict[str, Labels]]]:
    """Each frame, with its labels under each method at its own size. Unseen parts are IGNORE."""
    tracker = Tracker(model, methods)
    remaining = clip.frames()
    while items := list(itertools.islice(remaining, _FRAMES_AT_ONCE)):
        pixels = np.stack([fit_image(item.image, model.image_size, fit, crop) for item in items])
        tracked = tracker(as_floats(torch.from_numpy(pixels)))
        for number, item in enumerate(items):
            box = crop_box(*item.image.size, fit, crop)
            yield item, {x: segments_in(tracked[x][number], item.image, box) for x in methods}


def clip_scores(
    frames: Iterable[tuple[Item, dict[str, Labels]]],
) -> dict[str, dict[str, float]]:
    """The scores of each method. A frame without a mask is tracked through, and not scored."""
    scores: dict[str, ClipScores] = {}
    for item, labels in frames:
        for method, segments in labels.items():
            own = scores.setdefault(method, ClipScores())
            if item.ids is not None:
                own.add(segments.clip(0), np.where(segments < 0, IGNORE, item.ids))
    return {method: own.compute() for method, own in scores.items()}


def _linked(out: Decomposition, frames: Tensor, linker: Linker) -> Iterator[Decomposition]:
    """Each frame of `out`, with its slots in the order of the linker's tracks."""
    for number, image in enumerate(frames):
        frame = map_parts(out, itemgetter(slice(number, number + 1)))
        labels = frame.masks[0].max(0).indices.cpu().numpy()
        order = linker(labels, image.float().cpu().numpy(), frame.masks.shape[1])
        yield _reordered(frame, order)


def _reordered(frame: Decomposition, order: list[int]) -> Decomposition:
    parts = {}
    for name, part in vars(frame).items():
        if part is not None and name not in _WITHOUT_SLOTS:
            empty = part.new_zeros(1, max(0, len(order) - part.shape[1]), *part.shape[2:])
            parts[name] = torch.cat([part, empty], 1)[:, order]
    labels = None if frame.labels is None else parts["masks"].argmax(1)
    return replace(frame, labels=labels, **parts)
