"""Which steps get a periodic action, such as a checkpoint or a row in the logs."""

from lightning import Trainer


def is_due(trainer: Trainer, step: int, every: int) -> bool:
    """Returns whether an action is due once `step` steps have ended.

    The last step always gets it.
    """
    return step % every == 0 or step == trainer.max_steps


def steps_per_row(trainer: Trainer) -> int:
    """Returns how many steps one row in the logs covers."""
    return getattr(trainer, "log_every_n_steps", 1) or 1


def gets_row(trainer: Trainer, step: int) -> bool:
    """Returns whether the logs get a row once `step` steps have ended."""
    return is_due(trainer, step, steps_per_row(trainer))
