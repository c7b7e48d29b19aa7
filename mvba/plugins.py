"""Finds a class in the user's own code, and builds it with their arguments."""

import hashlib
import inspect
import pkgutil
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from jsonargparse import ArgumentError, ArgumentParser

from datamodules.support.errors import InputError, first_line, require

T = TypeVar("T")


def find_class(where: str, class_path: str, base: type[T], home: str | None = None) -> type[T]:
    """`module.Class` or `file.py:Class`, from the working folder, or else from `home`."""
    folders = [Path.cwd(), *([Path(home)] if home else [])]
    source, _, name = class_path.replace(".py:", ".py.").replace(":", ".").rpartition(".")
    require(source, f"{where} is not of the form module.Class or path/file.py:Class")
    try:
        if source.endswith(".py"):
            files = [folder / Path(class_path[: len(source)]).expanduser() for folder in folders]
            path = next(filter(Path.exists, files), files[0]).resolve()
            found = getattr(_run_file(path, path.read_bytes()), name)
        else:
            _look_in(*folders)
            found = pkgutil.resolve_name(f"{source}:{name}")
    except Exception as error:  # the user's file may raise anything
        raise InputError(f"{where} cannot be imported ({first_line(error)})") from error
    require(
        isinstance(found, type) and issubclass(found, base),
        f"{where} is not a subclass of {base.__module__.partition('.')[0]}'s {base.__name__}",
    )
    return found


def _look_in(*folders: Path) -> None:
    """Last, so that nothing there hides an installed package."""
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]


@cache
def _run_file(path: Path, code: bytes) -> ModuleType:
    """Once for each content, and never from bytecode that an edit has left stale."""
    _look_in(path.parent, Path.cwd())
    module = ModuleType(f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    exec(compile(code, path, "exec"), vars(module))
    return module


def typed_arguments(where: str, kind: type, init_args: Mapping[str, Any]) -> dict[str, Any]:
    """Text that the constructor wants as something else, such as YAML's 1e-3, is converted."""
    parser = ArgumentParser(exit_on_error=False)
    named = inspect.signature(kind).parameters
    texts = {
        key: value
        for key, value in init_args.items()
        if type(value) is str and key in named and named[key].annotation is not named[key].empty
    }
    if not texts:
        return dict(init_args)
    parser.add_class_arguments(kind, fail_untyped=False, skip=named.keys() - texts.keys())
    try:
        parsed = parser.parse_object(texts, defaults=False)
    except ArgumentError as error:
        raise InputError(
            f"{where}: bad init_args ({' '.join(str(error).split())[:200]})"
        ) from error
    return {**init_args, **{key: parsed[key] for key in texts}}


def code_digest(kind: type) -> str | None:
    """Of the file that defines a class. None for one with no file, as in a notebook."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if not file or not Path(file).is_file():
        return None
    return hashlib.sha256(Path(file).read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]
