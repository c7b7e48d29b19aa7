"""Logs the losses of training, as means over all ranks and over the steps since the last row."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from mvba.callbacks.intervals import gets_row, steps_per_row
from mvba.console import warn
from mvba.metrics.running_means import RunningMeans


class TrainingLog:
    """Keeps the running means for a LightningModule.

    Args:
        logs_each_step: Also log at the steps that get no row, for callbacks to read. Those values
            are each rank's own, so that the ranks wait for each other only once for a row.
    """

    def __init__(self, logs_each_step: bool) -> None:
        self.logs_each_step = logs_each_step
        self._means = RunningMeans()
        self._step_of_last_pass: int | None = None

    def add(self, module: LightningModule, values: Mapping[str, Tensor]) -> None:
        """Logs each of these values of the current step as train/NAME."""
        trainer = module.trainer
        self._step_of_last_pass = trainer.global_step
        detached = {name: value.detach().float() for name, value in values.items()}
        means = self._means.add(detached, trainer.global_step, steps_per_row(trainer))
        if gets_row(trainer, trainer.global_step + 1):
            means = _over_ranks(module, means)
        elif not self.logs_each_step:
            return
        has_bar = trainer.progress_bar_callback is not None  # a bar makes the step wait
        for name, mean in means.items():
            module.log(f"train/{name}", mean, prog_bar=has_bar and name == "loss", batch_size=1)

    def state(self, module: LightningModule) -> dict[str, Any]:
        """Returns what `resume` needs of a checkpoint. All ranks must call it."""
        # The row of a step at which training stops is logged, however few steps it has.
        means = RunningMeans() if module.trainer.should_stop else self._means
        sums = {name: float(total) for name, total in _over_ranks(module, means.sums).items()}
        return {
            "running_means": means.state_dict() | {"sums": sums},
            "is_inside_step": self._step_of_last_pass == module.global_step,
        }

    def resume(self, checkpoint: Mapping[str, Any]) -> None:
        self._means.load_state_dict(checkpoint["running_means"])
        if checkpoint.get("is_inside_step"):
            warn(
                "this checkpoint was saved between the accumulated passes of one step, so the "
                "resume is not exact; make val_check_interval a multiple of accumulate_grad_batches"
            )


def _over_ranks(module: LightningModule, values: Mapping[str, Tensor | float]) -> dict[str, Tensor]:
    if not values:
        return {}
    stacked = torch.stack([torch.as_tensor(x).to(module.device) for x in values.values()])
    return dict(zip(values, module.trainer.strategy.reduce(stacked), strict=True))
