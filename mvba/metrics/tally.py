"""Adds up scores over a validation or test loop, and logs their means at its end."""

from collections.abc import Mapping, Sequence

import pandas as pd
from lightning import LightningModule
from torch import Tensor

from mvba.metrics.totals import ImageScores


class Tally:
    """Under DDP, every rank must `add` to it and then call `close`."""

    def __init__(self, keys: Sequence[str], nan_skips: bool = False) -> None:
        self.keys, self.nan_skips = keys, nan_skips
        self.table = pd.DataFrame()  # the last loop's scores for each image, of its first loader
        self._metrics: dict[int, ImageScores] = {}

    def reset(self) -> None:
        self._metrics = {}

    def add(
        self, module: LightningModule, scores: Mapping[str, Tensor], position: Tensor, loader: int
    ) -> None:
        if loader not in self._metrics:
            # NCCL sums on the GPU alone, and MPS has no float64.
            device = module.device if module.device.type == "cuda" else "cpu"
            self._metrics[loader] = ImageScores(self.keys, self.nan_skips).to(device)
        self._metrics[loader].update(scores, position)

    def close(self, module: LightningModule, log: bool = True) -> None:
        stage = "test" if module.trainer.testing else "val"
        for loader, metric in sorted(self._metrics.items(), reverse=True):
            means, self.table = metric.compute()
            suffix = f"/dataloader_idx_{loader}" * (len(self._metrics) > 1)
            for key, mean in means.items() if log else ():
                module.log(f"{stage}/{key}{suffix}", mean, sync_dist=True)
        self.reset()
