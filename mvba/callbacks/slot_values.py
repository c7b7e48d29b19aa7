"""Shows how each value that a model gives for its slots, such as MVBA's α, is spread."""

import numpy as np
import torch
from lightning import LightningModule, Trainer
from numpy.typing import NDArray
from torch import Tensor

from mvba.batch import ImageBatch
from mvba.callbacks.metrics import Scoring, Step
from mvba.nn.layers import VISIBLE_AREA

_QUANTILES = {"p10": 0.1, "median": 0.5, "p90": 0.9}


class SlotValues(Scoring):
    """Keeps the values of the slots in use. Validation logs their quantiles, and a histogram."""

    is_logged = False
    nan_skips = True

    def scores(self, step: Step, batch: ImageBatch) -> dict[str, Tensor]:
        if not step.out.slot_values:
            return {}

        is_used = step.out.masks.mean((2, 3)) >= VISIBLE_AREA
        return {
            f"{name} {slot}": column
            for name, values in step.out.slot_values.items()
            for slot, column in enumerate(values.where(is_used, torch.nan).T)
        }

    def values(self) -> dict[str, NDArray[np.float32]]:
        """Returns the values of the last loop, by name."""
        table = self.loop_scores.table
        by_name = {}
        for name in dict.fromkeys(column.rpartition(" ")[0] for column in table):
            columns = [column for column in table if column.rpartition(" ")[0] == name]
            values = table[columns].to_numpy(np.float32)
            by_name[name] = values[~np.isnan(values)]
        return by_name

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_epoch_end(trainer, pl_module)
        for name, values in self.values().items():
            for quantile, share in _QUANTILES.items():
                pl_module.log(f"val/{name}_{quantile}", float(np.quantile(values, share)))
            for logger in trainer.loggers:
                if hasattr(logger, "log_histogram"):
                    logger.log_histogram(f"val/{name}", values, trainer.global_step)
