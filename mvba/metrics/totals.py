"""Scores for each image, added up over batches and ranks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from datamodules.batches import FILLER


class Totals(NamedTuple):
    means: dict[str, float]  # of the scores that applied to some image
    table: pd.DataFrame  # a row for each image; empty where a score does not apply to it


class ImageScores(Metric):
    """With `nan_skips`, NaN marks an image that a score does not apply to. Else it spreads to
    the mean, so that a model which has diverged does not pass for a good one.
    """

    full_state_update = False
    total: Tensor
    count: Tensor
    rows: list[Tensor]

    def __init__(self, keys: Sequence[str], nan_skips: bool = False) -> None:
        super().__init__()
        self.names, self.nan_skips = list(keys), nan_skips
        for name in ("total", "count"):
            self.add_state(name, torch.zeros(len(keys), dtype=torch.float64), "sum")
        self.add_state("rows", [], "cat")

    def update(self, scores: Mapping[str, Tensor], position: Tensor) -> None:
        """Each score and `position`, which orders the table, is B long."""
        index = position.to(self.total)
        absent = torch.full_like(index, torch.nan)
        columns = [scores.get(key, absent).to(self.device).double() for key in self.names]
        rows = torch.stack([index, *columns], 1)[index != FILLER]
        values, given = rows[:, 1:], index.new_tensor([key in scores for key in self.names]) > 0
        applies = ~values.isnan() if self.nan_skips else given.expand_as(values)
        self.total += values.where(applies, 0).sum(0)
        self.count += applies.sum(0)
        self.rows.append(rows)

    def compute(self) -> Totals:
        means = pd.Series((self.total / self.count).tolist(), self.names, float)
        means = means[(self.count > 0).cpu().numpy()]
        rows = dim_zero_cat(self.rows).cpu().numpy()
        table = pd.DataFrame(rows[:, 1:], pd.Index(rows[:, 0], int, name="index"), self.names)
        return Totals(means.to_dict(), table[means.index].sort_index(kind="stable"))
