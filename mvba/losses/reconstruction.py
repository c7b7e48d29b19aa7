"""The reconstruction loss on sampled pixels, and the two loss terms on masks."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sample_pixels(inputs: Tensor, jitter: Tensor, edge_share: float) -> tuple[Tensor, Tensor]:
    """Samples P pixels of each image, mostly at edges.

    `jitter` is B x P, uniform in [0, 1). Sample i falls in the i-th of P equal parts of the
    distribution. Returns the pixels' numbers, and weights that keep a mean over them unbiased.
    """
    across = F.pad(inputs.diff(dim=3).abs().sum(1, keepdim=True), (0, 1))
    down = F.pad(inputs.diff(dim=2).abs().sum(1, keepdim=True), (0, 0, 0, 1))
    edges = F.avg_pool2d(across + down, 3, 1, 1).flatten(1) + 1e-6
    pixel_count = edges.shape[1]
    sample_count = jitter.shape[1]
    chance = edge_share * edges / edges.sum(1, keepdim=True) + (1 - edge_share) / pixel_count
    quantiles = (torch.arange(sample_count, device=jitter.device) + jitter) / sample_count
    pixels = torch.searchsorted(chance.cumsum(1), quantiles).clamp(max=pixel_count - 1)
    return pixels, 1 / (pixel_count * chance.gather(1, pixels))


def squared_error(mixture: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """Returns the weighted mean of the squared error over pixels.

    `mixture` and `target` are B x C x P, and `weights` is B x P.
    """
    return ((mixture - target).square().mean(1) * weights).mean()


def segment_cost(masks: Tensor, weights: Tensor) -> Tensor:
    """Returns Σ_k √area_k, for masks B x K x P.

    Since √a + √b > √(a + b), one slot on an object is cheaper than two, and spare slots go empty.
    """
    areas = (masks * weights[:, None]).mean(2)
    return (areas + 1e-4).sqrt().sum(1).mean()


def blur_cost(masks: Tensor, weights: Tensor) -> Tensor:
    """Returns the mean of 1 - Σ_k mask_k², which is 0 where one slot has the whole pixel."""
    return ((1 - masks.square().sum(1)) * weights).mean()
