"""Where a slot's map lies: its centre, spread and area."""

from typing import NamedTuple

import torch
from torch import Tensor

from mvba.nn.layers import constant, coordinates

_EPS = 1e-3  # keeps an empty map finite, and a spread at a pixel or more
_USUAL_AREA = 1 / 20  # the share of the image at which `log_area` is 0


class MapMoments(NamedTuple):
    """Holds the centre, spread and area of each slot's map."""

    weights: Tensor  # B x K x N, the map scaled to sum to 1
    centre: Tensor  # B x K x 2
    spread: Tensor  # B x K x 2, standard deviations
    log_area: Tensor  # B x K x 1


def map_moments(maps: Tensor) -> MapMoments:
    """Returns the moments of maps B x K x h x w."""
    powers = _coordinate_powers(maps.shape[2], maps.shape[3], maps.device).to(maps.dtype)
    maps = maps.flatten(2)
    mass = maps.sum(2, keepdim=True) + _EPS
    weights = maps * mass.reciprocal()  # its gradient is cheaper than a division's
    centre, mean_square = (weights @ powers).chunk(2, dim=2)
    variance = (mean_square - centre.square()).clamp(min=0)
    area = mass * (1 / _USUAL_AREA / len(powers))
    return MapMoments(weights, centre, (variance + _EPS).sqrt(), (area + 1e-2).log())


@constant
def _coordinate_powers(height: int, width: int, device: torch.device) -> Tensor:
    """Returns y, x, y² and x² as N x 4."""
    grid = coordinates(height, width, device)
    return torch.cat([grid, grid.square()], 1)
