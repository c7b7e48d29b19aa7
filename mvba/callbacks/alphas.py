"""Shows how the power law's exponent α is spread over the slots."""

from collections.abc import Sequence

import numpy as np
import torch
from lightning import LightningModule, Trainer
from numpy.typing import NDArray
from torch import Tensor

from mvba.batch import Batch
from mvba.callbacks.metrics import Parts, Scoring
from mvba.metrics import VISIBLE_AREA

_QUANTILES = {"p10": 0.1, "median": 0.5, "p90": 0.9}


class AlphaHistograms(Scoring):
    """Keeps the α of each slot in use. Validation logs its quantiles, and a histogram to W&B."""

    is_logged = False

    def __init__(self, streams: Sequence[str], slots: int) -> None:
        self.streams = streams
        columns = [f"{stream} {slot}" for stream in streams for slot in range(slots)]
        super().__init__(columns, nan_skips=True)

    def scores(self, out: Parts, batch: Batch) -> dict[str, Tensor]:
        is_used = out["masks"].mean((2, 3)) >= VISIBLE_AREA
        return {
            f"{stream} {slot}": column
            for stream in self.streams
            for slot, column in enumerate(out[f"alpha_{stream}"].where(is_used, torch.nan).T)
        }

    def values(self, stream: str) -> NDArray[np.float32]:
        """Those of the last loop."""
        alphas = self.loop_scores.table.filter(like=stream).to_numpy(np.float32)
        return alphas[~np.isnan(alphas)]

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_epoch_end(trainer, pl_module)
        for stream in self.streams:
            alphas = self.values(stream)
            if not len(alphas):
                continue
            for name, share in _QUANTILES.items():
                pl_module.log(f"val/alpha_{stream}_{name}", float(np.quantile(alphas, share)))
            for logger in trainer.loggers:
                if hasattr(logger, "log_histogram"):
                    logger.log_histogram(f"val/alpha_{stream}", alphas, trainer.global_step)
