"""Finds and reads config files. One file may build on others, which it names under `extends`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from datamodules.utils.errors import InputError, require
from datamodules.utils.files import read_text
from mvba.config.architectures import argument_names
from mvba.config.model_options import is_model_argument
from mvba.config.options import ARCHITECTURE, Config, merged
from mvba.config.reading import checked, key_types
from mvba.dotted import Settings, flatten
from mvba.migrate.configs import upgraded_if_whole
from mvba.migrate.names import RENAMED_CONFIGS

Files = str | Path | Sequence[str | Path]
"""Shipped configs by name, or YAML files. Later ones win."""

SHIPPED = Path(__file__).parents[1] / "configs"
if not SHIPPED.is_dir():  # a checkout or an editable install
    SHIPPED = Path(__file__).parents[2] / "configs"
_MAX_BYTES = 2**20
_MAX_VALUES = 100_000
_MAX_FILES = 100
_MODEL_KEYS = {ARCHITECTURE, "model.backbone", "model.variant"}


class ConfigFile(NamedTuple):
    """Holds the settings that one config file gives."""

    path: Path
    settings: Settings  # its own, without those of the files that it extends
    fallback: dict[str, Any]  # a protocol's model, or a model's protocol, if no other is named

    @property
    def is_protocol(self) -> bool:
        return self.path.parent == SHIPPED and "data.protocol" in self.settings

    @property
    def is_model(self) -> bool:
        return self.path.parent == SHIPPED and bool(_MODEL_KEYS & self.settings.keys())


def read_configs(
    names: Files, kind: type = Config, upgrade: Callable[[Settings], Settings] = upgraded_if_whole
) -> list[ConfigFile]:
    """Reads these configs, each after those that it extends.

    A shipped protocol and a shipped model give the same in either order.
    """
    reader = _Reader(kind, upgrade)
    paths = [_find(str(name)) for name in ([names] if isinstance(names, str | Path) else names)]
    named = [file for path in paths for file in reader.with_parents(path, _read_yaml(path))]
    has_protocol = any(file.is_protocol for file in named)
    has_model = any(file.is_model for file in named)
    files = []
    for file in named:
        if file.fallback and not (has_protocol and has_model):
            files += reader.with_parents(file.path, file.fallback)
        files.append(file)
    _yield_to_protocols(files)
    _drop_foreign_arguments(files)
    return files


@dataclass
class _Reader:
    kind: type
    upgrade: Callable[[Settings], Settings]
    files_read: int = 0

    def with_parents(self, path: Path, values: dict[str, Any], *children: Path) -> list[ConfigFile]:
        """Returns the files that this one extends, and then this one.

        `children` are the files that extend it, by which a circle is noticed.
        """
        self.files_read += 1
        require(path.resolve() not in children, f"{path}: it extends itself")
        require(self.files_read <= _MAX_FILES, f"{path}: over {_MAX_FILES} configs")
        files = []
        for parent in (_find(name, path) for name in _pop_parents(values, path)):
            files += self.with_parents(parent, _read_yaml(parent), *children, path.resolve())

        fallback = values.pop("fallback", {}) if path.parent == SHIPPED else {}
        if "study.arms" not in key_types(self.kind):  # that section is for `mvba study` alone
            values = {k: v for k, v in values.items() if str(k).lower().split(".")[0] != "study"}
        settings = checked(self.upgrade(dict(flatten(values))), f"{path}: ", self.kind)
        return [*files, ConfigFile(path, settings, fallback)]


def _yield_to_protocols(files: list[ConfigFile]) -> None:
    fixed: set[str] = set()
    for file in files:
        if file.is_protocol:
            fixed |= file.settings.keys()
        elif file.is_model:
            for key in fixed:
                file.settings.pop(key, None)


def _drop_foreign_arguments(files: list[ConfigFile]) -> None:
    """Drops the arguments that a model lacks from a shipped config, such as `video`, that is laid
    over it.
    """
    architecture = None
    for path, settings, _ in files:
        architecture = settings.get(ARCHITECTURE, architecture)
        is_laid_over = architecture and ARCHITECTURE not in settings
        if path.parent == SHIPPED and is_laid_over:
            for key in list(filter(is_model_argument, settings)):
                if key.removeprefix("model.") not in argument_names(str(architecture)):
                    del settings[key]


def read_settings(names: Files, kind: type = Config) -> Settings:
    """Returns all that these configs set."""
    return merged(*(file.settings for file in read_configs(names, kind)))


def _find(name: str, child: Path | None = None) -> Path:
    """Finds a file, or else a shipped config.

    A file that `child` extends is looked for beside it.
    """
    path = Path(name).expanduser()
    if child is not None:
        path = child.parent / path
    if path.is_file():
        return path
    shipped = sorted(file.stem for file in SHIPPED.glob("*.yaml"))
    option = "--config" if child is None else f"{child}: extends"
    others = f", nor one of {', '.join(shipped)}"
    if name in RENAMED_CONFIGS:
        others = f"; did you mean {RENAMED_CONFIGS[name]}?"
    require(name in shipped, f"{option}: {name!r} is not a file{others}")
    return SHIPPED / f"{name}.yaml"


def _pop_parents(values: dict[str, Any], path: Path) -> list[str]:
    key = next((key for key in values if str(key).strip().lower() == "extends"), "extends")
    parents = values.pop(key, None) or []
    parents = parents if isinstance(parents, list) else [parents]
    are_names = all(isinstance(parent, str) for parent in parents)
    require(are_names, f"{path}: extends must be the name of a config, or a list of names")
    return list(parents)


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key. PyYAML lets the later of two equal keys win in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value).lower() in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value).lower())
        return super().construct_mapping(node, deep)


def _read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path, _MAX_BYTES).replace("\xa0", " ").expandtabs(2)
    require(text.strip(), f"{path}: the file is empty")
    try:
        content = yaml.load(text, _StrictLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or "unreadable text"
        raise InputError(f"{path}{line}: not valid YAML ({problem})") from error
    require(isinstance(content, dict | None), f"{path}: expected 'key: value' lines")
    pending = [content]
    for count, item in enumerate(pending):  # aliases can make a small file endless
        require(count < _MAX_VALUES, f"{path}: has over {_MAX_VALUES:,} values")
        if isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list):
            pending += item
    return dict(content or {})
