"""A progress bar with the time left; plain lines where the output is a log file."""

import time

from lightning import LightningModule, Trainer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from mvba.console import duration, say
from mvba.training.callbacks import StepCallback
from mvba.training.logger import RunLogger

_LINE_SECONDS = 20


class ProgressReport(StepCallback):
    def __init__(self, logger: RunLogger) -> None:
        self.logger = logger
        self._bar = Progress(BarColumn(24), TextColumn("{task.description}"), console=Console())
        self._shown: dict[str, float] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step, self._started = trainer.global_step, time.monotonic()
        self._line_at = self._started
        self._task = self._bar.add_task("", total=trainer.max_steps)
        if self._bar.console.is_terminal:
            self._bar.start()

    def on_step(self, trainer: Trainer, step: int) -> None:
        now, row = time.monotonic(), self.logger.rows[-1] if self.logger.rows else {}
        self._shown |= {key: row[key] for key in ("train/loss", "val/fg_ari") if key in row}
        left = (now - self._started) / (step - self._first_step) * (trainer.max_steps - step)
        figures = "".join(f"  {key} {value:.3f}" for key, value in self._shown.items())
        text = f"step {step}/{trainer.max_steps}  {duration(left)} left{figures}"
        self._bar.update(self._task, completed=step, description=text)
        if not self._bar.live.is_started and (now - self._line_at > _LINE_SECONDS or not left):
            self._line_at = now
            say(text)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.on_train_end(trainer, pl_module)
