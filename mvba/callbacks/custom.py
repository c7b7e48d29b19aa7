"""The user's own callbacks, which `trainer.callbacks` names."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning import Callback, LightningModule, Trainer

from datamodules.utils.plugins import ComponentSpec
from mvba.storage.checkpoint import check_origin


class CustomCallbacks(Callback):
    """Holds them, keeps a digest of each one's file in the checkpoint, and says if that changes."""

    def __init__(self, specs: list[ComponentSpec]) -> None:
        self.callbacks: list[Callback] = [spec.build() for spec in specs]
        self.specs = specs
        self.digests = {spec.title: spec.digest for spec in specs}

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


def build_callbacks(
    entries: Iterable[Mapping[str, Any]], home: str | None = None
) -> CustomCallbacks:
    """A bare name is one of Lightning's callbacks, as in LightningCLI."""
    specs = []
    for entry in entries:
        name = entry["class_path"]
        class_path = f"lightning.pytorch.callbacks.{name}" if name.isidentifier() else name
        spec = ComponentSpec("trainer.callbacks", class_path, Callback, entry["init_args"], home)
        spec.title = f"trainer.callbacks: {name}"
        specs.append(spec)
    return CustomCallbacks(specs)
