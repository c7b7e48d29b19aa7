"""How well segments follow objects. A score is NaN for an image that it does not apply to.

`truth` is B x H x W: 0 for the background, 1 and up for objects, negative where nothing counts.
"""

from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from datamodules.support.errors import require

SEGMENTATION_KEYS = ("ari", "fg_ari", "miou", "mbo", "count_accuracy")
VISIBLE = 0.0025  # the share of an image from which a segment or object is counted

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


def _table(segments: NDArray[np.integer], truth: NDArray[np.integer]) -> Table:
    """Pixels that each true label (row; the background first) shares with each segment."""
    counted = truth >= 0
    if segments.min() < 0 or max(segments.max(), truth.max()) > 255:  # such as colours as ids
        segments = np.unique(segments, return_inverse=True)[1]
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
