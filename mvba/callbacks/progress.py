"""A progress bar over the whole run, which goes on from the step that it resumes at."""

from contextlib import ExitStack

from lightning import LightningModule, Trainer

from mvba.callbacks.steps import StepCallback, is_logged
from mvba.console import progress

_SHOWN = ("train/loss", "val/fg_ari", "val/video_fg_ari")


class ProgressReport(StepCallback):
    """Shows the steps that are done and the time that is left."""

    def __init__(self) -> None:
        self._open = ExitStack()
        self._note = ""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._report = self._open.enter_context(progress(trainer.is_global_zero))

    def on_step(self, trainer: Trainer, step: int) -> None:
        if is_logged(trainer):
            metrics = trainer.callback_metrics
            shown = [key for key in _SHOWN if key in metrics]
            self._note = "".join(f"  {key} {float(metrics[key]):.3f}" for key in shown)
        self._report("step", step, trainer.max_steps, self._note)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._open.close()
