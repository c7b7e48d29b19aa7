"""Finds a class by its name, in the user's code or ours, and builds it with their arguments."""

import hashlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser

from datamodules.utils.errors import InputError, first_line, require

_CLASS_PATH = re.compile(r".+\.py:\w+|[\w.]+:[\w.]+|(\w+\.)+[A-Z]\w*")
_GIVEN_CLASSES: dict[str, type] = {}


class ContractError(InputError, AssertionError):
    """A class departs from the expected form. `check_contract` promises an AssertionError."""


@dataclass
class ComponentSpec:
    """A class, with the arguments that the config gives it.

    Args:
        option: The config key that names it, for messages.
        class_path: `module.Class`, or `path/file.py:Class`.
        base: What it must be a subclass of.
        init_args: Arguments for its constructor.
        home: Where to look for it, if it is not below the working folder.
    """

    option: str
    class_path: str
    base: type
    init_args: Mapping[str, Any] = field(default_factory=dict)
    home: str | None = None

    def __post_init__(self) -> None:
        self.title = f"{self.option}: {self.class_path}"
        self.kind = self._find_class()
        file = file_of(self.kind)
        self.digest = file_digest(file) if file else None

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Pickles the class by its path, so that a worker that is not forked imports its file."""
        return type(self), (self.option, self.class_path, self.base, self.init_args, self.home)

    def build(self, expected: str = "", /, **arguments: Any) -> Any:
        """Calls the constructor. If that fails, the message ends with the `expected` form."""
        init_args = self.typed_init_args()
        try:
            return self.kind(**arguments, **init_args)
        except InputError:
            raise
        except Exception as error:  # a user's constructor may raise anything
            raise self.error(f"cannot be built ({first_line(error)})", expected) from error

    def error(self, problem: str, expected: str = "") -> ContractError:
        advice = f"; expected {expected}" if expected else ""
        return ContractError(f"{self.title} {problem}{advice}")

    def _find_class(self) -> type:
        require(
            "." in self.class_path or ":" in self.class_path,
            f"{self.title} is not of the form module.Class or path/file.py:Class",
        )
        folders = [Path.cwd()] if self.home is None else [Path.cwd(), Path(self.home)]
        try:
            kind = _GIVEN_CLASSES.get(self.class_path) or _import(self.class_path, folders)
        except Exception as error:  # a user's file may raise anything
            raise InputError(f"{self.title} cannot be imported ({first_line(error)})") from error
        library = self.base.__module__.partition(".")[0]
        if not (isinstance(kind, type) and issubclass(kind, self.base)):
            raise InputError(f"{self.title} is not a subclass of {library}'s {self.base.__name__}")
        return kind

    def typed_init_args(self) -> dict[str, Any]:
        """Converts text that the constructor wants as something else, such as YAML's 1e-3."""
        parameters = inspect.signature(self.kind).parameters
        annotated = {name for name, p in parameters.items() if p.annotation is not p.empty}
        texts = {
            name: value
            for name, value in self.init_args.items()
            if isinstance(value, str) and name in annotated
        }
        if not texts:
            return dict(self.init_args)
        parser = ArgumentParser(exit_on_error=False)
        parser.add_class_arguments(self.kind, fail_untyped=False, skip=parameters.keys() - texts)
        try:
            parsed = parser.parse_object(texts, defaults=False)
        except ArgumentError as error:
            problem = " ".join(str(error).split())[:200]
            raise InputError(f"{self.title}: bad init_args ({problem})") from error
        return {**self.init_args, **{name: parsed[name] for name in texts}}


def is_class_path(text: str) -> bool:
    """Returns whether text looks like the name of a class,
    and not like that of a file or a model.
    """
    return bool(_CLASS_PATH.fullmatch(text))


def class_name(class_path: str) -> str:
    """Returns the name of the class: 'mine.py:Net' gives 'Net'."""
    return re.split(r"[.:]", class_path)[-1]


def class_path_of(kind: type) -> str:
    """Names a class that was given from Python.

    This process finds it again by that name, even if it was defined inside a function.
    """
    class_path = f"{kind.__module__}:{kind.__qualname__}"
    _GIVEN_CLASSES[class_path] = kind
    return class_path


def file_of(kind: type) -> Path | None:
    """Returns the file that defines a class. In a notebook there is none."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return Path(file) if file and Path(file).is_file() else None


def file_digest(file: Path) -> str:
    """Returns a hash of a source file, which is the same for either kind of line ending."""
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


def _import(class_path: str, folders: list[Path]) -> object:
    name = class_name(class_path)
    source = class_path.removesuffix(name)[:-1]
    if not source.endswith(".py"):
        _add_to_import_path(*folders)
        return pkgutil.resolve_name(class_path)
    files = [folder / Path(source).expanduser() for folder in folders]
    file = next(filter(Path.exists, files), files[0]).resolve()
    return getattr(_run_file(file, file.read_bytes()), name)


def _add_to_import_path(*folders: Path) -> None:
    """Appends folders to `sys.path`.

    They go last, so that nothing in them hides an installed package.
    """
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]


@cache
def _run_file(path: Path, code: bytes) -> ModuleType:
    """Runs a file once for each content, and never from bytecode that an edit has left stale."""
    _add_to_import_path(path.parent, Path.cwd())
    module = ModuleType(f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(code, path, "exec"), vars(module))
    return module
