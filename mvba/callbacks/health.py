"""Says when a run has stopped being worth its time, and shows how α is spread."""

from collections import deque
from typing import Any

import numpy as np
from lightning import LightningModule, Trainer
from torch import Tensor

from mvba.callbacks.history import StepCallback, is_logged
from mvba.callbacks.metrics import Alphas
from mvba.console import warn
from mvba.examples import as_examples

_FROM_STEP, _WINDOW = 200, 100  # a healthy default run is well past both limits by step 100
_FEWEST_SLOTS, _OF_MEAN_IMAGE = 1.5, 0.9


class Health(StepCallback):
    """Warns once. It reads the rows of `History`, so it comes after it, and waits for no device."""

    def __init__(self) -> None:
        self._rows: deque[tuple[int, float, float, float]] = deque()
        self._level: Tensor | None = None
        self._has_warned = False

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        before = self._step
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if self._step != before and is_logged(trainer) and len(batch[0]) > 1:
            # The mean image's error is the inputs' variance. It is read a row later, when done.
            inputs = pl_module.inputs_of(as_examples(batch))
            self._level = inputs.var(0).mean().to("cpu", non_blocking=inputs.is_cuda)

    def on_step(self, trainer: Trainer, step: int) -> None:
        found = trainer.callback_metrics
        if self._has_warned or not is_logged(trainer) or "train/slots_used" not in found:
            return
        level = np.nan if self._level is None else float(self._level)
        self._rows.append(
            (step, float(found["train/slots_used"]), float(found["train/error"]), level)
        )
        while len(self._rows) > 1 and self._rows[1][0] <= step - _WINDOW:
            self._rows.popleft()
        if step < _FROM_STEP or self._rows[0][0] > step - _WINDOW:
            return
        slots, error, level = np.array(self._rows)[1:, 1:].mean(0)
        problems = [f"its slots have collapsed ({slots:.1f} in use)"] * bool(slots < _FEWEST_SLOTS)
        if error > _OF_MEAN_IMAGE * level:
            problems.append(f"its error, {error:.3g}, stays at the mean image's, {level:.3g}")
        self._has_warned = bool(problems)
        if problems and trainer.is_global_zero:
            warn(f"at step {step}, the model is not learning objects: {', and '.join(problems)}")


class AlphaHistograms(Alphas):
    """Logs each stream's α over the slots in use: its quantiles, and to W&B a histogram."""

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_epoch_end(trainer, pl_module)
        for stream in self.streams:
            if not len(values := self.values(stream)):
                continue
            key, quantiles = f"val/alpha_{stream}", np.quantile(values, [0.1, 0.5, 0.9]).tolist()
            row = dict(zip((f"{key}_p10", f"{key}_median", f"{key}_p90"), quantiles, strict=True))
            for logger in trainer.loggers:
                logger.log_metrics(row, trainer.global_step)
                if hasattr(logger, "log_histogram"):
                    logger.log_histogram(key, values, trainer.global_step)
