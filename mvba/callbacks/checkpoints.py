"""Writes checkpoints whole: by step, by time, on a better validation loss and on a signal."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from datamodules.utils.errors import UnreadableScene
from datamodules.utils.files import write_file
from mvba.building.own_optimizer import require_plain
from mvba.callbacks.intervals import is_due
from mvba.callbacks.ranks import gather, together
from mvba.callbacks.steps import is_logged
from mvba.runtime.signals import Stopped, on_stop
from mvba.storage.checkpoint import Checkpoint, write_checkpoint

_AGREE_EVERY = 10  # steps between the ranks' talks about signals and the clock


class Checkpointer(Callback):
    """Writes last.ckpt, previous.ckpt and best.ckpt.

    It acts as the next step begins, when the step before has been logged and validated. So it
    must come before any callback that acts then too.

    Args:
        folder: Where to write. Ranks other than 0 need not know it.
        every: Steps between checkpoints.
        keep_every: Steps between further checkpoints, which are never replaced; 0 for none.
        minutes: The longest time between checkpoints.
        best_loss: The validation loss to beat.
        flush: Is called after each logged step, and before each write.
        on_saved: Is called after each new last.ckpt but the final one.
    """

    def __init__(
        self,
        folder: Path | None,
        every: int,
        keep_every: int,
        minutes: float,
        best_loss: float,
        flush: Callable[[], None],
        on_saved: Callable[[], None],
    ) -> None:
        self.folder = folder
        self.every = every
        self.keep_every = keep_every
        self.minutes = minutes
        self.best_loss = best_loss
        self.flush = flush
        self.on_saved = on_saved
        self._signal = 0
        self._saved_at = time.monotonic()
        self._is_best = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        on_stop(self._note_signal)

    def _note_signal(self, number: int) -> None:
        self._signal = number

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loss = float(trainer.callback_metrics.get("val/loss", math.nan))
        if loss <= self.best_loss and not trainer.sanity_checking:
            self.best_loss = loss
            self._is_best = True

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step != self._step:
            self.after_step(trainer, is_last=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.after_step(trainer, is_last=True)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Saves a checkpoint if a scene cannot be read.

        That happens between steps, so the state is whole. Other ranks could not be asked.
        """
        is_training = trainer.state.fn == "fit" and 0 < trainer.global_step < trainer.max_steps
        if isinstance(exception, UnreadableScene) and trainer.world_size == 1 and is_training:
            self._write(["last"], _take_checkpoint(trainer), is_writer=True)

    def after_step(self, trainer: Trainer, is_last: bool) -> None:
        self._step = trainer.global_step
        signal = 0
        is_overdue = False
        if trainer.world_size == 1 or is_last or is_due(trainer, trainer.global_step, _AGREE_EVERY):
            is_overdue = time.monotonic() - self._saved_at > 60 * self.minutes
            signal, is_overdue = max(gather((self._signal, is_overdue)))

        names = ["best"] if self._is_best else []
        self._is_best = False
        if signal or is_overdue or is_last or is_due(trainer, trainer.global_step, self.every):
            names.append("last")
        if self.keep_every and is_due(trainer, trainer.global_step, self.keep_every):
            names.append(f"step-{trainer.global_step}")
        checkpoint = _take_checkpoint(trainer) if names else {}
        if names or is_logged(trainer):
            together(lambda: self._write(names, checkpoint, trainer.is_global_zero))
        if signal:
            raise Stopped(signal, f"Saved step {self._step}.")
        if "last" in names and not is_last:
            self.on_saved()

    def _write(self, names: list[str], checkpoint: Checkpoint, is_writer: bool) -> None:
        if "last" in names:
            self._saved_at = time.monotonic()
        if self.folder is None or not is_writer:
            return
        self.flush()
        for name, state in checkpoint.get("callbacks", {}).items():
            require_plain(f"trainer.callbacks: the state_dict of {name}", state)
        for name in names:
            path = self.folder / f"{name}.ckpt"
            if name == "last" and path.exists():
                write_file(self.folder / "previous.ckpt", path.read_bytes())
            write_checkpoint(path, checkpoint)


class _InMemory(TorchCheckpointIO):
    """Takes a checkpoint from Lightning, and leaves the file to us.

    Lightning's own save is not atomic across file systems, and it hides a PermissionError.
    """

    def __init__(self) -> None:
        self.checkpoint: Checkpoint = {}

    def save_checkpoint(
        self, checkpoint: Checkpoint, path: Any, storage_options: Any = None
    ) -> None:
        self.checkpoint = checkpoint


def _take_checkpoint(trainer: Trainer) -> Checkpoint:
    usual = trainer.strategy.checkpoint_io
    in_memory = _InMemory()
    trainer.strategy.checkpoint_io = in_memory
    try:
        trainer.save_checkpoint("unused", weights_only=False)
    finally:
        trainer.strategy.checkpoint_io = usual
    return in_memory.checkpoint
