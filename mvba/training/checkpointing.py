"""When checkpoints are written: by step, by time, on a better validation loss and on a signal."""

import time
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.plugins.io import CheckpointIO

from datamodules.errors import InputError
from datamodules.files import write_file
from mvba.config import TrainerOptions
from mvba.console import warn
from mvba.run_folder import RunFolder
from mvba.training.callbacks import Diverged, History, StepCallback, due
from mvba.training.checkpoint import (
    Checkpoint,
    DamagedCheckpoint,
    read_checkpoint,
    write_checkpoint,
)
from mvba.training.ranks import gather, together
from mvba.training.signals import Stopped, on_stop

_AGREE_EVERY = 10  # steps between the ranks' talks about signals and the clock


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


class HeldCheckpoints(CheckpointIO):
    """Passes checkpoints between Lightning and us in memory, and leaves the files to us:
    Lightning's own save is not atomic across file systems, and hides a PermissionError.
    """

    def __init__(self, held: Checkpoint | None) -> None:
        self.held = held or {}

    def save_checkpoint(
        self, checkpoint: Checkpoint, path: Any, storage_options: Any = None
    ) -> None:
        self.held = checkpoint

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Checkpoint:
        return self.held

    def remove_checkpoint(self, path: Any) -> None:
        self.held = {}


class Checkpointer(StepCallback):
    """Comes after the callbacks that log, so that a checkpoint holds its own step's row."""

    def __init__(
        self,
        folder: RunFolder | None,
        options: TrainerOptions,
        history: History,
        io: HeldCheckpoints,
    ) -> None:
        self.folder, self.options, self.history, self.io = folder, options, history, io
        self._signal, self._saved_at = 0, time.monotonic()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        on_stop(lambda number: setattr(self, "_signal", number))

    def on_step(self, trainer: Trainer, step: int) -> None:
        signal, late = 0, False
        if trainer.world_size == 1 or due(trainer, _AGREE_EVERY):
            late = time.monotonic() - self._saved_at > 60 * self.options.checkpoint_minutes
            signal, late = max(gather((self._signal, late)))
        names = ["best"] * self._is_best(step)
        names += ["last"] * bool(signal or late or due(trainer, self.options.checkpoint_every))
        if names:
            self.history.settle(trainer)
            if not all(p.isfinite().all() for p in trainer.lightning_module.parameters()):
                raise Diverged("a weight", step)
            trainer.save_checkpoint("held", weights_only=False)
        rows = self.history.logger.rows
        if names or (rows and rows[-1]["step"] == step):
            together(lambda: self._write(names))
        if signal:
            raise Stopped(signal, f"Saved step {step}.")

    def _is_best(self, step: int) -> bool:
        rows = self.history.logger.rows
        if not rows or rows[-1]["step"] != step or "val/loss" not in rows[-1]:
            return False
        return rows[-1]["val/loss"] <= min(row["val/loss"] for row in rows if "val/loss" in row)

    def _write(self, names: list[str]) -> None:
        if "last" in names:
            self._saved_at = time.monotonic()
        if self.folder is None:
            return
        self.history.logger.write()
        for name in names:
            path = self.folder.checkpoint(name)
            if name == "last" and path.exists():
                write_file(self.folder.checkpoint("previous"), path.read_bytes())
            write_checkpoint(path, self.io.held)
