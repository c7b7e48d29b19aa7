"""What a run keeps in its checkpoints to go on exactly, and which one it goes on from."""

import time
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer

from datamodules.utils.errors import InputError
from mvba.callbacks.steps import StepCallback
from mvba.console import warn
from mvba.loggers.run_logger import RunLogger
from mvba.storage.checkpoint import Checkpoint, DamagedCheckpoint, packed_record, read_checkpoint
from mvba.storage.folder import RunFolder
from mvba.storage.run_data import RunRecord


def newest_checkpoint(folder: RunFolder, quiet: bool = False) -> tuple[Path, Checkpoint] | None:
    """Returns the newest checkpoint that is whole, or None if the run never wrote one."""
    damage: list[InputError] = []
    for path in filter(Path.exists, map(folder.checkpoint, ("last", "previous", "best"))):
        try:
            checkpoint = read_checkpoint(path)
        except DamagedCheckpoint as error:
            damage.append(error)
            continue
        if damage and not quiet:
            warn(f"{damage[0]}; going on from {path.name} (step {checkpoint['global_step']})")
        return path, checkpoint
    if damage:
        raise InputError(f"{damage[0]}, and there is no earlier one to go on from")
    return None


class RunHistory(StepCallback):
    """Carries the rows of metrics.csv, the time spent and the run's record in each checkpoint.

    It also ends the run with a logged row and a validation, whatever the number of the last step.
    """

    state_key = "History"

    def __init__(self, logger: RunLogger, record: RunRecord) -> None:
        self.logger = logger
        self.record = packed_record(record)
        self._earlier_seconds = 0.0
        self._started = time.monotonic()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._started = time.monotonic()

    def on_step(self, trainer: Trainer, step: int) -> None:
        if step == trainer.max_steps:
            trainer.should_stop = True  # Lightning logs and validates before it stops

    def state_dict(self) -> dict[str, Any]:
        seconds = self._earlier_seconds + time.monotonic() - self._started
        return {"rows": self.logger.rows, "seconds": seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.logger.restore(state_dict["rows"])
        self._earlier_seconds = state_dict["seconds"]

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        del checkpoint["loops"]  # `checkpoint.loop_progress` makes them anew from the step
        checkpoint |= self.record
        is_early = trainer.global_step < trainer.max_steps
        checkpoint["stopped_early"] = trainer.should_stop and is_early
