"""Convolutions from one channel to several, and back, as matrix products.

torch's CPU kernels work on blocks of eight channels or more, so with one channel most of their
work is wasted. These keep the size of the map, and equal `F.conv2d` to rounding.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def widen(conv: nn.Conv2d, maps: Tensor) -> Tensor:
    """Applies a convolution with a bias to maps B x 1 x H x W."""
    assert conv.bias is not None
    windows = _Windows.apply(maps, conv.kernel_size[0])  # B x k² x N
    kernels = conv.weight.flatten(1).expand(len(maps), -1, -1)  # B x C x k²
    return torch.baddbmm(conv.bias[:, None], kernels, windows).unflatten(2, maps.shape[2:])


def narrow(conv: nn.Conv2d, hidden: Tensor) -> Tensor:
    """Applies a convolution that has one output channel, and no bias, to B x C x H x W."""
    kernels = conv.weight[0].flip(1, 2).flatten(1).T.expand(len(hidden), -1, -1)  # B x k² x C
    terms = kernels.bmm(hidden.flatten(2))  # what each pixel gives to each of its neighbours
    maps: Tensor = _OverlapAdd.apply(terms, conv.kernel_size[0], hidden.shape[2:])
    return maps


def _windows(maps: Tensor, size: int) -> Tensor:
    """Maps B x 1 x H x W -> the window around each pixel, B x size² x N. It is `F.unfold`."""
    height, width = maps.shape[2:]
    padded = F.pad(maps[:, 0], [size // 2] * 4)
    shifted = padded.unfold(1, height, 1).unfold(2, width, 1)  # B x size x size x H x W
    return shifted.reshape(len(maps), size**2, -1)


def _overlap_add(windows: Tensor, size: int, shape: torch.Size) -> Tensor:
    """The transpose of `_windows`. It is `F.fold`, a row of the windows at a time."""
    height, width = shape
    margin = size // 2
    windows = windows.reshape(-1, size, size, height, width)
    precise = torch.promote_types(windows.dtype, torch.float32)  # bf16 would round every sum
    rows = windows.new_zeros(len(windows), size, height + 2 * margin, width, dtype=precise)
    for y in range(size):
        rows[:, :, y : y + height].add_(windows[:, y])
    padded = rows.new_zeros(len(windows), 1, height, width + 2 * margin)
    for x in range(size):
        padded[:, 0, :, x : x + width].add_(rows[:, x, margin : margin + height])
    return padded[..., margin : margin + width]


class _Windows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, size: int) -> Tensor:
        ctx.size = size
        ctx.shape = maps.shape[2:]
        return _windows(maps, size)

    @staticmethod
    def backward(ctx: Any, d_windows: Tensor) -> tuple[Tensor, None]:
        return _overlap_add(d_windows, ctx.size, ctx.shape), None


class _OverlapAdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, windows: Tensor, size: int, shape: torch.Size) -> Tensor:
        ctx.size = size
        return _overlap_add(windows, size, shape).clone()

    @staticmethod
    def backward(ctx: Any, d_maps: Tensor) -> tuple[Tensor, None, None]:
        return _windows(d_maps, ctx.size), None, None
