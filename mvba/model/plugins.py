"""Builds a stage from a class in the user's own file."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from torch import nn

from datamodules.draws import stable_hash
from datamodules.errors import InputError, first_line, require
from mvba.model.options import Stage


def build_stage(name: str, stage: Stage, **sizes: int) -> nn.Module:
    where = f"model.{name}: {stage.class_path}"
    source, _, class_name = str(stage.class_path).replace(".py:", ".py.").rpartition(".")
    require(source, f"{where} is not of the form module.Class or path/file.py:Class")
    try:
        found = getattr(_import(source), class_name)
    except Exception as error:  # the user's file may raise anything
        raise InputError(f"{where} cannot be imported ({first_line(error)})") from error
    require(
        isinstance(found, type) and issubclass(found, nn.Module),
        f"{where} is not a subclass of torch.nn.Module",
    )
    try:
        module: nn.Module = found(**sizes, **stage.init_args)
    except TypeError as error:
        raise InputError(f"{where} does not take these arguments ({error})") from error
    return module


def _import(source: str) -> ModuleType:
    if not source.endswith(".py"):
        # The `mvba` command, unlike `python`, does not look in the working folder by itself.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        return importlib.import_module(source)
    path = Path(source).expanduser().resolve()
    name = f"{path.stem}_{stable_hash(path):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
