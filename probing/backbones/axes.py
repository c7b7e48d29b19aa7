"""Finds which axes of a layer's output are places, and which is the channels'."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress

import torch
from torch import Tensor

from datamodules.utils.errors import InputError

Outputs = Callable[[Tensor], Mapping[str, Tensor]]


def channel_axes(
    outputs: Mapping[str, Tensor], run: Outputs, inputs: Tensor, model: str, stated: int | None
) -> dict[str, int]:
    """For each output of a square batch. `run` makes them, and `stated` is the library's word.

    The places' axes are the two that are equal. Where that does not tell, they are those that grow
    with a wider image. Tokens that do not grow, such as slots, come before their channels.
    """
    wider: Mapping[str, Tensor] = {}
    if any(map(_is_unclear, outputs.values())):
        with suppress(Exception):  # a model of one size may refuse in any way
            wider = run(torch.cat([inputs[:1]] * 2, 3))
    found: dict[str, int | None] = {}
    for name, x in outputs.items():
        other = wider.get(name, x).shape
        grown = [at for at in range(1, x.ndim) if len(other) == x.ndim and other[at] != x.shape[at]]
        if x.ndim < 4:
            found[name] = 1 if grown == [2] else x.ndim - 1
        elif x.ndim == 4 and grown in ([2], [3]):
            found[name] = 1 if grown == [3] else 3
        elif x.ndim == 4 and not grown and (x.shape[1] == x.shape[2]) != (x.shape[2] == x.shape[3]):
            found[name] = 3 if x.shape[1] == x.shape[2] else 1
        else:
            is_point = x.shape[1:].numel() == 1
            found[name] = 1 if is_point else stated if x.ndim == 4 and not grown else None
    axes = {name: axis for name, axis in found.items() if axis is not None}
    for name in found.keys() - axes.keys():
        raise InputError(
            f"layers: {model} gives {tuple(outputs[name].shape)} at {name!r}, and it is not clear "
            "which axis holds the channels; choose other layers, or another image_size"
        )
    return axes


def _is_unclear(x: Tensor) -> bool:
    if x.ndim == 3:  # its last axis might be a square grid, with or without [CLS]
        return x.shape[2] - math.isqrt(x.shape[2]) ** 2 <= 1
    return x.ndim == 4 and (x.shape[1] == x.shape[2]) == (x.shape[2] == x.shape[3])


def as_tokens(x: Tensor, channels: int) -> Tensor:
    """B x N x C."""
    return x.movedim(channels, -1).reshape(len(x), -1, x.shape[channels])
