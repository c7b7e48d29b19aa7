"""Where a slot's map lies: its centre, spread and area."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mvba.nn.layers import constant, coordinates, full_precision

_EPS = 1e-3  # keeps an empty map finite, and a spread at a pixel or more
_USUAL_AREA = 1 / 20  # the share of the image at which `log_area` is 0


class MapMoments(NamedTuple):
    weights: Tensor  # B x K x N, the map scaled to sum to 1
    centre: Tensor  # B x K x 2
    spread: Tensor  # B x K x 2, standard deviations
    log_area: Tensor  # B x K x 1


def map_moments(maps: Tensor) -> MapMoments:
    """The moments of maps B x K x h x w."""
    powers = _coordinate_powers(maps.shape[2], maps.shape[3], maps.device).to(maps.dtype)
    if torch.compiler.is_compiling():  # the compiler fuses the plain steps by itself
        return _plain_moments(maps.flatten(2), powers)
    return MapMoments(*_FusedMoments.apply(maps.flatten(2), powers))


@constant
def _coordinate_powers(height: int, width: int, device: torch.device) -> Tensor:
    """N x 4: y, x, y² and x²."""
    grid = coordinates(height, width, device)
    return torch.cat([grid, grid.square()], 1)


def _plain_moments(maps: Tensor, powers: Tensor) -> MapMoments:
    mass = maps.sum(2, keepdim=True) + _EPS
    weights = maps / mass
    centre, mean_square = (weights @ powers).chunk(2, dim=2)
    variance = (mean_square - centre.square()).clamp(min=0)
    area = mass * (1 / _USUAL_AREA / len(powers))
    return MapMoments(weights, centre, (variance + _EPS).sqrt(), (area + 1e-2).log())


class _FusedMoments(torch.autograd.Function):
    """Computes `_plain_moments`, with a backward pass of fewer operations."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, powers: Tensor) -> tuple[Tensor, ...]:
        weights, centre, spread, log_area = _plain_moments(maps, powers)
        centre = centre.clone()
        ctx.save_for_backward(maps, powers, weights, centre, spread, log_area)
        return weights, centre, spread, log_area

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        maps, powers, weights, centre, spread, log_area = ctx.saved_tensors
        d_weights, d_centre, d_spread, d_log_area = gradients
        with full_precision(maps):
            twice_d_variance = d_spread / spread
            d_mean = d_centre.addcmul(twice_d_variance, centre, value=-1)
            d_powers = torch.cat([d_mean, 0.5 * twice_d_variance], 2)
            d_weights = d_weights.flatten(0, 1).addmm(d_powers.flatten(0, 1), powers.T)
            d_weights = d_weights.view_as(maps)
            through_mass = (d_weights * weights).sum(2, keepdim=True)
            d_maps = (d_weights - through_mass) / (maps.sum(2, keepdim=True) + _EPS)
            d_maps.addcdiv_(d_log_area, log_area.exp(), value=1 / _USUAL_AREA / len(powers))
            return d_maps, None
