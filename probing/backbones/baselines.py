"""Features that need no model, which every model is set beside."""

import torch
import torch.nn.functional as F
from torch import Tensor

BASELINES = ("pixels", "histogram", "distance", "people")


def baseline_features(images: Tensor) -> dict[str, Tensor]:
    """Pixels averaged down to 16 x 16, and the share of each of 4 x 4 x 4 colours."""
    red, green, blue = (images * 4).long().clamp(max=3).flatten(2).unbind(1)
    bins = 16 * red + 4 * green + blue + 64 * torch.arange(len(images))[:, None]
    counts = bins.flatten().bincount(minlength=64 * len(images)).view(-1, 64)
    return {
        "pixels": F.adaptive_avg_pool2d(images, 16).flatten(1),
        "histogram": counts / bins.shape[1],
    }
