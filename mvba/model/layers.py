"""Small pieces that several stages use."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn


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
    return (inputs @ queries.mT).mT.contiguous()


def full_precision(like: Tensor) -> torch.autocast:
    """Leave mixed precision: bf16's 8 bits cannot hold a position to a fraction of a pixel."""
    return torch.autocast(like.device.type, enabled=False)


def coordinates(height: int, width: int, device: torch.device) -> Tensor:
    """N x 2: (y, x) of each cell's centre, row by row, in an image that spans [-1, 1]."""
    y, x = ((torch.arange(n, device=device) + 0.5) * (2 / n) - 1 for n in (height, width))
    return torch.stack(torch.meshgrid(y, x, indexing="ij"), -1).flatten(0, 1)


def tokens(features: Tensor) -> Tensor:
    """B x C x h x w -> B x N x C."""
    return features.flatten(2).mT


def mean_under(maps: Tensor, features: Tensor) -> Tensor:
    """Maps B x K x h x w and features B x C x h x w -> each map's mean feature, B x K x C."""
    weights = maps.flatten(2)
    return weights @ tokens(features) / (weights.sum(2, keepdim=True) + 1e-3)


def object_slots(count: int, device: torch.device) -> Tensor:
    """K x 1: 0 for the first slot, which has no place and so takes the background; else 1."""
    return (torch.arange(count, device=device) > 0).float()[:, None]


class Frame(NamedTuple):
    """Where each slot's map lies."""

    weights: Tensor  # B x K x N, the map scaled to sum to 1
    centre: Tensor  # B x K x 2
    spread: Tensor  # B x K x 2, standard deviations
    log_area: Tensor  # B x K x 1, 0 at a twentieth of the image


def frame_of(maps: Tensor, grid: Tensor) -> Frame:
    """The moments of maps B x K x N over the N x 2 coordinates `grid`."""
    mass = maps.sum(2, keepdim=True) + 1e-3
    weights = maps / mass
    centre, square = (weights @ torch.cat([grid, grid.square()], 1)).chunk(2, dim=2)
    spread = ((square - centre.square()).clamp(min=0) + 1e-3).sqrt()
    return Frame(weights, centre, spread, (mass * (20 / len(grid)) + 1e-2).log())
