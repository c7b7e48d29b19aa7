"""Finds which axes of a layer's output are places, and which is the channels'."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from datamodules.utils.errors import InputError

Outputs = Callable[[Tensor], Mapping[str, Tensor]]
MOST_SLOTS = 64  # a layer with more tokens is not taken for slots


class Axes(NamedTuple):
    """Says how a layer's output is laid out."""

    channels: int
    grows: bool | None  # whether the output grows with the image; None if that is not known


def find_axes(
    outputs: Mapping[str, Tensor], run: Outputs, inputs: Tensor, model: str, stated: int | None
) -> dict[str, Axes]:
    """Finds the axis of channels in each output of a square batch.

    `run` makes the outputs, and `stated` is what their library says.

    The places' axes are the two that are equal. Where that does not tell, they are those that grow
    with a wider image. Tokens that do not grow, such as slots, come before their channels.
    """
    wider: Mapping[str, Tensor] = {}
    if any(map(_is_unclear, outputs.values())):
        with suppress(Exception):  # a model of one size may refuse in any way
            wider = run(torch.cat([inputs[:1]] * 2, 3))
    axes = {}
    for name, output in outputs.items():
        is_known = name in wider and wider[name].ndim == output.ndim
        wider_shape = wider[name].shape if is_known else output.shape
        grown = [axis for axis in range(1, output.ndim) if wider_shape[axis] != output.shape[axis]]
        channels = _channel_axis(output.shape, grown, stated)
        if channels is None:
            raise InputError(
                f"layers: {model} gives {tuple(output.shape)} at {name!r}, and it is not clear "
                "which axis holds the channels; choose other layers, or another image_size"
            )
        axes[name] = Axes(channels, bool(grown) if is_known else None)
    return axes


def _channel_axis(shape: torch.Size, grown: list[int], stated: int | None) -> int | None:
    if len(shape) < 4:
        return 1 if grown == [2] else len(shape) - 1
    if shape[1:].numel() == 1:
        return 1
    if len(shape) > 4:
        return None
    if grown == [3]:  # B x C x H x W
        return 1
    if grown == [2]:  # B x H x W x C
        return 3
    if grown:
        return None
    if (shape[1] == shape[2]) != (shape[2] == shape[3]):
        return 3 if shape[1] == shape[2] else 1
    return stated


def _is_unclear(output: Tensor) -> bool:
    shape = output.shape
    if output.ndim == 3:
        may_be_grid = shape[2] - math.isqrt(shape[2]) ** 2 <= 1  # with or without [CLS]
        return may_be_grid or shape[1] <= MOST_SLOTS
    return output.ndim == 4 and (shape[1] == shape[2]) == (shape[2] == shape[3])


def as_tokens(output: Tensor, channels: int) -> Tensor:
    """Reshapes an output to B x N x C."""
    return output.movedim(channels, -1).reshape(len(output), -1, output.shape[channels])
