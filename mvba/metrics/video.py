"""Scores of a whole clip, gathered a frame at a time."""

from collections import Counter

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mvba.metrics.segmentation import Scores, contingency, table_scores

_KEYS = ("fg_ari", "ari", "miou", "mbo")
_MATCH = 0.5  # the IoU from which a segment is taken to be an object


class ClipScores:
    """The video scores apply an image's formulas to all pixels of the clip at once."""

    def __init__(self) -> None:
        self._shared: Counter[tuple[int, int]] = Counter()  # pixels, by object and segment
        self._frames: list[Scores] = []
        self._segment_of: dict[int, int] = {}  # where each object was last matched
        self._hidden: set[int] = set()  # since then
        self._switches = 0
        self._kept: list[bool] = []  # for each return of a hidden object

    def add(self, segments: NDArray[np.integer], truth: NDArray[np.integer]) -> None:
        """Adds a frame, H x W. In `truth`, 0 is the background and negative pixels are left out."""
        ids = np.union1d(truth[truth > 0], [0])
        table = contingency(segments, np.where(truth < 0, -1, np.searchsorted(ids, truth)))
        self._frames.append(table_scores(table))
        for row, segment in np.argwhere(table).tolist():
            self._shared[int(ids[row]), segment] += int(table[row, segment])

        self._hidden |= self._segment_of.keys() - set(ids.tolist())
        for object_id, shared in zip(ids[1:].tolist(), table[1:], strict=True):
            iou = shared / (shared.sum() + table.sum(0) - shared)
            if iou.max() >= _MATCH:
                self._match(object_id, int(iou.argmax()))

    def _match(self, object_id: int, segment: int) -> None:
        is_same = self._segment_of.get(object_id, segment) == segment
        self._switches += not is_same
        if object_id in self._hidden:
            self._kept.append(is_same)
            self._hidden.remove(object_id)
        self._segment_of[object_id] = segment

    def compute(self) -> dict[str, float]:
        ids = sorted({0, *(object_id for object_id, _ in self._shared)})
        table = np.zeros((len(ids), 1 + max((segment for _, segment in self._shared), default=0)))
        for (object_id, segment), pixels in self._shared.items():
            table[ids.index(object_id), segment] = pixels
        whole = table_scores(table)
        frames = pd.DataFrame(self._frames, columns=list(Scores._fields)).mean()
        return {
            **{f"video_{key}": getattr(whole, key) for key in _KEYS},
            **{f"frame_{key}": frames[key] for key in _KEYS},
            "id_switches": self._switches,
            "kept_after_hiding": float(np.mean(self._kept)) if self._kept else np.nan,
        }
