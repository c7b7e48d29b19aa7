"""The training loss."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mvba.model.network import MVBA, Rendering


class Loss(NamedTuple):
    total: Tensor
    error: Tensor  # the mean squared error alone, in the units of the model's inputs
    alpha_where: Tensor  # mean over slots; 1 where the model has none
    alpha_what: Tensor


def sample_pixels(inputs: Tensor, jitter: Tensor, edge_share: float) -> tuple[Tensor, Tensor]:
    """P pixel numbers for each image, mostly at edges, and weights that keep a mean unbiased.

    `jitter` is B x P, uniform in [0, 1): sample i falls in the i-th P-tile of the distribution.
    """
    across = F.pad(inputs.diff(dim=3).abs().sum(1, keepdim=True), (0, 1))
    down = F.pad(inputs.diff(dim=2).abs().sum(1, keepdim=True), (0, 0, 0, 1))
    edges = F.avg_pool2d(across + down, 3, 1, 1).flatten(1) + 1e-6
    cells, samples = edges.shape[1], jitter.shape[1]
    chance = edge_share * edges / edges.sum(1, keepdim=True) + (1 - edge_share) / cells
    targets = (torch.arange(samples, device=jitter.device) + jitter) / samples
    pixels = torch.searchsorted(chance.cumsum(1), targets).clamp(max=cells - 1)
    return pixels, 1 / (cells * chance.gather(1, pixels))


def objective(model: MVBA, inputs: Tensor, jitter: Tensor | None, ramp: Tensor | float) -> Loss:
    """Squared error + ramp · (segment_cost · Σ_k √area_k + blur_cost · mean(1 - Σ_k mask_k²)).

    √a + √b > √(a + b), so one slot is cheaper than two on one object, and spare slots go empty.
    """
    recipe, target = model.recipe, inputs.flatten(2)
    pixels, weights = None, torch.ones_like(target[:, 0])
    if jitter is not None:
        pixels, weights = sample_pixels(inputs, jitter, recipe.edge_share)
        target = target.take_along_dim(pixels[:, None], 2)
    out: Rendering = model(inputs, pixels)
    error = ((out.mixture - target).square().mean(1) * weights).mean()
    alphas = out.binding.alpha_where, out.binding.alpha_what
    where, what = (torch.ones_like(error) if alpha is None else alpha.mean() for alpha in alphas)
    if not (recipe.segment_cost or recipe.blur_cost):
        return Loss(error, error, where, what)
    segments = ((out.masks * weights[:, None]).mean(2) + 1e-4).sqrt().sum(1).mean()
    blur = ((1 - out.masks.square().sum(1)) * weights).mean()
    cost = recipe.segment_cost * segments + recipe.blur_cost * blur
    return Loss(error + ramp * cost, error, where, what)
