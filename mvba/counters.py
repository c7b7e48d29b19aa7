"""The one place that touches Lightning's private state. tests/mvba/test_module.py pins it."""

from lightning import Trainer


def start_at(trainer: Trainer, step: int) -> None:
    """Make a fit count on from `step`, for which Lightning has no public way.

    A run folder's checkpoints hold none of Lightning's own counts. Those are of batches, which
    would tie a checkpoint to one `accumulate` and make a resume skip into its loader.
    """
    loop, batches = trainer.fit_loop.epoch_loop, step * trainer.accumulate_grad_batches
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    loop.batch_progress.total.ready = batches  # validation is due by this count
    loop._batches_that_stepped = step  # and logging by this one
