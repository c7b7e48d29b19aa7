"""Callbacks that follow the optimiser's steps."""

import math
import time
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from mvba.callbacks.intervals import gets_row
from mvba.callbacks.ranks import gather
from mvba.optim import Optimizer
from mvba.runtime.signals import Diverged


def is_logged(trainer: Trainer) -> bool:
    """Returns whether the step that has just ended gets a row in the logs."""
    return gets_row(trainer, trainer.global_step)


class StepCallback(Callback):
    """Acts once after each optimiser step, however many passes that took."""

    step = 0  # the last one that has ended

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step != self.step:
            self.step = trainer.global_step
            self.on_step(trainer, self.step)

    def on_step(self, trainer: Trainer, step: int) -> None:
        raise NotImplementedError


class StopOnDivergence(StepCallback):
    """Ends the run if a loss is not finite, and names the first such step.

    The losses stay on the device until a row is logged, so that a step does not wait for a GPU.
    """

    def __init__(self) -> None:
        self._steps: list[int] = []
        self._losses: list[Tensor] = []

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._steps.append(self.step + 1)
        self._losses.append(outputs["loss"].detach())
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def on_step(self, trainer: Trainer, step: int) -> None:
        if is_logged(trainer):
            self._check()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not math.isfinite(trainer.callback_metrics.get("val/loss", 0)):
            raise diverged("the validation loss", trainer.global_step)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._check()
        if not all(weight.isfinite().all() for weight in pl_module.parameters()):
            raise diverged("a weight", trainer.global_step)

    def _check(self) -> None:
        if not self._losses:
            return
        by_rank = gather(torch.stack(self._losses).isfinite().cpu())
        for step, is_finite in zip(self._steps, torch.stack(by_rank).all(0).tolist(), strict=True):
            if not is_finite:
                raise diverged("the loss", step)
        self._steps.clear()
        self._losses.clear()


def diverged(what: str, step: int) -> Diverged:
    """Returns the error for a value that is no longer finite."""
    return Diverged(f"training diverged: {what} is not finite at step {step}")


class RateMonitor(StepCallback):
    """Logs the learning rates, and the images per second since the last row, validation aside."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._restart_clock()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._images += len(batch[0]) * trainer.world_size
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def on_step(self, trainer: Trainer, step: int) -> None:
        module: Any = trainer.lightning_module
        if not (is_logged(trainer) or module.training_log.logs_each_step):
            return
        optimizer = trainer.optimizers[0]
        names = ["lr", *(f"lr_group{n}" for n in range(2, len(optimizer.param_groups) + 1))]
        if isinstance(optimizer, Optimizer):
            names = ["lr", "lr_muon"]
        groups = zip(names, optimizer.param_groups, strict=False)
        rates = {name: group["lr"] for name, group in groups if group["params"]}
        rates["train/images_per_second"] = self._images / (time.perf_counter() - self._since)
        for name, rate in rates.items():
            value = torch.as_tensor(rate, dtype=torch.float64)  # on the CPU, unlike a plain float
            trainer.lightning_module.log(name, value, batch_size=1)
        if is_logged(trainer):
            self._restart_clock()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._paused = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since += time.perf_counter() - self._paused

    def _restart_clock(self) -> None:
        self._images = 0
        self._since = time.perf_counter()
