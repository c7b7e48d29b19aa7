"""The sums by which WHAT pools its power law, without keeping the powers in memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mvba.nn.layers import full_precision

TINY = 1e-12
"""It stands in for |x| at 0, where log|x| and the gradient in α do not exist."""

_CPU_CACHE_FLOATS = 3 * 2**19


def power_sums(f: Tensor, alpha: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Returns Σ_n u sign(f) |f|^α (B x K x C) and Σ_n,c v |f|^α (B x K x 1).

    `f` is B x N x C, α is B x K, and `u` and `v` are B x K x N. The B x K x N x C powers are
    computed again in the backward pass.
    """
    total, size = _PowerSums.apply(f, alpha, u, v)
    return total, size


class _PowerSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, f: Tensor, alpha: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(f, alpha, u, v)
        return _in_pieces(_sums, f, alpha, u, v)

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, d_size: Tensor) -> tuple[Tensor, ...]:
        with full_precision(d_total):
            return _in_pieces(_gradients, *ctx.saved_tensors, d_total, d_size)


def _sums(f: Tensor, alpha: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    power = (alpha[..., None, None] * f.abs().clamp(min=TINY).log()[:, None]).exp_()
    size = (v * power.sum(3)).sum(2, keepdim=True)
    return (u[:, :, None] @ power.mul_(f.sign()[:, None]))[:, :, 0], size


def _gradients(
    f: Tensor, alpha: Tensor, u: Tensor, v: Tensor, d_total: Tensor, d_size: Tensor
) -> tuple[Tensor, ...]:
    magnitude = f.abs().clamp(min=TINY)
    sign = f.sign()
    log = magnitude.log()
    power = (alpha[..., None, None] * log[:, None]).exp_()
    d_v = power.sum(3) * d_size
    # Built up in place: the gradient of each term's exponent, α log|f|.
    d_exponent = (power * sign[:, None]).mul_(d_total[:, :, None])
    d_u = d_exponent.sum(3)
    d_exponent = d_exponent.mul_(u[..., None]).addcmul_(power, (v * d_size)[..., None]).flatten(2)
    d_alpha = (log.flatten(1)[:, None] @ d_exponent.mT)[:, 0]
    d_f = (alpha[:, None] @ d_exponent).view_as(f) * sign / magnitude
    return d_f, d_alpha, d_u, d_v


def _in_pieces(function: Callable[..., tuple[Tensor, ...]], *batch: Tensor) -> tuple[Tensor, ...]:
    """Calls `function`, on a CPU with a few images at a time so that their powers stay in the
    cache.
    """
    features, alpha = batch[:2]
    floats_per_image = features[0].numel() * alpha.shape[1]
    images_at_once = max(1, _CPU_CACHE_FLOATS // floats_per_image)
    is_eager_on_cpu = features.is_cpu and not torch.compiler.is_compiling()
    if not is_eager_on_cpu or images_at_once >= len(features):
        return function(*batch)
    pieces = zip(*(tensor.split(images_at_once) for tensor in batch), strict=True)
    results = [function(*piece) for piece in pieces]
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))
