"""Turns keys and values, as people type them, into checked settings and then a `Config`."""

import ast
import difflib
import inspect
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass, replace
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import yaml
from docstring_parser import parse
from jsonargparse import ArgumentError, ArgumentParser

from datamodules.options import DataOptions
from datamodules.utils.errors import InputError, require
from datamodules.utils.plugins import class_path_of
from mvba.config.architectures import argument_names, argument_types, class_of, table_name
from mvba.config.model_options import is_model_argument
from mvba.config.options import ARCHITECTURE, Config, as_dict, from_dict, merged, settings_of
from mvba.dotted import Settings, flatten, nested
from mvba.migrate.names import RENAMED_KEYS
from mvba.plain import as_yaml_value, without_numpy
from mvba.postprocess.options import ABOUT_NAMES, NAMES

DocumentedKey = tuple[str, str, str]  # a key, its default and its meaning

_CALLBACKS = "trainer.callbacks"

_TYPE_NAMES: dict[Any, str] = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list of the right kind",
    dict: "a mapping",
    type(None): "null",
}


@cache
def key_types(kind: type) -> dict[str, Any]:
    """Returns the type of each dotted key of a config class,
    but for those particular to one model.
    """
    types: dict[str, Any] = {}
    for name, hint in get_type_hints(kind).items():
        if isinstance(hint, type) and is_dataclass(hint):
            types |= {f"{name}.{key}": inner for key, inner in key_types(hint).items()}
        elif name != "arguments":
            types[name] = hint
    return types


def _type_of(key: str, kind: type) -> Any:
    """Returns None for an unknown key. Only a model's own keys make it import torch."""
    types = key_types(kind)
    if is_model_argument(key) and ARCHITECTURE in types:
        return argument_types().get(key)
    return types.get(key)


@cache
def _parser(kind: type, with_model_arguments: bool = False) -> ArgumentParser:
    """Returns the parser that converts every value,
    whether it comes from an option or from a file.
    """
    parser = ArgumentParser(exit_on_error=False, add_help=False)
    parser.add_class_arguments(kind)
    for key, hint in argument_types().items() if with_model_arguments else ():
        parser.add_argument(f"--{key}", type=hint)
    return parser


def documented_keys(kind: type) -> Iterator[DocumentedKey]:
    """Yields each key, its default, and what its class's docstring says about it."""
    types = key_types(kind)
    defaults = settings_of(kind())
    for action in _parser(kind)._actions:
        if action.dest not in types:
            continue
        if action.dest == "postprocess.restarts":
            yield "postprocess", "null", ABOUT_NAMES

        text = " ".join(str(action.help).split())
        if get_origin(types[action.dest]) is Literal:
            text += f" ({', '.join(get_args(types[action.dest]))})"
        yield action.dest, json.dumps(defaults[action.dest]), text


def documented_arguments(architecture: str) -> list[DocumentedKey]:
    """Returns the name, default and help of each key that is particular to one of our models."""
    model = class_of(architecture)
    defaults = inspect.signature(model).parameters
    about = {entry.arg_name: entry.description for entry in parse(model.__doc__).params}
    return [
        (
            f"model.{name}",
            json.dumps(defaults[name].default),
            " ".join((about.get(name) or "").split()),
        )
        for name in argument_names(architecture)
    ]


def checked(
    values: Mapping[str, Any] | Iterable[tuple[str, Any]], source: str = "", kind: type = Config
) -> Settings:
    """Converts nested or dotted values, from a file or as typed, to each key's type."""
    types = key_types(kind)
    settings: Settings = {}
    for name, given in values.items() if isinstance(values, Mapping) else values:
        if _is_section(str(name).lower(), types) and isinstance(given, str) and given[:1] == "{":
            given = _mapping_in(given, f"{source}{name}")
        for spelled, value in flatten({name: given}):
            key, argument = _split_key(spelled, types)
            if key == _CALLBACKS and key in types:
                _add_callbacks(settings.setdefault(key, []), argument, value, source)
            elif value is None and _is_section(key, types):
                continue  # it has nothing under it
            elif key == "postprocess" and _is_section(key, types):
                settings[key] = str(value).strip().lower()
                problem = f"{value!r} is not one of {', '.join(NAMES)}"
                require(settings[key] in NAMES, f"{source}postprocess: {problem}")
            else:
                require_known(spelled, source, kind)
                if argument:
                    value = settings.get(key, {}) | {argument: _from_shorthand(Any, value)}
                settings[key] = _converted(kind, key, value, source)

    if ARCHITECTURE in settings:
        settings[ARCHITECTURE] = table_name(settings[ARCHITECTURE]) or settings[ARCHITECTURE]
    return settings


def _mapping_in(text: str, option: str) -> dict[str, Any]:
    """Reads a whole section from one option, as Python prints it or else as YAML."""
    with suppress(ValueError, SyntaxError, TypeError):
        return dict(ast.literal_eval(text))  # a sweep's agent passes a section so
    try:
        return dict(yaml.safe_load(text))
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{option}: {text[:80]!r} is not a mapping") from error


def _is_section(key: str, types: Mapping[str, Any]) -> bool:
    return any(known.startswith(f"{key}.") for known in types)


def require_known(spelled: str, source: str = "", kind: type = Config) -> None:
    """Raises if no config key is spelled so, and suggests the nearest one."""
    types = key_types(kind)
    key, _ = _split_key(spelled, types)
    if _type_of(key, kind) or (key == "postprocess" and _is_section(key, types)):
        return
    names = [name.removesuffix(".class_path") for name in types]
    if ARCHITECTURE in types and key.startswith(("model.", "experimental.")):
        names = [*argument_types(), *names]
    same_end = [name for name in names if name.split(".")[-1] == key.split(".")[-1]]
    close = same_end or difflib.get_close_matches(key, names, 1)
    if key in RENAMED_KEYS:
        close = [RENAMED_KEYS[key]]
    advice = f"; did you mean {close[0]}?" if close else ""
    raise InputError(f"{source}unknown option {key!r}{advice}")


def _split_key(spelled: str, types: Mapping[str, Any]) -> tuple[str, str | None]:
    """Returns the key as the config spells it, and the constructor's argument that it sets, if any.

    `model.loss` is short for `model.loss.class_path`. An argument keeps its letter case, and is
    the empty text for a whole mapping of them.
    """
    owner, has_arguments, argument = spelled.partition(".init_args")
    owner = owner.strip().lower().replace("-", "_")
    argument = argument.removeprefix(".")
    if owner.rstrip("+").removesuffix(".class_path") == _CALLBACKS:
        return _CALLBACKS, argument if has_arguments else None
    if has_arguments:
        return f"{owner}.init_args", argument
    return f"{owner}.class_path" if f"{owner}.class_path" in types else owner, None


def _add_callbacks(
    callbacks: list[dict[str, Any]], argument: str | None, value: Any, source: str
) -> None:
    """Adds entries of class_path and init_args. Arguments are for the last, as in LightningCLI."""
    where = f"{source}{_CALLBACKS}"
    try:
        if argument is not None:
            require(callbacks, f"{where}.init_args must follow the callback that it is for")
            for name, item in ({argument: value} if argument else dict(value)).items():
                callbacks[-1]["init_args"][name] = _from_shorthand(Any, item)
            return
        if isinstance(value, str):
            value = yaml.safe_load(value if value.startswith(("[", "{")) else f"[{value}]")
        items = value if isinstance(value, list | tuple) else [value]
        callbacks += [_callback_entry(item) for item in items if item]
    except InputError:
        raise
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{where}: {value!r} is not a list of classes, each alone or as class_path with "
            "init_args"
        ) from error


def _callback_entry(item: Any) -> dict[str, Any]:
    entry = dict(item) if isinstance(item, dict) else {"class_path": item}
    class_path = _as_plain(entry.pop("class_path"))
    init_args = dict(entry.pop("init_args", None) or {})
    if entry or not isinstance(class_path, str):
        raise ValueError
    return {"class_path": class_path, "init_args": as_yaml_value(init_args)}


def _as_plain(value: Any) -> Any:
    """Converts a value from Python: a class to its name, a path to its text,
    and a tuple to a list.
    """
    if isinstance(value, type):
        return class_path_of(value)
    if isinstance(value, Path):
        return str(value)
    return list(value) if isinstance(value, tuple) else without_numpy(value)


def _converted(kind: type, key: str, given: Any, source: str) -> Any:
    hint = _type_of(key, kind)
    allowed = get_args(hint) if get_origin(hint) in (Literal, UnionType) else (hint,)
    try:
        value = _from_shorthand(hint, _as_plain(given))
        # jsonargparse would read a name such as 1e3 or `on` as YAML, so what fits is left alone.
        if type(value) in allowed or (isinstance(value, str) and value in allowed):
            return value
        # And it would try to import each `class_path` inside a mapping.
        if isinstance(value, dict) and any(get_origin(x) is dict for x in allowed):
            return as_yaml_value(value)
        parsed = (
            _parser(kind, is_model_argument(key))
            .parse_object({key: value}, defaults=False)
            .get(key)
        )
        if parsed is None:
            raise TypeError
        return as_yaml_value(parsed)  # checkpoints hold plain values
    except (ArgumentError, TypeError, KeyError, ValueError) as error:
        expected = "a class or its name" if key.endswith(".class_path") else _type_name(hint)
        shown = " ".join(repr(given).split())[:80]
        raise InputError(f"{source}{key}: {shown} is not {expected}") from error


def _from_shorthand(hint: Any, value: Any) -> Any:
    """Reads the shorthands that jsonargparse lacks.

    These are a,b for a list, None for null, 1e4 for a whole number, and a number as a name.
    """
    allowed = get_args(hint) or (hint,)
    is_text = isinstance(value, str)
    if is_text and type(None) in allowed and value in ("None", "null"):
        return None
    is_one_number = (
        float in allowed and not (is_text and "," in value) and not isinstance(value, list)
    )
    lists = [option for option in (hint, *allowed) if get_origin(option) is list]
    if lists and not is_one_number:
        if is_text and not value.startswith(("[", "{")):
            value = [part.strip() for part in value.split(",")]
        elif type(value) is int:
            value = [value]
        if not isinstance(value, list):
            return value
        return [_from_shorthand(get_args(lists[0])[0], item) for item in value]
    if int in allowed and isinstance(value, float | str):
        with suppress(ValueError, OverflowError):
            number = float(value)
            return int(number) if number.is_integer() and number < 2**53 else value
    if is_text and get_origin(hint) is Literal:
        return value.strip().lower()
    if is_text and hint is Any:
        with suppress(ValueError):
            return json.loads(value)
        with suppress(yaml.YAMLError):  # such as {2: second}, whose key JSON cannot hold
            return yaml.safe_load(value) if value.startswith(("{", "[")) else value
    if get_origin(hint) is not dict and str in allowed and type(value) in (int, float):
        return str(value)
    return value


def _type_name(hint: Any) -> str:
    if get_origin(hint) is Literal:
        return "one of " + ", ".join(get_args(hint))
    return _TYPE_NAMES.get(get_origin(hint) or hint) or " or ".join(map(_type_name, get_args(hint)))


def build(*layers: Settings, kind: Any = Config) -> Any:
    """Builds a config from the defaults, overridden by each layer in turn."""
    return from_dict(kind, nested(merged(*layers)))


def with_absolute_paths(config: Config) -> Config:
    """Lets a run find its data from any working folder."""
    config.data = data_with_absolute_paths(config.data)
    return config


def data_with_absolute_paths(data: DataOptions) -> DataOptions:
    """Returns the data options with absolute paths, so that they hold in any working folder."""

    def absolute(path: str) -> str:
        return os.path.abspath(Path(path).expanduser())

    dataset = data.dataset
    file, _, name = (dataset.class_path or "").rpartition(":")
    if file.endswith(".py"):
        dataset = replace(dataset, class_path=f"{absolute(file)}:{name}")
    root = None if data.root is None else absolute(data.root)
    unlabelled = data.unlabelled and list(map(absolute, data.unlabelled))
    return replace(data, root=root, unlabelled=unlabelled, dataset=dataset)


def to_yaml(config: Config) -> str:
    """Returns a whole config as YAML."""
    return yaml.safe_dump(as_dict(config), sort_keys=False, allow_unicode=True)
