"""Small pieces that several stages use."""

from collections.abc import Callable
from functools import cache, wraps
from itertools import pairwise
from typing import Any, NamedTuple, ParamSpec

import torch
import torch.nn.functional as F
from torch import Tensor, nn

P = ParamSpec("P")


class MLP(nn.Sequential):
    """Linear layers of these sizes. Between each two: a LayerNorm if asked, a ReLU, any dropout."""

    def __init__(self, *sizes: int, norm: bool = False, dropout: float | None = None) -> None:
        super().__init__()
        for before, after in pairwise(sizes[:-1]):
            self.extend([nn.Linear(before, after), *[nn.LayerNorm(after)] * norm, nn.ReLU(True)])
            self.extend([] if dropout is None else [nn.Dropout(dropout)])
        self.append(nn.Linear(sizes[-2], sizes[-1]))

    def forward(self, x: Tensor) -> Tensor:
        # With more than two axes a Linear returns a view, and a ReLU in place on it costs copies.
        return super().forward(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def match(queries: Tensor, inputs: Tensor) -> Tensor:
    """queries inputsᵀ, B x K x N, formed so that the gradient has the layout of `inputs`."""
    return inputs.bmm(queries.mT).mT.contiguous()


def full_precision(like: Tensor) -> torch.autocast:
    """Leave mixed precision: bf16's 8 bits cannot hold a position to a fraction of a pixel."""
    return torch.autocast(like.device.type, enabled=False)


def constant(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Keeps a tensor that depends on sizes and a device alone, so that no step makes it again."""

    @cache
    def kept(*args: Any) -> Tensor:
        with torch.inference_mode(False), torch.autocast(args[-1].type, enabled=False):
            return function(*args)  # type: ignore[call-arg]

    @wraps(function)
    def lookup(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        return function(*args, **kwargs) if torch.compiler.is_compiling() else kept(*args)

    return lookup


@constant
def coordinates(height: int, width: int, device: torch.device) -> Tensor:
    """N x 2: (y, x) of each cell's centre, row by row, in an image that spans [-1, 1]."""
    y, x = ((torch.arange(n, device=device) + 0.5) * (2 / n) - 1 for n in (height, width))
    return torch.stack(torch.meshgrid(y, x, indexing="ij"), -1).flatten(0, 1)


@constant
def _powers(height: int, width: int, device: torch.device) -> Tensor:
    """N x 4: y, x, y², x²."""
    grid = coordinates(height, width, device)
    return torch.cat([grid, grid.square()], 1)


def tokens(features: Tensor) -> Tensor:
    """B x C x h x w -> B x N x C."""
    return features.flatten(2).mT


def mean_under(maps: Tensor, features: Tensor) -> Tensor:
    """Maps B x K x h x w and features B x C x h x w -> each map's mean feature, B x K x C."""
    weights = maps.flatten(2)
    return weights @ tokens(features) / (weights.sum(2, keepdim=True) + 1e-3)


@constant
def object_slots(count: int, device: torch.device) -> Tensor:
    """K x 1: 0 for the first slot, which has no place and so takes the background; else 1."""
    return (torch.arange(count, device=device) > 0).float()[:, None]


def unit_length(x: Tensor) -> Tensor:
    """`F.normalize` along the last axis, with a shorter backward pass."""
    return F.normalize(x, dim=-1) if torch.compiler.is_compiling() else _UnitLength.apply(x)


class _UnitLength(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        length = x.norm(dim=-1, keepdim=True).clamp(min=1e-12)
        ctx.save_for_backward(unit := x / length, length)
        return unit

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        unit, length = ctx.saved_tensors
        return gradient.addcmul(unit, (gradient * unit).sum(-1, keepdim=True), value=-1) / length


class Frame(NamedTuple):
    """Where each slot's map lies."""

    weights: Tensor  # B x K x N, the map scaled to sum to 1
    centre: Tensor  # B x K x 2
    spread: Tensor  # B x K x 2, standard deviations
    log_area: Tensor  # B x K x 1, 0 at a twentieth of the image


def frame_of(maps: Tensor) -> Frame:
    """The moments of maps B x K x h x w."""
    powers = _powers(maps.shape[2], maps.shape[3], maps.device).to(maps.dtype)
    # torch.compile fuses the plain steps by itself.
    moments = plain_moments if torch.compiler.is_compiling() else _Moments.apply
    return Frame(*moments(maps.flatten(2), powers))


def plain_moments(maps: Tensor, powers: Tensor) -> tuple[Tensor, ...]:
    """The small constants keep an empty map finite, and a spread at a pixel or more."""
    mass = maps.sum(2, keepdim=True) + 1e-3
    weights = maps / mass
    centre, square = (weights @ powers).chunk(2, dim=2)
    spread = ((square - centre.square()).clamp(min=0) + 1e-3).sqrt()
    return weights, centre, spread, (mass * (20 / len(powers)) + 1e-2).log()


class _Moments(torch.autograd.Function):
    """`plain_moments`, with a shorter backward pass."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, powers: Tensor) -> tuple[Tensor, ...]:
        weights, centre, spread, log_area = plain_moments(maps, powers)
        centre = centre.clone()
        ctx.save_for_backward(maps, powers, weights, centre, spread, log_area)
        return weights, centre, spread, log_area

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        maps, powers, weights, centre, spread, log_area = ctx.saved_tensors
        d_weights, d_centre, d_spread, d_area = gradients
        with full_precision(maps):
            pull = d_spread / spread  # twice the gradient of the variance
            d_sums = torch.cat([d_centre.addcmul(pull, centre, value=-1), 0.5 * pull], 2)
            d_weights = d_weights.flatten(0, 1).addmm(d_sums.flatten(0, 1), powers.T).view_as(maps)
            shared = (d_weights * weights).sum(2, keepdim=True)
            d_maps = (d_weights - shared) / (maps.sum(2, keepdim=True) + 1e-3)
            return d_maps.addcdiv_(d_area, log_area.exp(), value=20 / len(powers)), None
