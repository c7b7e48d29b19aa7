"""The user's own callbacks, which `trainer.callbacks` names."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch import callbacks as stock

from datamodules.utils.errors import require
from datamodules.utils.plugins import ComponentSpec
from mvba.building.custom import reads_attribute
from mvba.building.own_optimizer import require_plain
from mvba.storage.checkpoint import check_origin

_OF_EPOCHS = (
    stock.BaseFinetuning,
    stock.GradientAccumulationScheduler,
    stock.ModelPruning,
    stock.StochasticWeightAveraging,
)


class CustomCallbacks(Callback):
    """Holds them, keeps a digest of each one's file in the checkpoint, and says if that changes."""

    def __init__(self, specs: list[ComponentSpec]) -> None:
        self.callbacks: list[Callback] = [spec.build() for spec in specs]
        self.specs = specs
        self.digests = {spec.title: spec.digest for spec in specs}

    def check(self) -> None:
        """Refuses a callback that could not act as in Lightning, or could not be resumed."""
        for callback, spec in zip(self.callbacks, self.specs, strict=True):
            require(
                not _counts_epochs(callback),
                f"{spec.title} acts by epochs, and a run of `mvba train` is one long epoch; act on "
                "steps or validations, or use MVBAModule under a Trainer of your own",
            )
            require_plain(f"{spec.title}: its state_dict", callback.state_dict())

    def has(self, kind: type) -> bool:
        return any(isinstance(callback, kind) for callback in self.callbacks)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["code"] = dict(self.digests)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        check_origin({"code": self.digests}, checkpoint, quiet=not trainer.is_global_zero)


def _counts_epochs(callback: Callback) -> bool:
    if isinstance(callback, _OF_EPOCHS):
        return True
    if isinstance(callback, stock.ModelCheckpoint) and (callback.every_n_epochs or 0) > 1:
        return True
    if isinstance(callback, stock.LearningRateMonitor) and callback.logging_interval == "epoch":
        return True
    own_classes = [
        x for x in type(callback).__mro__[:-1] if not x.__module__.startswith("lightning")
    ]
    own_methods = {name for kind in own_classes for name in vars(kind)}
    has_epoch_hook = own_methods & {"on_train_epoch_start", "on_train_epoch_end"}
    return bool(has_epoch_hook) or reads_attribute(callback, own_methods, "current_epoch")


def build_callbacks(
    entries: Iterable[Mapping[str, Any]], home: str | None = None
) -> CustomCallbacks:
    """Builds the user's callbacks.

    A bare name is one of Lightning's callbacks, as in LightningCLI.
    """
    specs = []
    for entry in entries:
        name = entry["class_path"]
        class_path = f"lightning.pytorch.callbacks.{name}" if name.isidentifier() else name
        spec = ComponentSpec("trainer.callbacks", class_path, Callback, entry["init_args"], home)
        spec.title = f"trainer.callbacks: {name}"
        specs.append(spec)
    return CustomCallbacks(specs)
