"""Turns YAML files and option strings into a checked `Config`."""

import difflib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import yaml
from jsonargparse import ArgumentError, ArgumentParser

from datamodules.support.errors import InputError, require
from datamodules.support.files import read_text
from mvba.config.options import Config, Settings, flatten, from_dict, nested, settings_of
from mvba.model.options import STAGES

_MAX_VALUES = 100_000
_CALLBACK_KEYS = ("trainer.callbacks", "trainer.callbacks.class_path")
SHIPPED = Path(__file__).parents[1] / "configs"
if not SHIPPED.is_dir():  # a checkout or an editable install
    SHIPPED = Path(__file__).parents[2] / "configs"


def find_config(name: str) -> Path:
    """A file, or the name of a shipped config."""
    names = sorted(path.stem for path in SHIPPED.glob("*.yaml"))
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    require(name in names, f"--config: {name!r} is not a file, nor one of {', '.join(names)}")
    return SHIPPED / f"{name}.yaml"


class _Loader(yaml.SafeLoader):
    """PyYAML lets the later of two equal keys win in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value).lower() in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value).lower())
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path, 2**20).replace("\xa0", " ").expandtabs(2)
    require(text.strip(), f"{path}: the file is empty")
    try:
        content = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise InputError(
            f"{path}{line}: not valid YAML ({problem or 'unreadable text'})"
        ) from error
    require(isinstance(content, dict | None), f"{path}: expected 'key: value' lines")
    pending = [content]
    for count, item in enumerate(pending):  # aliases can make a small file endless
        require(count < _MAX_VALUES, f"{path}: has over {_MAX_VALUES:,} values")
        pending += item.values() if isinstance(item, dict) else item if type(item) is list else []
    return dict(content or {})


def read_settings(path: Path, kind: type = Config) -> Settings:
    """A config file's settings. Its `study` section is for `mvba study` alone."""
    values = {
        key: value
        for key, value in read_yaml(path).items()
        if "study.arms" in _hints(kind) or str(key).lower().partition(".")[0] != "study"
    }
    return checked(values, f"{path}: ", kind)


@cache
def parser_of(kind: type) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False, add_help=False)
    parser.add_class_arguments(kind)
    return parser


@cache
def _hints(kind: type) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, hint in get_type_hints(kind).items():
        if isinstance(hint, type) and is_dataclass(hint):
            found |= {f"{name}.{key}": inner for key, inner in _hints(hint).items()}
        else:
            found[name] = hint
    return found


def documented_keys(kind: type) -> Iterator[tuple[str, str, str]]:
    """Each key, its default and what its class's docstring says about it."""
    hints, defaults = _hints(kind), settings_of(kind())
    for action in parser_of(kind)._actions:
        if (hint := hints.get(action.dest)) is not None:
            choices = f" ({', '.join(get_args(hint))})" if get_origin(hint) is Literal else ""
            text = " ".join(str(action.help).split())
            yield action.dest, json.dumps(defaults[action.dest]), text + choices


def checked(
    values: Mapping[str, Any] | Iterable[tuple[str, Any]],
    source: str = "",
    kind: type = Config,
    names_only: bool = False,
) -> Settings:
    """Nested or dotted values, from a file or as typed, converted to each key's type."""
    hints, settings = _hints(kind), Settings()
    pairs = values.items() if isinstance(values, Mapping) else values
    for key, value in (leaf for pair in pairs for leaf in flatten(dict([pair]))):
        if key.endswith("trainer.callbacks.init_args") and isinstance(value, Mapping):
            for argument, item in value.items():
                _add_callbacks(settings, argument, item, source)
            continue
        start, marker, end = key.partition(".init_args.")
        key = start.strip().lower().replace("-", "_") + marker + end
        if key in [f"model.{stage}" for stage in STAGES]:
            key += ".class_path"
        owner, _, argument = key.partition(".init_args.")
        if "trainer.callbacks" in hints and owner.rstrip("+") in _CALLBACK_KEYS:
            if not names_only:
                _add_callbacks(settings, argument, value, source)
            continue
        if argument and f"{owner}.init_args" in hints:
            key, value = f"{owner}.init_args", {argument: _typed(Any, value)}
            value = settings.get(key, {}) | value
        if key not in hints:
            if value is None and any(name.startswith(f"{key}.") for name in hints):
                continue  # a section with nothing under it
            raise InputError(f"{source}unknown option {key!r}{_suggestion(key, hints)}")
        if names_only:
            continue
        try:
            settings[key] = _converted(kind, key, _typed(hints[key], _named(value)))
        except (ArgumentError, TypeError, KeyError, ValueError) as error:
            raise InputError(f"{source}{key}: {value!r} is not {_expected(hints[key])}") from error
    return settings


def _named(value: Any) -> Any:
    """From Python, a class stands for its name, and a path for its text."""
    if isinstance(value, type):
        if "<locals>" in value.__qualname__:
            raise ValueError
        return f"{value.__module__}:{value.__qualname__}"
    return list(value) if type(value) is tuple else str(value) if isinstance(value, Path) else value


def _add_callbacks(settings: Settings, argument: str, value: Any, source: str) -> None:
    """Each as {class_path, init_args}. An `argument` is for the last one, as in LightningCLI."""
    found, where = settings.setdefault("trainer.callbacks", []), f"{source}trainer.callbacks"
    if argument:
        require(found, f"{where}.init_args.{argument} must follow the callback that it is for")
        found[-1]["init_args"][argument] = _typed(Any, value)
        return
    try:
        if isinstance(value, str):
            value = yaml.safe_load(value if value.startswith(("[", "{")) else f"[{value}]")
        for item in filter(None, value if isinstance(value, list | tuple) else [value]):
            entry = {"init_args": {}, **(item if isinstance(item, dict) else {"class_path": item})}
            name, arguments = _named(entry.pop("class_path")), entry.pop("init_args") or {}
            if entry or not isinstance(name, str):
                raise ValueError
            found.append({"class_path": name, "init_args": json.loads(json.dumps(dict(arguments)))})
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{where}: {value!r} is not a list of classes, each alone or as class_path with "
            "init_args"
        ) from error


def _converted(kind: type, key: str, value: Any) -> Any:
    """jsonargparse would read a name such as 1e3 or `on` as YAML, so what fits is left alone."""
    hint = _hints(kind)[key]
    options = get_args(hint) if get_origin(hint) in (Literal, UnionType) else (hint,)
    if type(value) in options or (isinstance(value, str) and value in options):
        return value
    parsed = parser_of(kind).parse_object({key: value}, defaults=False).get(key)
    if parsed is None:
        raise TypeError
    return json.loads(json.dumps(parsed))  # checkpoints hold plain values


def _typed(hint: Any, value: Any) -> Any:
    """Shorthands that jsonargparse lacks: a,b for a list, None for null, a number as a name."""
    options = get_args(hint) or (hint,)
    if isinstance(value, str) and type(None) in options and value in ("None", "null"):
        return None
    if listed := [option for option in (hint, *options) if get_origin(option) is list]:
        if isinstance(value, str) and not value.startswith(("[", "{")):
            value = [part.strip() for part in value.split(",")]
        if isinstance(value, list):
            return [_typed(get_args(listed[0])[0], item) for item in value]
        return [_typed(get_args(listed[0])[0], value)] if type(value) is int else value
    if int in options and isinstance(value, float | str):  # 2000.0, 1e4, 25_000
        with suppress(ValueError, OverflowError):
            return int(float(value)) if float(value) == int(float(value)) < 2**53 else value
    if get_origin(hint) is Literal and isinstance(value, str):
        return value.strip().lower()
    if hint is Any and isinstance(value, str):
        try:
            return json.loads(value)
        except ValueError:
            return value
    if get_origin(hint) not in (list, dict) and str in options and type(value) in (int, float):
        return str(value)
    return value


def _suggestion(key: str, known: Iterable[str]) -> str:
    same_end = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    close = same_end or difflib.get_close_matches(key.lower(), list(known), 1)
    return f"; did you mean {close[0]}?" if close else ""


def _expected(hint: Any) -> str:
    if get_origin(hint) is Literal:
        return "one of " + ", ".join(get_args(hint))
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    words |= {list: "a list of the right kind", dict: "a mapping", type(None): "null"}
    kind = get_origin(hint) or hint
    return words.get(kind) or " or ".join(map(_expected, get_args(hint)))


def build(*layers: Settings, kind: Any = Config) -> Any:
    """The defaults, overridden by each layer in turn."""
    return from_dict(kind, nested(*layers))


def with_absolute_paths(config: Config) -> Config:
    """So that a run finds its data from any working folder."""
    if config.data.root is not None:
        config.data.root = os.path.abspath(Path(config.data.root).expanduser())
    if folders := config.data.unlabelled:
        config.data.unlabelled = [os.path.abspath(Path(x).expanduser()) for x in folders]
    return config


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)
