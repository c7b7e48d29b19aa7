"""Writes checkpoints whole: by step, by time, on a better validation loss and on a signal."""

import io
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from datamodules.support.errors import InputError, UnreadableScene
from datamodules.support.files import write_file
from mvba.callbacks.history import Diverged, due, is_logged
from mvba.callbacks.ranks import gather, together
from mvba.checkpoint import Checkpoint, write_checkpoint
from mvba.signals import Stopped, on_stop

_AGREE_EVERY = 10  # steps between the ranks' talks about signals and the clock


class _Held(TorchCheckpointIO):
    """Takes a checkpoint from Lightning in memory, and leaves the file to us: Lightning's own
    save is not atomic across file systems, and hides a PermissionError.
    """

    def __init__(self) -> None:
        self.checkpoint: Checkpoint = {}

    def save_checkpoint(
        self, checkpoint: Checkpoint, path: Any, storage_options: Any = None
    ) -> None:
        self.checkpoint = checkpoint


class Checkpointer(Callback):
    """Writes last.ckpt, previous.ckpt and best.ckpt into `folder`, which other ranks need not know.

    It acts as the next step begins, when the step before has been logged and validated, so it
    must come before any callback that acts then too. `flush` is called between steps, and before
    each write. `best` is the validation loss to beat.
    """

    def __init__(
        self,
        folder: Path | None,
        every: int,
        minutes: float = math.inf,
        best: float = math.inf,
        flush: Callable[[], None] = lambda: None,
    ) -> None:
        self.folder, self.every, self.minutes, self.best, self.flush = (
            folder,
            every,
            minutes,
            best,
            flush,
        )
        self._signal, self._saved_at, self._is_best = 0, time.monotonic(), False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        on_stop(lambda number: setattr(self, "_signal", number))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loss = float(trainer.callback_metrics.get("val/loss", math.nan))
        if loss <= self.best and not trainer.sanity_checking:
            self.best, self._is_best = loss, True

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
        """A scene is read between steps, so the state is whole. Other ranks could not be asked."""
        is_training = trainer.state.fn == "fit" and 0 < trainer.global_step < trainer.max_steps
        if isinstance(exception, UnreadableScene) and trainer.world_size == 1 and is_training:
            self._write(["last"], self._take(trainer), is_writer=True)

    def after_step(self, trainer: Trainer, is_last: bool) -> None:
        self._step, signal, late = trainer.global_step, 0, False
        if trainer.world_size == 1 or is_last or due(trainer, _AGREE_EVERY):
            late = time.monotonic() - self._saved_at > 60 * self.minutes
            signal, late = max(gather((self._signal, late)))
        names = ["best"] * self._is_best
        names += ["last"] * bool(signal or late or is_last or due(trainer, self.every))
        checkpoint, self._is_best = self._take(trainer) if names else {}, False
        if names or is_logged(trainer):
            together(lambda: self._write(names, checkpoint, trainer.is_global_zero))
        if signal:
            raise Stopped(signal, f"Saved step {self._step}.")

    def _take(self, trainer: Trainer) -> Checkpoint:
        before, held = trainer.strategy.checkpoint_io, _Held()
        trainer.strategy.checkpoint_io = held
        try:
            trainer.save_checkpoint("held", weights_only=False)
        finally:
            trainer.strategy.checkpoint_io = before
        if not all(p.isfinite().all() for p in trainer.lightning_module.parameters()):
            raise Diverged("a weight", trainer.global_step)
        return held.checkpoint

    def _write(self, names: list[str], checkpoint: Checkpoint, is_writer: bool) -> None:
        if "last" in names:
            self._saved_at = time.monotonic()
        if self.folder is None or not is_writer:
            return
        self.flush()
        for name, state in checkpoint.get("callbacks", {}).items():
            _require_plain(name, state)
        for name in names:
            path = self.folder / f"{name}.ckpt"
            if name == "last" and path.exists():
                write_file(self.folder / "previous.ckpt", path.read_bytes())
            write_checkpoint(path, checkpoint)


def _require_plain(name: str, state: object) -> None:
    """Checkpoints are never unpickled, so one with other objects in it could not be resumed."""
    try:
        torch.save(state, buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except Exception as error:  # pickling fails in many ways
        raise InputError(
            f"trainer.callbacks: the state_dict of {name} must hold only tensors and plain values"
        ) from error
