"""How well segments follow objects. A score is NaN for an image that it does not apply to.

`truth` is B x H x W: 0 for the background, 1 and up for objects, negative where nothing counts.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from datamodules.utils.errors import require
from mvba.metrics import SEGMENTATION_KEYS
from mvba.nn.layers import VISIBLE_AREA, resize_labels


class Scores(NamedTuple):
    """Of one image."""

    ari: float = np.nan
    fg_ari: float = np.nan
    miou: float = np.nan
    mbo: float = np.nan
    count_accuracy: float = np.nan


PROTOCOL_KEYS = ("mbo_class", "miou_all", "fg_ari_published")
Table = NDArray[np.float64]
"""The pixels that each true label (a row; the background first) shares with each segment."""


def score_masks(found: Any, truth: Any) -> pd.DataFrame:
    """Scores any model's segments against the true masks.

    Clips, N x T x H x W, are scored whole, so an object that changes its segment is punished.

    Args:
        found: N x H x W whole numbers, as a tensor or an array. Any values may name the segments.
        truth: The same shape, in which 0 is the background and negative pixels are left out.

    Returns:
        A row for each image or clip, as in per_image.csv.
    """
    segments = _as_labels(found, "found")
    truth = _as_labels(truth, "truth")
    require(
        segments.shape == truth.shape,
        f"found has shape {segments.shape}, but truth has {truth.shape}; resize one of them",
    )
    rows = [table_scores(contingency(a, b)) for a, b in zip(segments, truth, strict=True)]
    return pd.DataFrame(rows, columns=list(SEGMENTATION_KEYS)).rename_axis("index")


def _as_labels(values: Any, name: str) -> NDArray[np.integer]:
    array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    require(
        array.ndim in (3, 4) and array.size,
        f"{name} must be labels, N x H x W or N x T x H x W, not {array.shape}",
    )
    is_whole = array.dtype.kind in "biu" or (array.dtype.kind == "f" and (array % 1 == 0).all())
    require(is_whole, f"{name} must hold whole numbers; for soft masks, take argmax(1)")
    if array.ndim == 4 and array.min() >= 0:
        is_one_hot = any(array.shape[x] > 1 and (array.sum(x) == 1).all() for x in (1, 3))
        require(not is_one_hot, f"{name} is one-hot, and would be scored as clips; take its argmax")
    return array.astype(np.int64)


def segmentation_scores(segments: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Scores segments against the truth.

    Both are B x H x W, on the CPU, and each score is B long.
    """
    pairs = zip(segments.numpy(), truth.numpy(), strict=True)
    rows = torch.tensor([table_scores(contingency(a, b)) for a, b in pairs], dtype=torch.float64)
    return dict(zip(SEGMENTATION_KEYS, rows.T, strict=True))


def segments_at_size(masks: Tensor, truth: Tensor) -> Tensor:
    """Turns labels B x h x w or soft masks B x K x h x w into labels at the size of `truth`."""
    size = truth.shape[1:]
    if masks.ndim == 3:
        return resize_labels(masks, size).cpu()
    if masks.shape[2:] != size:
        masks = F.interpolate(masks, size, mode="bilinear")
    return masks.max(1).indices.cpu()


def protocol_scores(
    segments: Tensor, truth: Tensor, classes: Sequence[Sequence[str]], keys: Collection[str]
) -> dict[str, Tensor]:
    """Computes those of `PROTOCOL_KEYS` that are asked for.

    `classes` has a name for each true object.
    """
    scores: dict[str, list[float]] = {key: [] for key in keys if key in PROTOCOL_KEYS}
    if not scores:
        return {}
    for image_segments, image_truth, names in zip(segments, truth, classes, strict=True):
        table = contingency(image_segments.numpy(), image_truth.numpy())
        if "mbo_class" in keys:
            scores["mbo_class"].append(_mbo_over_classes(table, names))
        if "miou_all" in keys:
            scores["miou_all"].append(_miou_with_background(table))
        if "fg_ari_published" in keys:  # an image without objects counts as perfect
            scores["fg_ari_published"].append(_adjusted_rand(table[1:]))
    return {key: torch.tensor(values, dtype=torch.float64) for key, values in scores.items()}


def _mbo_over_classes(table: Table, classes: Sequence[str]) -> float:
    """Returns the mBO when all objects of a class count as one mask."""
    names = np.array(classes[: len(table) - 1])
    by_class = [table[1:][names == name].sum(0) for name in np.unique(names)]
    return table_scores(np.stack([table[0], *by_class])).mbo


def _miou_with_background(table: Table) -> float:
    """Returns the mIoU when the background is a mask too, and a spare segment scores 0."""
    table = table[table.any(1)][:, table.any(0)]
    if not table.size:
        return np.nan
    iou = table / (table.sum(1, keepdims=True) + table.sum(0) - table)
    return float(iou[linear_sum_assignment(iou, maximize=True)].sum() / max(table.shape))


def contingency(segments: NDArray[np.integer], truth: NDArray[np.integer]) -> Table:
    """Counts the pixels that each true object shares with each segment."""
    counted = truth >= 0
    if segments.min() < 0 or segments.max() >= segments.size:  # such as colours as ids
        segments = np.unique(segments, return_inverse=True)[1]
    if truth.max() > 1000:
        truth = np.searchsorted(np.union1d(truth[counted], [0]), truth)
    rows = max(int(truth.max()), 0) + 1
    columns = int(segments.max()) + 1
    cells = (truth.astype(np.int64) * columns + segments)[counted]
    return np.bincount(cells, minlength=rows * columns).reshape(rows, columns).astype(np.float64)


def table_scores(table: Table) -> Scores:
    """Computes the segmentation scores of one image from its contingency table."""
    objects = table[1:][table[1:].sum(1) > 0]
    if not len(objects):
        return Scores()
    segment_areas = table.sum(0)
    object_areas = objects.sum(1)
    iou = objects / (object_areas[:, None] + segment_areas - objects)
    matched = iou[linear_sum_assignment(iou, maximize=True)]
    smallest = VISIBLE_AREA * table.sum()
    objects_found = max((segment_areas >= smallest).sum() - 1, 0)  # one segment is the background
    return Scores(
        ari=_adjusted_rand(table),
        fg_ari=_adjusted_rand(objects),
        miou=matched.sum() / len(objects),  # an object that is left without a segment scores 0
        mbo=iou.max(1).mean(),
        count_accuracy=float(objects_found == (object_areas >= smallest).sum()),
    )


def _adjusted_rand(table: Table) -> float:
    """Returns the adjusted Rand index, in float64.

    torchmetrics' version overflows on large images.
    """

    def pairs(counts: Table) -> float:
        return float((counts * (counts - 1)).sum())

    in_one_object = pairs(table.sum(1))
    in_one_segment = pairs(table.sum(0))
    all_pairs = pairs(table.sum(keepdims=True))
    by_chance = in_one_object * (in_one_segment / all_pairs) if all_pairs else 0.0
    room = (in_one_object + in_one_segment) / 2 - by_chance
    return (pairs(table) - by_chance) / room if room else 1.0
