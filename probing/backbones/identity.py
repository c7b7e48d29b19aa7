"""Describes a module so that the description changes whenever its features may."""

import hashlib
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

_TORCH_OWN = set(vars(nn.Module()))
_DEPTH = 4
_UNKNOWN = "<unknown kind>"


def digest(tensors: list[tuple[str, Tensor]]) -> str:
    hashed = hashlib.sha256()
    for name, tensor in tensors:
        hashed.update(f"{name}{tensor.shape}{tensor.dtype}".encode())
        hashed.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def is_opaque(module: nn.Module) -> bool:
    """Whether a hook, a replaced `forward` or an attribute may change it in ways not described."""
    for part in module.modules():
        hooks = [*part._forward_hooks.values(), *part._forward_pre_hooks.values()]
        homes = [str(getattr(hook, "__module__", "")) for hook in hooks]
        if "forward" in vars(part) or any(not home.startswith("transformers.") for home in homes):
            return True
        if _is_users(part) and _UNKNOWN in repr(describe(part)):
            return True
    return False


def describe(part: nn.Module) -> object:
    """A module's class, its methods' code and its attributes, such as a stride or a config."""
    kinds = [kind for kind in type(part).__mro__ if not kind.__module__.startswith("torch.")]
    methods = [item for kind in kinds for item in vars(kind).values() if type(item) is FunctionType]
    depth = _DEPTH * _is_users(part)
    values = {k: _plain(value, depth) for k, value in vars(part).items() if k not in _TORCH_OWN}
    values = {key: value for key, value in values.items() if value is not None}
    return type(part).__qualname__, sorted(values.items()), list(map(_plain, methods))


def _is_users(part: nn.Module) -> bool:
    """Or holds a function that a user may have set, as torch's TransformerEncoderLayer does."""
    is_library = type(part).__module__.startswith(("torch.", "timm.", "transformers.", "mvba."))
    return not is_library or any(
        callable(x) and not isinstance(x, type) for x in vars(part).values()
    )


def _plain(value: object, depth: int = 0) -> object:
    """A form whose repr is the same in every process. Objects are opened `depth` levels deep."""
    if value is None or (
        isinstance(value, bool | int | float | str) and not isinstance(value, Enum)
    ):
        return value
    if isinstance(value, Tensor):
        return digest([("", value)])
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return [(_plain(key), _plain(item, depth)) for key, item in value.items()]
    if isinstance(value, tuple | list):
        return [_plain(item, depth) for item in value]
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if depth > 1]
        return _plain((value.__code__, value.__defaults__, *cells), min(depth, 1))
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _plain(value.co_consts)
    return _opened(value, depth) if depth else None


def _opened(value: object, depth: int) -> object:
    if isinstance(value, Enum | torch.dtype | torch.device | PurePath | bytes | range | slice):
        return str(value)
    if isinstance(value, set | frozenset):
        return sorted(repr(_plain(item, depth)) for item in value)
    if isinstance(value, type | BuiltinFunctionType):
        return value.__qualname__
    if isinstance(value, partial):
        return _plain((value.func, value.args, value.keywords), depth)
    is_settings = is_dataclass(value) or isinstance(value, Namespace | SimpleNamespace)
    if is_settings and depth > 1 and hasattr(value, "__dict__"):
        return type(value).__qualname__, _plain(vars(value), depth - 1)
    public = {k: x for k, x in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    return _UNKNOWN, type(value).__qualname__, _plain(public)
