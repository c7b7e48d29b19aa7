"""Each slot's α, and the enhancement that it drives."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mvba.nn.layers import MLP, full_precision, is_eager_on_cpu

_TINY = 1e-12  # stands in for |x| at 0, where log|x| and the gradient in α do not exist
_EPS = 1e-8
_CPU_CACHE_FLOATS = 3 * 2**19
_START = 1 + 2 / (1 + math.exp(0.85))  # the paper's first α, from a last bias of -0.85


class Alpha(nn.Module):
    """α = low + (3 - low) sigmoid(MLP(slot)): B x K x D -> B x K. It starts near 1.6."""

    def __init__(self, slot_dim: int, low: float = 1.0, as_released: bool = False) -> None:
        super().__init__()
        if as_released:
            self.mlp = MLP(slot_dim, 256, 128, 1, norm=True)
        else:
            self.mlp = MLP(slot_dim, 64, 1)
        self.low = low
        self.set_start()

    def set_start(self) -> None:
        start = math.log((_START - self.low) / (3 - _START))
        nn.init.constant_(self.mlp[-1].get_parameter("bias"), start)

    def forward(self, slots: Tensor) -> Tensor:
        return self.low + (3 - self.low) * self.mlp(slots)[..., 0].sigmoid()


class PowerLaw(nn.Module):
    """f(x) = sign(x) |x|^α. `alpha` broadcasts against `x`."""

    def forward(self, x: Tensor, alpha: Tensor) -> Tensor:
        return x.sign() * torch.exp(alpha * x.abs().clamp(min=_TINY).log())


@dataclass
class Enhancer:
    """An enhancement function together with each slot's α, as WHERE and WHAT receive it."""

    function: nn.Module
    alpha: Tensor  # B x K
    alpha_is_one: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        """f(x, α) divided by its mean magnitude for each slot. `x` is B x K x anything."""
        with full_precision(x):
            x = x.float()
            if not (self.alpha_is_one and type(self.function) is PowerLaw):
                x = self.function(x, _for_each_slot(self.alpha, x))
            size = x.abs().flatten(2).mean(2)
            return x / (_for_each_slot(size, x) + _EPS)

    def pool(self, features: Tensor, gain: Tensor, weights: Tensor) -> Tensor:
        """Σ_n weights · self(gain · features), for features B x N x C and B x K x N others.

        For the power law and a positive gain, |g f|^α = g^α |f|^α, which saves most of the work.
        """
        with full_precision(features):
            features = features.float()
            if type(self.function) is not PowerLaw:
                enhanced = self(gain[..., None] * features[:, None])  # B x K x N x C
                return (weights[:, :, None] @ enhanced)[:, :, 0]
            if self.alpha_is_one:
                total = (weights * gain) @ features
                size = gain @ features.abs().sum(2, keepdim=True)
            else:
                gain = gain ** self.alpha[..., None]
                total, size = _PowerSums.apply(features, self.alpha, weights * gain, gain)
            return total / (size / (features.shape[1] * features.shape[2]) + _EPS)


class Amplifier(Enhancer):
    """A control: α scales the signal and leaves its shape alone.

    It comes after the division by mean magnitude, which would cancel it.
    """

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear()(x) * _for_each_slot(self.alpha, x)

    def pool(self, features: Tensor, gain: Tensor, weights: Tensor) -> Tensor:
        return self._linear().pool(features, gain, weights) * self.alpha[..., None]

    def _linear(self) -> Enhancer:
        return Enhancer(self.function, torch.ones_like(self.alpha), alpha_is_one=True)


def _for_each_slot(values: Tensor, like: Tensor) -> Tensor:
    """Shapes values B x K so that they broadcast against B x K x anything."""
    return values.view(*like.shape[:2], *[1] * (like.ndim - 2))


class _PowerSums(torch.autograd.Function):
    """Σ_n u sign(f) |f|^α (B x K x C) and Σ_n,c v |f|^α (B x K x 1).

    The B x K x N x C powers are computed again in the backward pass and never kept.
    """

    @staticmethod
    def forward(ctx: Any, f: Tensor, alpha: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(f, alpha, u, v)
        return _in_pieces(_sums, f, alpha, u, v)

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, d_size: Tensor) -> tuple[Tensor, ...]:
        with full_precision(d_total):
            return _in_pieces(_gradients, *ctx.saved_tensors, d_total, d_size)


def _sums(f: Tensor, alpha: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    power = (alpha[..., None, None] * f.abs().clamp(min=_TINY).log()[:, None]).exp_()
    size = (v * power.sum(3)).sum(2, keepdim=True)
    return (u[:, :, None] @ power.mul_(f.sign()[:, None]))[:, :, 0], size


def _gradients(
    f: Tensor, alpha: Tensor, u: Tensor, v: Tensor, d_total: Tensor, d_size: Tensor
) -> tuple[Tensor, ...]:
    magnitude = f.abs().clamp(min=_TINY)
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
    """On a CPU it takes a few images at a time, so that their powers stay in the cache."""
    features, alpha = batch[:2]
    floats_per_image = features[0].numel() * alpha.shape[1]
    images_at_once = max(1, _CPU_CACHE_FLOATS // floats_per_image)
    if not is_eager_on_cpu(features) or images_at_once >= len(features):
        return function(*batch)
    pieces = zip(*(tensor.split(images_at_once) for tensor in batch), strict=True)
    results = [function(*piece) for piece in pieces]
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))
