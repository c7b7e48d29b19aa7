"""Turns what `MVBAModule` is given into a config and a model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from mvba.building.build import build_predictor
from mvba.building.describe import can_be_built_again, described
from mvba.config.effects import acting_settings
from mvba.config.files import Files, read_settings
from mvba.config.options import Config
from mvba.config.reading import checked
from mvba.config.resolving import resolve
from mvba.console import warn
from mvba.dotted import Settings
from mvba.predictor import Predictor
from mvba.storage import checkpoint as checkpoints
from mvba.storage.fine_tuning import resolve_new_run

_MODULE_KEYS = (
    *("seed", "model.", "optimizer.", "postprocess"),
    *("data.image_size", "data.frames", "trainer.compile", "trainer.val_loss"),
)


class Built(NamedTuple):
    """A config that needs no resolving, and its model.

    Args:
        logs_each_step: Whether callbacks can read the losses of every step, and not only of those
            that get a row in the logs. Logging a value takes half a millisecond.
        logs_test_loss: Whether a test computes the model's loss.
        lacks_arguments: Whether the config is not enough to build the model again.
    """

    config: Config
    predictor: Predictor
    logs_each_step: bool = True
    logs_test_loss: bool = True
    lacks_arguments: bool = False


def built_from(source: nn.Module | Mapping[str, Any] | None, files: Files) -> Built:
    """Takes a model, or settings that describe one."""
    files = () if files == "fast" else files  # it only names the default, which a source may change
    given = {} if isinstance(source, nn.Module) else checked(source or {})
    if "seed" not in given and "seed" not in read_settings(files):
        given["seed"] = int(os.environ.get("PL_GLOBAL_SEED", 0))
    if isinstance(source, nn.Module):
        return _around(source, read_settings(files) | given)

    config = resolve_new_run(given, files)
    acting = (*_MODULE_KEYS, "data.", "trainer.init_from")
    if unused := [key for key in given if not key.startswith(acting)]:
        warn(f"{', '.join(unused)}: of no effect on MVBAModule; your Trainer decides these")
    predictor = build_predictor(config)
    if config.trainer.init_from:
        checkpoints.seed_weights(predictor, config.trainer.init_from)
    return Built(config, predictor)


def _around(model: nn.Module, settings: Settings) -> Built:
    config, predictor = described(model, settings | {"trainer.init_from": None})
    lacks_arguments = not can_be_built_again(config, predictor)
    if lacks_arguments:
        warn(
            f"a checkpoint cannot build this {type(model).__name__} again, so `mvba.load` will "
            "refuse it; keep each argument of its constructor as an attribute of the same name"
        )
    return Built(config, predictor, lacks_arguments=lacks_arguments)


def built_from_checkpoint(path: Path, settings: Mapping[str, Any], allow_imports: bool) -> Built:
    """Builds a checkpoint's model, with `settings` laid over its own. It loads no weights."""
    checkpoint = checkpoints.read_checkpoint(path)
    stored = checkpoints.stored_config(checkpoint, path, allow_imports)
    config = resolve(checked(settings), start=stored)
    return Built(config, build_predictor(config, checkpoint.get("home")))


def module_settings(config: Config) -> Settings:
    """Returns each resolved value that acts on the module."""
    settings = acting_settings(config)
    return {key: value for key, value in settings.items() if key.startswith(_MODULE_KEYS)}
