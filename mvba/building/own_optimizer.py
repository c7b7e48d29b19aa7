"""Takes what the `configure_optimizers` of a user's model returns, in any of Lightning's forms."""

import io
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from lightning import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from datamodules.order import EpochBatches, StepBatches
from datamodules.scenes import SceneDataModule
from datamodules.utils.errors import InputError, require
from mvba.plain import without_numpy
from mvba.predictor import Predictor

_FORM = (
    "one optimiser, alone or with its schedulers, as in "
    '{"optimizer": ..., "lr_scheduler": {"scheduler": ..., "interval": "step"}}'
)


class OwnOptimizer(NamedTuple):
    """Holds the optimiser and the schedulers that a user's model returned."""

    optimizer: Optimizer
    schedulers: list[dict[str, Any]]  # each as Lightning's `lr_scheduler` entry


class LongEpoch(NamedTuple):
    """The length of a run that is one long epoch.

    A model's `configure_optimizers` sees this as its `trainer`, since asking the real one for its
    steps would spoil a resume.
    """

    max_steps: int
    steps_per_epoch: int  # of one pass through the training scenes
    steps_per_validation: int
    accumulate_grad_batches: int = 1
    world_size: int = 1

    @property
    def estimated_stepping_batches(self) -> int:
        return self.max_steps

    @property
    def max_epochs(self) -> int:
        return math.ceil(self.max_steps / self.steps_per_epoch)


def long_epoch_of(trainer: Trainer | None) -> LongEpoch | None:
    """Returns None unless this Trainer gets all its steps as one epoch."""
    data = getattr(trainer, "datamodule", None)
    if not (trainer and isinstance(data, SceneDataModule) and isinstance(data.order, StepBatches)):
        return None
    passes = trainer.accumulate_grad_batches
    steps_per_epoch = len(EpochBatches(data.order.order)) // passes
    steps_per_validation = max(1, int(trainer.val_check_interval or 1) // passes)
    return LongEpoch(
        trainer.max_steps, steps_per_epoch, steps_per_validation, passes, trainer.world_size
    )


def own_optimizer(model: Predictor, trainer: Trainer | LongEpoch | None) -> OwnOptimizer:
    """Calls the model's `configure_optimizers`, and refuses what could not act as in Lightning."""
    returned = model.configure_optimizers(trainer)
    parts = list(_parts(returned))
    optimizers = [part for part in parts if isinstance(part, Optimizer)]
    entries = [
        part if isinstance(part, dict) else {"scheduler": part}
        for part in parts
        if not isinstance(part, Optimizer)
    ]
    require(
        len(optimizers) == 1 and all(isinstance(x["scheduler"], LRScheduler) for x in entries),
        f"{model.title} has a `configure_optimizers` that returns "
        f"{', '.join(type(part).__name__ for part in parts)}; expected {_FORM}",
    )
    if isinstance(returned, Mapping) and "monitor" in returned:
        entries = [{"monitor": returned["monitor"]} | entry for entry in entries]

    for entry in entries:
        is_watching = isinstance(entry["scheduler"], ReduceLROnPlateau)
        require(
            "monitor" in entry or not is_watching,
            f"{model.title}: its ReduceLROnPlateau needs a `monitor`, such as val/loss",
        )
        name = type(entry["scheduler"]).__name__
        require_plain(f"{model.title}: the state of its {name}", entry["scheduler"].state_dict())
    if isinstance(trainer, LongEpoch):
        entries = [_counted_in_batches(entry, trainer, model.title) for entry in entries]
    return OwnOptimizer(optimizers[0], entries)


def _parts(returned: Any) -> Any:
    """Yields each optimiser, and each scheduler or its entry."""
    if isinstance(returned, list | tuple):
        for item in returned:
            yield from _parts(item)
    elif isinstance(returned, Mapping) and "scheduler" in returned and "optimizer" not in returned:
        yield dict(returned)
    elif isinstance(returned, Mapping):
        # Lightning passes over other keys, such as a `scheduler` beside the `optimizer`.
        for key, item in returned.items():
            if key in ("optimizer", "lr_scheduler"):
                yield from _parts(item)
            elif key != "monitor":
                yield key
    else:
        yield returned


def _counted_in_batches(entry: dict[str, Any], run: LongEpoch, title: str) -> dict[str, Any]:
    """Returns the same scheduler for a run in which Lightning ends no epoch.

    One that counts epochs acts after each pass through the training scenes, or at each validation
    if it watches a metric.
    """
    steps = entry.get("frequency", 1)
    is_watching = isinstance(entry["scheduler"], ReduceLROnPlateau)
    if entry.get("interval", "epoch") == "epoch":
        steps *= run.steps_per_validation if is_watching else run.steps_per_epoch
    if is_watching and entry.get("strict", True):
        section = entry["monitor"].partition("/")[0]
        require(
            section in ("train", "val"),
            f"{title}: its ReduceLROnPlateau watches {entry['monitor']}, which is never logged; "
            "watch a key such as val/loss or train/loss",
        )
        require(
            section == "train" or steps >= min(run.steps_per_validation, run.max_steps),
            f"{title}: its ReduceLROnPlateau would read {entry['monitor']} after {steps} steps, "
            "before the first validation; make its frequency trainer.validate_every",
        )
    return entry | {"interval": "step", "frequency": steps * run.accumulate_grad_batches}


def require_plain(name: str, state: object) -> None:
    """Checkpoints are never unpickled, so one with other objects in it could not be resumed."""
    buffer = io.BytesIO()
    try:
        torch.save(without_numpy(state), buffer)
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except Exception as error:  # pickling fails in many ways
        raise InputError(f"{name} must hold only tensors and plain values") from error
