"""Scores for each image of a validation or test loop, gathered over batches and ranks."""

from collections.abc import Mapping, Sequence

import pandas as pd
import torch
from lightning import LightningModule
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from datamodules.batches import FILLER


class ImageScores(Metric):
    """Computes a table with a row for each image, and a column for each score that was given."""

    full_state_update = False
    rows: list[Tensor]
    times_given: Tensor

    def __init__(self, keys: Sequence[str]) -> None:
        super().__init__()
        self.names = list(keys)
        self.add_state("rows", [], "cat")
        self.add_state("times_given", torch.zeros(len(keys)), "sum")

    def update(self, scores: Mapping[str, Tensor], position: Tensor) -> None:
        """Each score is B long. So is `position`, which orders the table."""
        index = position.to(self.device).double()
        absent = torch.full_like(index, torch.nan)
        columns = [scores.get(key, absent).to(self.device).double() for key in self.names]
        self.rows.append(torch.stack([index, *columns], 1))
        self.times_given += self.times_given.new_tensor([key in scores for key in self.names])

    def compute(self) -> dict[str, pd.DataFrame]:
        rows = dim_zero_cat(self.rows).cpu().numpy()
        rows = rows[rows[:, 0] != FILLER]
        table = pd.DataFrame(rows[:, 1:], pd.Index(rows[:, 0], int, name="index"), self.names)
        was_given = (self.times_given > 0).cpu().numpy()
        return {"table": table.loc[:, was_given].sort_index(kind="stable")}


class LoopScores:
    """Keeps `ImageScores` for each loader, and logs their means when the loop ends.

    With `nan_skips`, NaN marks an image that a score does not apply to. Otherwise NaN spreads to
    the mean, so that a model which has diverged does not pass for a good one. Under DDP, every
    rank must call `add` and then `finish`.
    """

    def __init__(self, keys: Sequence[str], nan_skips: bool = False) -> None:
        self.keys = keys
        self.nan_skips = nan_skips
        self.table = pd.DataFrame()  # of the last loop's first loader
        self._by_loader: dict[int, ImageScores] = {}

    def reset(self) -> None:
        self._by_loader = {}

    def add(
        self, module: LightningModule, scores: Mapping[str, Tensor], position: Tensor, loader: int
    ) -> None:
        if loader not in self._by_loader:
            # NCCL gathers on the GPU alone, and MPS has no float64.
            device = module.device if module.device.type == "cuda" else "cpu"
            self._by_loader[loader] = ImageScores(self.keys).to(device)
        self._by_loader[loader].update(scores, position)

    def finish(self, module: LightningModule, log: bool = True) -> None:
        stage = "test" if module.trainer.testing else "val"
        for loader, scores in sorted(self._by_loader.items(), reverse=True):
            self.table = scores.compute()["table"]
            if self.nan_skips:
                self.table = self.table.dropna(axis=1, how="all")
            suffix = f"/dataloader_idx_{loader}" if len(self._by_loader) > 1 else ""
            means = self.table.mean(skipna=self.nan_skips) if log else {}
            for key, mean in means.items():
                module.log(f"{stage}/{key}{suffix}", float(mean), sync_dist=True)
        self.reset()
