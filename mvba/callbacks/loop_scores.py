"""Scores for each image of a validation or test loop, gathered over batches and ranks."""

from collections import defaultdict
from collections.abc import Mapping

import pandas as pd
import torch
from lightning import LightningModule
from torch import Tensor

from datamodules.batches import FILLER
from mvba.callbacks.ranks import gather


class LoopScores:
    """Keeps a table with a row for each image or clip, and logs its means when the loop ends.

    With `nan_skips`, NaN marks an image that a score does not apply to. Otherwise NaN spreads to
    the mean, so that a model which has diverged does not pass for a good one. Under DDP, every
    rank must call `finish`.
    """

    def __init__(self, nan_skips: bool = False) -> None:
        self.nan_skips = nan_skips
        self.table = pd.DataFrame()  # of the last loop's first loader
        self.reset()

    def reset(self) -> None:
        self._by_loader: dict[int, list[pd.DataFrame]] = defaultdict(list)

    def add(self, scores: Mapping[str, Tensor], position: Tensor, loader: int = 0) -> None:
        """Records a batch's scores.

        Each is B long, and so is `position`, which orders the table.
        """
        columns = {name: x.detach().cpu().to(torch.float64).numpy() for name, x in scores.items()}
        rows = pd.DataFrame(columns, pd.Index(position.tolist(), name="index"))
        self._by_loader[loader].append(rows[rows.index != FILLER])

    def finish(self, module: LightningModule, log: bool = True) -> None:
        stage = "test" if module.trainer.testing else "val"
        by_rank = gather(dict(self._by_loader))
        loaders = sorted({loader for rank in by_rank for loader in rank}, reverse=True)
        self.table = pd.DataFrame()
        for loader in loaders:
            batches = [rows for rank in by_rank for rows in rank.get(loader, [])]
            self.table = pd.concat(batches).sort_index(kind="stable")
            if self.nan_skips:
                self.table = self.table.dropna(axis=1, how="all")

            suffix = f"/dataloader_idx_{loader}" if len(loaders) > 1 else ""
            means = self.table.mean(skipna=self.nan_skips) if log else {}
            for key, mean in means.items():
                module.log(f"{stage}/{key}{suffix}", float(mean), sync_dist=True)
        self.reset()
