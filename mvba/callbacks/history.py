"""The course of training: means of the loss and its parts, and a stop when they are not finite."""

import math
import time
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from datamodules.support.errors import InputError
from mvba.callbacks.ranks import gather

_FIRST_COLUMNS = ("loss", "error", "alpha_where", "alpha_what")  # of a window stored as lists


class Diverged(InputError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(f"training diverged: {what} is not finite at step {step}")


class StepCallback(Callback):
    """Acts once after each optimiser step, however many passes that took."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step != self._step:
            self._step = trainer.global_step
            self.on_step(trainer, self._step)

    def on_step(self, trainer: Trainer, step: int) -> None:
        raise NotImplementedError


def due(trainer: Trainer, every: int) -> bool:
    return trainer.global_step % every == 0 or trainer.global_step == trainer.max_steps


def is_logged(trainer: Trainer) -> bool:
    return due(trainer, getattr(trainer, "log_every_n_steps", 1) or 1)


class History(StepCallback):
    """Logs the step's `figures` as train/NAME, each a mean over the steps since the last row.

    Figures stay on the device until they are needed, so that a step does not wait for the GPU.
    """

    def __init__(self, every: int) -> None:
        self.every = every
        self._unsettled: list[tuple[int, dict[str, Tensor]]] = []
        self._window: list[dict[str, float]] = []
        self._earlier_seconds, self._started, self._since = 0.0, time.monotonic(), 0.0
        self._step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._started = self._since = time.monotonic()
        self._images = 0

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._unsettled.append((self._step + 1, dict(outputs["figures"])))
        self._images += len(batch[0])
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def on_step(self, trainer: Trainer, step: int) -> None:
        if (norm := getattr(trainer.lightning_module, "grad_norm", None)) is not None:
            for _, figures in self._unsettled[-trainer.accumulate_grad_batches :]:
                figures["grad_norm"] = norm
        if not (due(trainer, self.every) or trainer.should_stop):
            return
        self.settle()
        row = {
            f"train/{name}": math.fsum(values) / len(values)
            for name in self._window[-1]
            for values in [[each[name] for each in self._window if name in each]]
        }
        groups = zip(("lr", "lr_muon"), trainer.optimizers[0].param_groups, strict=False)
        row |= {name: group["lr"] for name, group in groups if group["params"]}
        (since, self._since), self._window = (self._since, time.monotonic()), []
        row["train/images_per_second"] = self._images * trainer.world_size / (self._since - since)
        self._images = 0
        # For callbacks that monitor them. `log_dict` would cost as much as ten steps on a GPU.
        trainer.callback_metrics.update({name: torch.tensor(x) for name, x in row.items()})
        for logger in trainer.loggers:
            logger.log_metrics(row, step)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.settle()
        self._paused = time.monotonic()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since += time.monotonic() - self._paused
        if not math.isfinite(trainer.callback_metrics.get("val/loss", 0)):
            raise Diverged("the validation loss", trainer.global_step)

    def settle(self) -> None:
        """Fetch the figures of the latest steps from all ranks, and check them."""
        self._unsettled = [each for each in self._unsettled if each[0] <= self._step]  # whole ones
        if not self._unsettled:
            return
        names, steps = list(self._unsettled[0][1]), torch.tensor([s for s, _ in self._unsettled])
        own = torch.stack([x for _, figures in self._unsettled for x in figures.values()])
        passes, self._unsettled = torch.stack(gather(own.cpu())).mean(0).view(len(steps), -1), []
        steps = steps.unique()
        means = passes.view(len(steps), -1, len(names)).mean(1)
        for step, values in zip(steps.tolist(), means.tolist(), strict=True):
            self._window.append(dict(zip(names, values, strict=True)))
            if not math.isfinite(self._window[-1]["loss"]):
                raise Diverged("the loss", step)

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        seconds = self._earlier_seconds + time.monotonic() - self._started
        return {"window": self._window, "seconds": seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._earlier_seconds = state_dict["seconds"]
        self._window = [
            each if isinstance(each, dict) else dict(zip(_FIRST_COLUMNS, each, strict=True))
            for each in state_dict["window"]
        ]
