"""Says when a run has stopped being worth its time."""

import math
from collections import deque
from statistics import fmean
from typing import Any, NamedTuple

from lightning import Trainer
from torch import Tensor

from mvba.batch import as_batch
from mvba.callbacks.steps import StepCallback, is_logged
from mvba.console import warn

# A healthy default run is well past both limits by step 100.
_FROM_STEP = 200
_WINDOW = 100  # steps
_FEWEST_SLOTS = 1.5
_SHARE_OF_MEAN_IMAGE = 0.9


class _Row(NamedTuple):
    step: int
    slots_used: float
    error: float
    mean_image_error: float


class Health(StepCallback):
    """Warns once, if the slots have collapsed or the error stays at that of the mean image."""

    def __init__(self) -> None:
        self._rows: deque[_Row] = deque()
        self._mean_image_error: Tensor | float = math.nan
        self._has_warned = False

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        has_stepped = trainer.global_step != self.step
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if has_stepped and is_logged(trainer) and len(batch[0]) > 1:
            # The mean image's error is the inputs' variance. It is read a row later, when done.
            inputs = pl_module.model.prepare(as_batch(batch).inputs)
            self._mean_image_error = inputs.var(0).mean().to("cpu", non_blocking=inputs.is_cuda)

    def on_step(self, trainer: Trainer, step: int) -> None:
        if self._has_warned or not is_logged(trainer):
            return
        metrics = trainer.callback_metrics
        if not {"train/slots_used", "train/error"} <= metrics.keys():
            return
        values = metrics["train/slots_used"], metrics["train/error"], self._mean_image_error
        self._rows.append(_Row(step, *map(float, values)))
        while len(self._rows) > 1 and self._rows[1].step <= step - _WINDOW:
            self._rows.popleft()
        if step < _FROM_STEP or self._rows[0].step > step - _WINDOW:
            return
        problems = _problems(list(self._rows)[1:])
        self._has_warned = bool(problems)
        if problems and trainer.is_global_zero:
            warn(f"at step {step}, the model is not learning objects: {', and '.join(problems)}")


def _problems(rows: list[_Row]) -> list[str]:
    slots = fmean(row.slots_used for row in rows)
    error = fmean(row.error for row in rows)
    mean_image_error = fmean(row.mean_image_error for row in rows)
    problems = []
    if slots < _FEWEST_SLOTS:
        problems.append(f"its slots have collapsed ({slots:.1f} in use)")
    if error > _SHARE_OF_MEAN_IMAGE * mean_image_error:
        problems.append(
            f"its error, {error:.3g}, stays at the mean image's, {mean_image_error:.3g}"
        )
    return problems
