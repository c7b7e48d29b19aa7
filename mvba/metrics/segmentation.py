"""How well segments follow objects. A score is NaN for an image that it does not apply to.

`truth` is B x H x W: 0 for the background, 1 and up for objects, negative where nothing counts.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from datamodules.support.errors import require
from mvba.model.outputs import VISIBLE

SEGMENTATION_KEYS = ("ari", "fg_ari", "miou", "mbo", "count_accuracy")
PROTOCOL_KEYS = ("mbo_class", "miou_all")

Table = NDArray[np.float64]


def score_masks(found: Any, truth: Any) -> pd.DataFrame:
    """Score any model's segments: a row for each image, with the columns of `per_image.csv`.

    Both are N x H x W whole numbers, as tensors or arrays. Any values may name the segments of
    `found`. In `truth`, 0 is the background and negative pixels are left out.
    """
    found, truth = _labels(found, "found"), _labels(truth, "truth")
    require(
        found.shape == truth.shape,
        f"found has shape {found.shape}, but truth has {truth.shape}; resize one of them",
    )
    rows = [_scores(_table(a, b)) for a, b in zip(found, truth, strict=True)]
    return pd.DataFrame(rows, columns=list(SEGMENTATION_KEYS)).rename_axis("index")


def _labels(values: Any, name: str) -> NDArray[np.integer]:
    array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    require(
        array.ndim == 3 and array.size,
        f"{name} must be N x H x W labels, not {array.shape}; for soft masks, take argmax(1)",
    )
    is_whole = array.dtype.kind in "biu" or (array.dtype.kind == "f" and (array % 1 == 0).all())
    require(is_whole, f"{name} must hold whole numbers, one for each segment")
    return array.astype(np.int64)


def segmentation_scores(segments: Tensor, truth: Tensor) -> dict[str, Tensor]:
    rows = [_scores(_table(a.numpy(), b.numpy())) for a, b in zip(segments, truth, strict=True)]
    return dict(zip(SEGMENTATION_KEYS, torch.tensor(rows, dtype=torch.float64).T, strict=True))


def at_size(found: Tensor, truth: Tensor) -> Tensor:
    """Labels at the size of `truth`, from labels B x H x W or soft masks B x K x h x w."""
    size = truth.shape[1:]
    if found.ndim == 4:
        found = found if found.shape[2:] == size else F.interpolate(found, size, mode="bilinear")
        return found.max(1).indices.cpu()
    if found.shape[1:] == size:
        return found
    return F.interpolate(found[:, None].float(), size, mode="nearest-exact")[:, 0].long()


def protocol_scores(
    segments: Tensor, truth: Tensor, classes: Sequence[Sequence[str]], keys: Collection[str]
) -> dict[str, Tensor]:
    """Those of `PROTOCOL_KEYS` that are asked for. `classes` has a name for each true object."""
    found: dict[str, list[float]] = {key: [] for key in keys}
    for at in range(len(truth) * bool(keys)):
        table = _table(segments[at].numpy(), truth[at].numpy())
        if "mbo_class" in keys:  # all objects of a class are one mask
            names = np.array(classes[at][: len(table) - 1])
            merged = [table[1:][names == name].sum(0) for name in np.unique(names)]
            found["mbo_class"].append(_scores(np.stack([table[0], *merged]))[3])
        if "miou_all" in keys:  # the background is a mask too, and a spare segment scores 0
            table = table[table.any(1)][:, table.any(0)]
            iou = table / (table.sum(1, keepdims=True) + table.sum(0) - table)
            total = iou[linear_sum_assignment(iou, maximize=True)].sum()
            found["miou_all"].append(total / max(table.shape) if table.size else np.nan)
    return {key: torch.tensor(values, dtype=torch.float64) for key, values in found.items()}


def _table(segments: NDArray[np.integer], truth: NDArray[np.integer]) -> Table:
    """Pixels that each true label (row; the background first) shares with each segment."""
    counted = truth >= 0
    if segments.min() < 0 or segments.max() >= segments.size:  # such as colours as ids
        segments = np.unique(segments, return_inverse=True)[1]
    if truth.max() > 1000:
        truth = np.searchsorted(np.union1d(truth[counted], [0]), truth)
    rows, columns = max(int(truth.max()), 0) + 1, int(segments.max()) + 1
    cells = (truth.astype(np.int64) * columns + segments)[counted]
    return np.bincount(cells, minlength=rows * columns).reshape(rows, columns).astype(np.float64)


def _scores(table: Table) -> list[float]:
    objects = table[1:][table[1:].sum(1) > 0]
    if not len(objects):
        return [np.nan] * len(SEGMENTATION_KEYS)
    sizes, areas = table.sum(0), objects.sum(1)
    iou = objects / (areas[:, None] + sizes - objects)
    matched = iou[linear_sum_assignment(iou, maximize=True)]
    least = VISIBLE * table.sum()
    found = max((sizes >= least).sum() - 1, 0)  # the largest segment is taken as the background
    return [
        _adjusted_rand(table),
        _adjusted_rand(objects),
        matched.sum() / len(objects),  # an object left without a segment scores 0
        iou.max(1).mean(),
        float(found == (areas >= least).sum()),
    ]


def _adjusted_rand(table: Table) -> float:
    """In float64: torchmetrics' version overflows on large images."""

    def pairs(counts: Table) -> float:
        return float((counts * (counts - 1)).sum())

    rows, columns, total = pairs(table.sum(1)), pairs(table.sum(0)), pairs(table.sum(keepdims=True))
    chance = rows * (columns / total) if total else 0.0
    room = (rows + columns) / 2 - chance
    return (pairs(table) - chance) / room if room else 1.0
