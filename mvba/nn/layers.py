"""Small pieces that several layers use."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from itertools import pairwise
from typing import Any, NamedTuple, ParamSpec

import torch
import torch.nn.functional as F
from torch import Tensor, nn

P = ParamSpec("P")

VISIBLE_AREA = 0.0025
"""The share of an image from which a segment or an object is counted."""


class MLP(nn.Sequential):
    """Linear layers of the given sizes, with a ReLU between each two.

    `norm` puts a LayerNorm before each ReLU, and `dropout` puts a Dropout after it.
    """

    def __init__(self, *sizes: int, norm: bool = False, dropout: float | None = None) -> None:
        super().__init__()
        for size_in, size_out in pairwise(sizes[:-1]):
            self.append(nn.Linear(size_in, size_out))
            if norm:
                self.append(nn.LayerNorm(size_out))
            self.append(nn.ReLU(inplace=True))
            if dropout is not None:
                self.append(nn.Dropout(dropout))
        self.append(nn.Linear(sizes[-2], sizes[-1]))

    def forward(self, x: Tensor) -> Tensor:
        # With more than two axes a Linear returns a view, and a ReLU in place on it costs copies.
        rows = super().forward(x.flatten(0, -2))
        return rows.unflatten(0, x.shape[:-1])


class SlotUpdate(nn.Module):
    """s' = GRU(update, s), then s' + MLP(LayerNorm(s')). All are B x K x D."""

    def __init__(self, dim: int, dropout: float) -> None:
        super().__init__()
        self.gru = nn.GRUCell(dim, dim)
        self.mlp = nn.Sequential(
            nn.LayerNorm(dim),
            nn.Linear(dim, 2 * dim),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(2 * dim, dim),
        )

    def forward(self, slots: Tensor, update: Tensor) -> Tensor:
        slots = self.gru(update.flatten(0, 1), slots.flatten(0, 1)).view_as(slots)
        return slots + self.mlp(slots)


class Grouping(NamedTuple):
    """What Slot Attention took and gave. In a video, the next frame starts from it."""

    features: Tensor  # B x C x h x w
    slots: Tensor  # B x K x D
    maps: Tensor  # B x K x h x w


def dot_products(queries: Tensor, inputs: Tensor) -> Tensor:
    """Multiplies queries B x K x C by inputs B x N x C, which gives B x K x N.

    The product is formed so that the gradient has the memory layout of `inputs`.
    """
    return inputs.bmm(queries.mT).mT.contiguous()


def full_precision(like: Tensor) -> torch.autocast:
    """Leaves mixed precision: bf16's 8 bits cannot hold a position to a fraction of a pixel."""
    return torch.autocast(like.device.type, enabled=False)


def constant(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Caches a tensor that depends only on sizes and a device, which is the last argument."""

    @cache
    def cached(*args: Any) -> Tensor:
        device = args[-1]
        with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
            return function(*args)  # type: ignore[call-arg]

    @wraps(function)
    def lookup(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        return cached(*args)

    return lookup


@constant
def coordinates(height: int, width: int, device: torch.device) -> Tensor:
    """Returns the (y, x) of each cell's centre, row by row,
    in an image that spans [-1, 1]: N x 2.
    """
    y = (torch.arange(height, device=device) + 0.5) * (2 / height) - 1
    x = (torch.arange(width, device=device) + 0.5) * (2 / width) - 1
    return torch.stack(torch.meshgrid(y, x, indexing="ij"), -1).flatten(0, 1)


@constant
def object_slots(count: int, device: torch.device) -> Tensor:
    """Returns K x 1: 0 for the first slot, which takes the background, and 1 for the others."""
    return (torch.arange(count, device=device) > 0).float()[:, None]


def tokens(features: Tensor) -> Tensor:
    """Reshapes B x C x h x w to B x N x C."""
    return features.flatten(2).mT


def mean_under(maps: Tensor, features: Tensor) -> Tensor:
    """Maps B x K x h x w and features B x C x h x w -> each map's mean feature, B x K x C."""
    weights = maps.flatten(2)
    return weights @ tokens(features) / (weights.sum(2, keepdim=True) + 1e-3)


def slots_used(masks: Tensor) -> Tensor:
    """Returns the mean number of slots that have more than half of some pixel.

    Masks are B x K x ....
    """
    return (masks.detach().flatten(2).amax(2) > 0.5).sum() / len(masks)


def squared_error_losses(
    reconstruction: Tensor, target: Tensor, masks: Tensor
) -> dict[str, Tensor]:
    """Returns the mean squared error as the `loss`, and the scalars that are logged beside it."""
    error = (reconstruction - target).square().mean()
    return {"loss": error, "error": error, "slots_used": slots_used(masks)}


def resize(images: Tensor, size: Sequence[int]) -> Tensor:
    """Scales images or soft masks, B x C x H x W, bilinearly."""
    if images.shape[2:] == tuple(size):
        return images
    return F.interpolate(images, tuple(size), mode="bilinear", antialias=True)


def resize_labels(labels: Tensor, size: Sequence[int]) -> Tensor:
    """Scales label maps, B x H x W. Each pixel takes the label nearest to its centre."""
    if labels.shape[1:] == tuple(size):
        return labels
    return F.interpolate(labels[:, None].float(), tuple(size), mode="nearest-exact")[:, 0].long()
