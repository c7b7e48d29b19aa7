"""Callbacks that record a run while it trains."""

import math
import time
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from datamodules.errors import InputError
from mvba.evaluation.scoring import Scorer
from mvba.report.pictures import contact_sheet, scene_rows
from mvba.training.logger import RunLogger
from mvba.training.ranks import gather


class Diverged(InputError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(f"training diverged: {what} is not finite at step {step}")


class StepCallback(Callback):
    """Acts once after each optimiser step, however many passes that took."""

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            self.on_step(trainer, trainer.global_step)

    def on_step(self, trainer: Trainer, step: int) -> None:
        raise NotImplementedError


def due(trainer: Trainer, every: int) -> bool:
    return trainer.global_step % every == 0 or trainer.global_step == trainer.max_steps


class History(StepCallback):
    """Logs the loss and α as means since the last row, and stops a run whose loss is not finite.

    Figures stay on the device until `settle`, so that a step does not wait for the GPU.
    """

    def __init__(self, logger: RunLogger, every: int, streams: list[str]) -> None:
        self.logger, self.every, self.streams = logger, every, streams
        self._unsettled: list[Tensor] = []
        self._window: list[list[float]] = []
        self._earlier_seconds, self._started = 0.0, time.monotonic()

    @property
    def seconds(self) -> float:
        """Time spent in the training loop, over all resumes."""
        return self._earlier_seconds + time.monotonic() - self._started

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._unsettled.append(outputs["figures"])
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def on_step(self, trainer: Trainer, step: int) -> None:
        if not due(trainer, self.every):
            return
        self.settle(trainer)
        loss, error, where, what = (math.fsum(c) / len(c) for c in zip(*self._window, strict=True))
        row = {
            "train/loss": loss,
            "train/error": error,
            "lr": trainer.optimizers[0].param_groups[0]["lr"],
        }
        alphas = {"where": where, "what": what}
        row |= {f"train/alpha_{stream}": alphas[stream] for stream in self.streams}
        self.logger.log_metrics(row, step)
        self._window = []

    def settle(self, trainer: Trainer) -> None:
        """Fetch the figures of the latest steps from all ranks, and check them."""
        if not self._unsettled:
            return
        passes = torch.stack(gather(torch.stack(self._unsettled).cpu())).mean(0)
        steps = passes.unflatten(0, (-1, trainer.accumulate_grad_batches)).mean(1).tolist()
        self._unsettled = []
        for step, figures in enumerate(steps, trainer.global_step - len(steps) + 1):
            if not math.isfinite(figures[0]):
                raise Diverged("the loss", step)
        self._window += steps

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.logger.rows, "window": self._window, "seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.logger.rows, self._window = state_dict["rows"], state_dict["window"]
        self._earlier_seconds = state_dict["seconds"]


class Validation(StepCallback):
    """Logs every metric on the validation scenes, and a panel of reconstructions and masks."""

    def __init__(self, scorer: Scorer, history: History, every: int) -> None:
        self.scorer, self.history, self.every = scorer, history, every

    def on_step(self, trainer: Trainer, step: int) -> None:
        if not due(trainer, self.every):
            return
        self.history.settle(trainer)
        scores = self.scorer.score("val")
        if not math.isfinite(scores.loss):
            raise Diverged("the validation loss", step)
        row = {"loss": scores.loss, **scores.means()}
        self.history.logger.log_metrics({f"val/{key}": value for key, value in row.items()}, step)
        if trainer.is_global_zero:
            examples = self.scorer.examples("val", list(scores.table.index[:6]))
            self.history.logger.log_image("val/scenes", [contact_sheet(scene_rows(examples))], step)
