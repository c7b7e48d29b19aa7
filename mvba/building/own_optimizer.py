"""Takes what the `configure_optimizers` of a user's model returns, in any of Lightning's forms."""

import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from lightning import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from datamodules.order import EpochBatches, StepBatches
from datamodules.scenes import SceneDataModule
from datamodules.utils.errors import InputError, require
from mvba.models.base import has
from mvba.predictor import Predictor

_FORM = (
    "one optimiser, alone or with its schedulers, as in "
    '{"optimizer": ..., "lr_scheduler": {"scheduler": ..., "interval": "step"}}'
)


class OwnOptimizer(NamedTuple):
    optimizer: Optimizer
    schedulers: list[dict[str, Any]]  # each as Lightning's `lr_scheduler` entry


def own_optimizer(model: Predictor) -> OwnOptimizer | None:
    """Returns None if the model leaves its optimiser to the config."""
    if not has(model, "configure_optimizers"):
        return None

    returned = model.configure_optimizers()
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


def for_trainer(schedulers: list[dict[str, Any]], trainer: Trainer | None) -> list[dict[str, Any]]:
    """Returns the schedulers in the form that makes them act as intended under this Trainer."""
    data = getattr(trainer, "datamodule", None)
    if not (trainer and isinstance(data, SceneDataModule) and isinstance(data.order, StepBatches)):
        return schedulers
    passes = trainer.accumulate_grad_batches
    steps_per_epoch = len(EpochBatches(data.order.order)) // passes
    interval = int(trainer.val_check_interval or 1)
    return [counted_in_batches(entry, passes, steps_per_epoch, interval) for entry in schedulers]


def counted_in_batches(
    entry: dict[str, Any], passes: int, steps_per_epoch: int, batches_per_validation: int
) -> dict[str, Any]:
    """The same scheduler for a run that is one long epoch, in which Lightning ends none.

    One that watches a metric acts at each validation, and one that counts epochs after each pass
    through the training scenes.
    """
    frequency = entry.get("frequency", 1)
    if isinstance(entry["scheduler"], ReduceLROnPlateau):
        return entry | {"interval": "step", "frequency": frequency * batches_per_validation}
    if entry.get("interval", "epoch") == "epoch":
        frequency *= steps_per_epoch
    return entry | {"interval": "step", "frequency": frequency * passes}


def require_plain(name: str, state: object) -> None:
    """Checkpoints are never unpickled, so one with other objects in it could not be resumed."""
    buffer = io.BytesIO()
    try:
        torch.save(state, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except Exception as error:  # pickling fails in many ways
        raise InputError(f"{name} must hold only tensors and plain values") from error
