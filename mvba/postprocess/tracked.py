"""Wraps any model, and follows its objects through a video, so that slot k stays one object."""

import itertools
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules.batches import as_floats
from datamodules.clips import Clip
from datamodules.options import DataOptions
from datamodules.readers.base import Item
from datamodules.readers.images import crop_box, fit_image
from datamodules.utils.errors import require
from mvba.models.base import Inputs, has
from mvba.models.decomposition import Decomposition, map_parts, reordered
from mvba.postprocess.enlarging import segments_in
from mvba.postprocess.linking import LINKERS, Linker
from mvba.postprocess.options import PostprocessOptions
from probing.device import exact_float32

Labels = NDArray[np.integer]

CARRIED = "carried"
_FRAMES_AT_ONCE = 8


class Way(NamedTuple):
    """One way to follow objects: the model's own, or a linker on frames that it split alone."""

    method: str
    is_raw: bool = False  # whether the model's post-processing is left out


def methods_of(model: Any) -> list[str]:
    """Returns the ways of following objects.

    The model's own method comes first, and the others are baselines.
    """
    return (
        [CARRIED, *LINKERS] if model.carries_slots or has(model, "forward_clip") else list(LINKERS)
    )


class Tracked:
    """Follows one video in several ways at once, with the `Predictor` of any model.

    Each call takes its next few frames. A model that takes whole clips needs all in one call.
    """

    def __init__(self, model: Any, ways: list[Way]) -> None:
        self.model = model
        self.unrefined = model.changed(postprocess=PostprocessOptions())
        self.states: dict[Way, Any] = {}
        self.linkers = {way: self._linker_for(way) for way in ways}

    def _linker_for(self, way: Way) -> Linker | None:
        """Returns the linker of a way of tracking, if it needs one.

        A carried slot whose object is hidden starts anew. Relinking keeps its track free.
        """
        if way.method != CARRIED:
            return LINKERS[way.method]()
        is_relinked = self.model.postprocess.relink and not way.is_raw
        return LINKERS["memory"]() if is_relinked else None

    def __call__(self, frames: Tensor) -> dict[Way, list[Decomposition]]:
        """Takes T x 3 x H x W in [0, 1]. Returns a decomposition of each frame, for each way."""
        model = self.model
        images = frames.to(model.device, torch.float32)
        tracked = {}
        with exact_float32(), model.inference():
            each_inputs = [model.inputs_for(image) for image in images.split(1)]
            split = None  # without a state, and so alike for all ways that need none
            for way, linker in self.linkers.items():
                if way.method == CARRIED and model.carries_slots:
                    pairs = zip(images.split(1), each_inputs, strict=True)
                    found = [self._carried(way, *pair) for pair in pairs]
                else:
                    split = split or self._split(images, each_inputs)
                    found = _each_frame(split.raw if way.is_raw else split.refined)

                found = [map_parts(out, lambda part: part.to(frames.device)) for out in found]
                for out in found:
                    require(
                        out.masks.isfinite().all(), f"the output of {model.title} is not finite"
                    )
                tracked[way] = found if linker is None else linked(found, frames, linker)
        return tracked

    def _split(self, images: Tensor, each_inputs: list[Any]) -> Any:
        if has(self.model, "forward_clip"):
            found = self.model.forward_clip(images)
            return self.model.refine(images, found, found)
        features = None
        if self.model.backbone:
            features = {name: torch.cat([x[name] for x in each_inputs]) for name in each_inputs[0]}
        return self.model.before_and_after(images, features)

    def _carried(self, way: Way, image: Tensor, inputs: Inputs) -> Decomposition:
        model = self.unrefined if way.is_raw else self.model
        out: Decomposition = model.split(image, inputs, self.states.get(way)).refined
        self.states[way] = out.state
        return out


def _each_frame(out: Decomposition) -> list[Decomposition]:
    return [map_parts(out, itemgetter(slice(n, n + 1))) for n in range(len(out.masks))]


def linked(found: list[Decomposition], frames: Tensor, linker: Linker) -> list[Decomposition]:
    """Puts the slots of each frame in the order of the linker's tracks."""
    in_order = []
    for out, image in zip(found, frames, strict=True):
        labels = out.masks[0].max(0).indices.cpu().numpy()
        order = linker(labels, image.float().cpu().numpy(), out.masks.shape[1])
        in_order.append(reordered(out, order))
    return in_order


def tracked_frames(
    model: Any, clip: Clip, framing: DataOptions, ways: list[Way]
) -> Iterator[tuple[Item, dict[Way, Labels]]]:
    """Yields each frame, with its labels under each way at its own size.

    Unseen parts are IGNORE.
    """
    tracked_model = Tracked(model, ways)
    remaining = clip.frames()
    frames_at_once = None if has(model, "forward_clip") else _FRAMES_AT_ONCE
    while items := list(itertools.islice(remaining, frames_at_once)):
        pixels = np.stack([fit_image(item.image, model.image_size, framing) for item in items])
        tracked = tracked_model(as_floats(torch.from_numpy(pixels)))
        for number, item in enumerate(items):
            box = crop_box(*item.image.size, framing.fit, framing.crop)
            yield item, {way: segments_in(tracked[way][number], item.image, box) for way in ways}
