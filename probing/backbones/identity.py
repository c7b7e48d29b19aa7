"""Describes a module so that the description changes whenever its features may."""

import hashlib
from types import CodeType, FunctionType

import numpy as np
import torch
from torch import Tensor, nn

_TORCH_OWN = set(vars(nn.Module()))


def digest(tensors: list[tuple[str, Tensor]]) -> str:
    found = hashlib.sha256()
    for name, tensor in tensors:
        found.update(f"{name}{tensor.shape}{tensor.dtype}".encode())
        found.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return found.hexdigest()


def is_patched(module: nn.Module) -> bool:
    """Whether a user's hook or replaced `forward` may change it, in ways that cannot be read."""
    for part in module.modules():
        hooks = [*part._forward_hooks.values(), *part._forward_pre_hooks.values()]
        homes = [str(getattr(hook, "__module__", "")) for hook in hooks]
        if "forward" in vars(part) or any(not home.startswith("transformers.") for home in homes):
            return True
    return False


def describe(part: nn.Module) -> object:
    """A module's class, its methods' code and its plain attributes, such as a stride."""
    kinds = [kind for kind in type(part).__mro__ if not kind.__module__.startswith("torch.")]
    methods = [item for kind in kinds for item in vars(kind).values() if type(item) is FunctionType]
    values = {key: _plain(value) for key, value in vars(part).items() if key not in _TORCH_OWN}
    values = {key: value for key, value in values.items() if value is not None}
    return type(part).__qualname__, sorted(values.items()), list(map(_plain, methods))


def _plain(value: object) -> object:
    """A form whose repr is the same in every process; None for what has no such form."""
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        return digest([("", value)])
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, dict):
        return [(_plain(key), _plain(item)) for key, item in value.items()]
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, FunctionType):
        return _plain((value.__code__, value.__defaults__))
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _plain(value.co_consts)
    return None
