"""What a run keeps in its checkpoints to go on exactly, and which one it goes on from."""

from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer

from datamodules.support.errors import InputError
from mvba.callbacks.history import History
from mvba.checkpoint import Checkpoint, DamagedCheckpoint, read_checkpoint
from mvba.console import warn
from mvba.run.folder import RunFolder
from mvba.run.logger import RunLogger


def newest_checkpoint(folder: RunFolder, quiet: bool = False) -> tuple[Path, Checkpoint] | None:
    """The newest one that is whole. None only if the run never wrote one."""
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


class RunHistory(History):
    """Carries the rows of metrics.csv in each checkpoint, and ends the run with a validation."""

    state_key = "History"

    def __init__(self, logger: RunLogger, every: int, fingerprint: str | None) -> None:
        super().__init__(every)
        self.logger, self.fingerprint = logger, fingerprint

    def on_step(self, trainer: Trainer, step: int) -> None:
        super().on_step(trainer, step)
        trainer.should_stop |= step == trainer.max_steps  # Lightning validates before it stops

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"rows": self.logger.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.logger.rows = state_dict["rows"]

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        del checkpoint["loops"]  # see counters.py
        checkpoint["data_fingerprint"] = self.fingerprint
        checkpoint["stopped_early"] = (
            trainer.should_stop and trainer.global_step < trainer.max_steps
        )
