"""From config files and options to a run's config. An option that cannot act is refused."""

from collections.abc import Sequence
from dataclasses import replace

from datamodules.utils.errors import InputError
from mvba.compat import KEYS_WITH_NEW_DEFAULTS
from mvba.config.effects import unused_keys
from mvba.config.files import SHIPPED, ConfigFile, Files, read_configs
from mvba.config.options import Config, Settings, settings_of
from mvba.config.reading import build, with_absolute_paths
from mvba.console import note
from mvba.models.options import VARIANTS

# Scripts pass these for drawn and stored data alike, so they get a note and not a refusal.
_SIZE_KEYS = ("data.train_scenes", "data.test_scenes")


def resolve(
    given: Settings, files: Files = (), start: Config | None = None, stored: Config | None = None
) -> Config:
    """Lays the files, and then the options `given`, over `start` or the defaults.

    What a `stored` run already has is never refused, or that run could not go on.
    """
    configs = read_configs(files)
    kept = {key: settings_of(stored)[key] for key in KEYS_WITH_NEW_DEFAULTS} if stored else {}
    layers = [settings_of(start or Config()), kept, *(file.settings for file in configs), given]
    config = with_absolute_paths(build(*layers))
    refuse(unused_options([config], given, configs, start, stored))
    return config


def unused_options(
    configs: Sequence[Config],
    given: Settings,
    files: Sequence[ConfigFile] = (),
    start: Config | None = None,
    stored: Config | None = None,
) -> list[str]:
    """Returns a complaint for each option that was set, and that acts in none of the `configs`.

    A file is a recipe that variants and data sets share, so it may hold more than one run needs.
    The classes that it names must act. Its other keys get a note if they act in no variant.
    """
    values = settings_of(start or Config())
    in_files: Settings = {}
    for path, settings in files:
        if path.parent != SHIPPED:
            in_files |= {key: value for key, value in settings.items() if value != values.get(key)}
        values |= settings
    demanded = {key: value for key, value in in_files.items() if key.endswith(".class_path")}
    demanded |= {key: value for key, value in given.items() if value != values.get(key)}

    unused = _unused_in_all(configs)
    unused_in_every_variant = _unused_in_all(_every_variant(configs)) if in_files else {}
    already_stored = settings_of(stored) if stored else {}
    final = settings_of(configs[0])
    complaints = []
    for key, value in (in_files | demanded).items():
        if key not in unused or value is None or already_stored.get(key) == value:
            continue
        complaint = f"{key.removesuffix('.class_path')} would have no effect: {unused[key]}"
        if key in demanded and key not in _SIZE_KEYS:
            complaints.append(complaint)
        elif (key in demanded or key in unused_in_every_variant) and final[key] == value:
            note(complaint)
    return complaints


def _every_variant(configs: Sequence[Config]) -> list[Config]:
    return [
        replace(config, model=replace(config.model, variant=variant))
        for config in configs
        for variant in VARIANTS
    ]


def _unused_in_all(configs: Sequence[Config]) -> dict[str, str]:
    first, *others = map(unused_keys, configs)
    return {key: why for key, why in first.items() if all(key in other for other in others)}


def refuse(complaints: Sequence[str]) -> None:
    if complaints:
        raise InputError(complaints[0])
