"""Follows objects through a clip with any image model."""

from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from datamodules.utils.errors import require
from mvba.evaluation.sources import ModelSource, open_model
from mvba.models.base import SlotModel, checked_images
from mvba.models.decomposition import Decomposition, concatenated, map_parts
from mvba.module import MVBAModule
from mvba.postprocess.linking import LINKERS, Linker
from probing.device import exact_float32

_WITHOUT_SLOTS = ("reconstruction", "features", "labels")  # the parts that have no axis of slots


def track(model: ModelSource, frames: Any, method: str = "memory") -> Decomposition:
    """Splits frames, T x 3 x H x W in [0, 1], so that slot k stays one object throughout.

    `model` is whatever `evaluate` takes. It splits each frame alone, and its slots are then put in
    order by `memory`, or by one of the baselines `overlap` and `colour`.
    """
    require(method in LINKERS, f"method: {method!r} is not one of {', '.join(LINKERS)}")
    frames = checked_images(frames)
    # A module of the user's does not say what size it takes, so it gets that of the frames.
    is_custom = isinstance(model, nn.Module) and not isinstance(model, SlotModel | MVBAModule)
    settings = {"data.image_size": max(frames.shape[2:])} if is_custom else {}
    with exact_float32():
        out = open_model(model, settings).model.decompose(frames)
    return concatenated(list(linked(out, frames, LINKERS[method]())))


def linked(out: Decomposition, frames: Tensor, linker: Linker) -> Iterator[Decomposition]:
    """Each frame of `out`, with its slots in the order of the linker's tracks."""
    for number, image in enumerate(frames):
        frame = map_parts(out, itemgetter(slice(number, number + 1)))
        labels = frame.masks[0].argmax(0).cpu().numpy()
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
