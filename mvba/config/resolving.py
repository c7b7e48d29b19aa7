"""From config files and options to a run's whole config. An option that is lost is refused."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from datamodules.utils.errors import InputError
from mvba.config.architectures import completed, is_ours, model_name, refuse_second_spelling
from mvba.config.effects import unused_keys
from mvba.config.files import SHIPPED, ConfigFile, Files, read_configs
from mvba.config.model_options import STAGES, is_model_argument
from mvba.config.options import Config, merged, settings_of
from mvba.config.reading import build, with_absolute_paths
from mvba.console import note
from mvba.dotted import Settings

C = TypeVar("C", bound=Config)

# Scripts pass these for synthetic and stored data alike, so they get a note and not a refusal.
_SIZE_KEYS = ("data.train_scenes", "data.test_scenes")


def resolve(
    given: Settings, files: Files = (), start: Config | None = None, kept: Settings | None = None
) -> Config:
    """Lays the files, and then the options `given`, over `start` or the defaults.

    `kept` takes the place of some defaults: those that have changed since a stored run began, or
    the model that `trainer.init_from` brings.
    """
    configs = read_configs(files)
    first_layers = [settings_of(start) if start else {}, kept or {}]
    layers = [*first_layers, *(file.settings for file in configs), given]
    config = complete(build(*layers))
    refuse_unused([config], given, configs, start)
    return config


def complete(config: C) -> C:
    """Writes out what the config leaves to the model, and the full paths of its data."""
    optimizer = config.optimizer
    if optimizer.name == "auto" and is_ours(config.model):
        optimizer = replace(optimizer, name="muon")
    config = replace(config, model=completed(config.model), optimizer=optimizer)
    with_absolute_paths(config)
    return config


def refuse_unused(
    configs: Sequence[Config],
    given: Settings,
    files: Sequence[ConfigFile] = (),
    start: Config | None = None,
) -> None:
    """Refuses an option that acts in none of the `configs`.

    Several models and data sets may share a file, so a key of the user's files gets only a note,
    unless it names a class.
    """
    defaults = settings_of(start or Config())
    before = defaults | merged(*(file.settings for file in files))
    own_files = merged(*(file.settings for file in files if file.path.parent != SHIPPED))
    in_files = {key: value for key, value in own_files.items() if value != defaults.get(key)}
    demanded = {key: value for key, value in in_files.items() if key.endswith(".class_path")}
    demanded |= {key: value for key, value in given.items() if value != before.get(key)}

    for stage in STAGES:
        for argument in (in_files | demanded).get(f"model.{stage}.init_args", {}):
            for config in configs:
                if argument in getattr(config.model, stage).init_args:
                    refuse_second_spelling(config.model, stage, argument)

    unused_in_each = [unused_in(config) for config in configs]
    for key, value in (in_files | demanded).items():
        if value is None or not all(key in unused for unused in unused_in_each):
            continue
        complaint = f"{key.removesuffix('.class_path')} would have no effect: "
        complaint += unused_in_each[0][key]
        if key in demanded and key not in _SIZE_KEYS:
            raise InputError(complaint)
        if key not in given or key in demanded:
            note(complaint)


def unused_in(config: Config) -> dict[str, str]:
    """Returns each unused key with the reason.

    A key of the model is unused if its constructor lacks it, so that `complete` cleared it.
    """
    reason = f"the model {model_name(config.model)} does not take it"
    cleared = [key for key, value in settings_of(config.model).items() if value in (None, {})]
    keys = [f"model.{key}" for key in cleared]
    return {key: reason for key in keys if not is_model_argument(key)} | unused_keys(config)
