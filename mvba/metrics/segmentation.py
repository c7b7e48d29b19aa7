"""How well segments follow objects. A score is NaN for an image that it does not apply to.

`truth` is B x H x W: 0 for the background, 1 and up for objects, negative where nothing counts.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from torch import Tensor

SEGMENTATION_KEYS = ("ari", "fg_ari", "miou", "mbo", "count_accuracy")
VISIBLE = 0.0025  # the share of an image from which a segment or object is counted

Table = NDArray[np.float64]


def segmentation_scores(segments: Tensor, truth: Tensor) -> dict[str, Tensor]:
    rows = [_scores(_table(a.numpy(), b.numpy())) for a, b in zip(segments, truth, strict=True)]
    return dict(zip(SEGMENTATION_KEYS, torch.tensor(rows, dtype=torch.float64).T, strict=True))


def _table(segments: NDArray[np.integer], truth: NDArray[np.integer]) -> Table:
    """Pixels that each true label (row; the background first) shares with each segment."""
    rows, columns = max(int(truth.max()), 0) + 1, int(segments.max()) + 1
    cells = (truth.astype(np.int64) * columns + segments)[truth >= 0]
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
