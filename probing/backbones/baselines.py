"""Features that need no model, which every model is set beside."""

import torch
import torch.nn.functional as F
from torch import Tensor

LOCAL = "local"
BASELINES = ("pixels", "histogram", "distance", "people", LOCAL)


def baseline_features(images: Tensor) -> dict[str, Tensor]:
    """Returns each baseline's vectors for images B x 3 x H x W.

    They are the pixels averaged down to 16 x 16, the share of each of 4 x 4 x 4 colours, and the
    local statistics.
    """
    return {
        "pixels": F.adaptive_avg_pool2d(images, 16).flatten(1),
        "histogram": _counts(_colour_numbers(images, 4), 4**3) / images[0, 0].numel(),
        LOCAL: local_statistics(images),
    }


def local_statistics(images: Tensor) -> Tensor:
    """Counts the blocks of 2 x 2 pixels, by their most vivid colour and by which pixels have it.

    So it knows "red, with a slanted edge", and nothing of objects. Colours have three levels a
    channel. Among greys, the darkest counts as the most vivid. It returns the counts' roots.
    """
    levels = torch.cartesian_prod(*[torch.arange(3)] * 3)  # of each colour's number
    vividness = 10 * (levels.amax(1) - levels.amin(1)) - levels.sum(1)
    rank_of_colour = vividness.argsort(stable=True).argsort().to(torch.uint8)
    ranks = rank_of_colour[_colour_numbers(images, 3)]
    corners = [ranks[:, :-1, :-1], ranks[:, :-1, 1:], ranks[:, 1:, :-1], ranks[:, 1:, 1:]]
    most_vivid = torch.stack(corners).amax(0)
    pattern = sum((corner == most_vivid).byte() << bit for bit, corner in enumerate(corners))
    return _counts(16 * most_vivid.long() + pattern, 16 * len(levels)).sqrt()


def _colour_numbers(images: Tensor, levels: int) -> Tensor:
    red, green, blue = (images * levels).int().clamp(max=levels - 1).unbind(1)
    return (red * levels + green) * levels + blue


def _counts(numbers: Tensor, kinds: int) -> Tensor:
    """Counts how often each image has each number, B x `kinds`."""
    return torch.stack([own.flatten().bincount(minlength=kinds) for own in numbers]).float()
