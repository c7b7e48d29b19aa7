"""From config files and options to a run's config. An option that cannot act is refused."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from datamodules.support.errors import InputError
from mvba.config.effects import SIZES, idle_keys
from mvba.config.options import KEPT_KEYS, Config, Settings, settings_of
from mvba.config.reading import SHIPPED, build, find_config, read_settings, with_absolute_paths
from mvba.console import note
from mvba.model.options import VARIANTS

Files = str | Path | Sequence[str | Path]
"""Shipped configs by name, or YAML files; later ones win."""


def config_layers(names: Files, kind: type = Config) -> list[tuple[Path, Settings]]:
    files = [find_config(str(n)) for n in ([names] if isinstance(names, str | Path) else names)]
    return [(file, read_settings(file, kind)) for file in files]


def resolve(
    given: Settings, files: Files = (), start: Config | None = None, stored: Config | None = None
) -> Config:
    """`start` or the defaults, then the files, then the options `given`.

    What a `stored` run already has is never refused, or that run could not go on.
    """
    layers = config_layers(files)
    kept = {key: settings_of(stored)[key] for key in KEPT_KEYS} if stored else {}
    below = [settings_of(start or Config()), kept, *(settings for _, settings in layers)]
    config: Config = with_absolute_paths(build(*below, given))
    refuse(idle_options([config], given, layers, start, stored))
    return config


def idle_options(
    configs: Sequence[Config],
    given: Settings,
    layers: Sequence[tuple[Path, Settings]] = (),
    start: Config | None = None,
    stored: Config | None = None,
) -> list[str]:
    """A complaint for each option that was set and acts in none of `configs`.

    A file is a recipe that variants and data sets share, so it may hold more than one run needs.
    Its classes must act. Its other keys get a note where they act in no variant.
    """
    values, asked, in_files = settings_of(start or Config()), Settings(), Settings()
    for file, settings in layers:
        changed = {key: value for key, value in settings.items() if value != values.get(key)}
        in_files |= {} if file.parent == SHIPPED else changed
        values |= settings
    asked |= {key: value for key, value in in_files.items() if key.endswith(".class_path")}
    asked |= {key: value for key, value in given.items() if value != values.get(key)}
    kept, final = settings_of(stored) if stored else {}, settings_of(configs[0])
    variants = [replace(c, model=replace(c.model, variant=v)) for c in configs for v in VARIANTS]
    idle, never = _idle_in_all(configs), _idle_in_all(variants) if in_files else {}
    complaints = []
    for key, value in (in_files | asked).items():
        if key not in idle or (key in kept and kept[key] == value) or value is None:
            continue
        text = f"{key.removesuffix('.class_path')} would have no effect: {idle[key]}"
        if key in asked and key not in SIZES:
            complaints.append(text)
        elif (key in asked or key in never) and final[key] == value:
            note(text)
    return complaints


def _idle_in_all(configs: Sequence[Config]) -> dict[str, str]:
    first, *others = map(idle_keys, configs)
    return {key: why for key, why in first.items() if all(key in other for other in others)}


def refuse(complaints: Sequence[str]) -> None:
    if complaints:
        raise InputError(complaints[0])
