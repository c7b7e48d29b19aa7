"""The callbacks that `trainer.callbacks` names."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lightning import Callback, LightningModule, Trainer

from datamodules.support.errors import InputError, first_line
from mvba.checkpoint import check_origin
from mvba.plugins import code_digest, find_class, typed_arguments


class OwnCode(Callback):
    """Keeps a digest of each callback's file in the checkpoint, and says when one has changed."""

    def __init__(self, titled: Sequence[tuple[str, Callback]]) -> None:
        self.callbacks = [callback for _, callback in titled]
        self.digests = {title: code_digest(type(callback)) for title, callback in titled}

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
) -> list[tuple[str, Callback]]:
    """Each with its title for messages. A bare name is one of Lightning's, as in LightningCLI."""
    built = []
    for entry in entries:
        name, title = entry["class_path"], f"trainer.callbacks: {entry['class_path']}"
        name = f"lightning.pytorch.callbacks.{name}" if name.isidentifier() else name
        kind = find_class(title, name, Callback, home)
        arguments = typed_arguments(title, kind, entry["init_args"])
        try:
            built.append((title, kind(**arguments)))
        except Exception as error:  # the user's constructor may raise anything
            raise InputError(f"{title} cannot be built ({first_line(error)})") from error
    return built
