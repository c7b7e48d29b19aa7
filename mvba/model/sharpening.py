"""Fits soft masks B x K x H x W to the pixels of images B x 3 x H x W in [0, 1]. Nothing here
learns, so the floors get the same steps.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_SIDE = 56  # at which masks are smoothed
_FIRST_NOISE = 0.14
_EDGE = 0.05  # the distance between colours at which their link falls to 1/e
_AROUND = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]
_NEIGHBOURS = [(0, 0), *((far * y, far * x) for far in (1, 2, 4) for y, x in _AROUND)]


def posterior(masks: Tensor, colours: Tensor, images: Tensor, noise: float) -> Tensor:
    """Bayes' rule, if a pixel is one slot's colour (B x K x 3 x H x W) with Gaussian noise.

    A slot's variance is noise² and its own mean squared error, which texture makes larger.
    """
    prior, misfit = masks.clamp(min=1e-30).log(), (colours - images[:, None]).square().sum(2)
    own = (prior - misfit / (2 * _FIRST_NOISE**2)).softmax(1)
    error = (own * misfit).sum((2, 3), keepdim=True) / (own.sum((2, 3), keepdim=True) + 1e-3)
    variance = error / 3 + noise**2
    return (prior - misfit / (2 * variance) - 1.5 * variance.log()).softmax(1)


def along_edges(masks: Tensor, images: Tensor, rounds: int) -> Tensor:
    """Each round, a pixel takes the mean of the masks nearby, weighted by likeness of colour."""
    images = images.cpu() if images.is_mps else images  # its pooling needs whole factors
    size, images = images.shape[2:], F.interpolate(images, _SIDE, mode="area").to(masks)

    def neighbours(x: Tensor, outside: float) -> list[Tensor]:
        x = F.pad(x, (4, 4, 4, 4), value=outside)
        return [x[..., 4 + dy :, 4 + dx :][..., :_SIDE, :_SIDE] for dy, dx in _NEIGHBOURS]

    gaps = [(other - images).square().sum(1, keepdim=True) for other in neighbours(images, 9)]
    links = (torch.stack(gaps).sqrt() / -_EDGE).softmax(0)
    masks = F.interpolate(masks, _SIDE, mode="bilinear")
    for _ in range(rounds):
        others, masks = neighbours(masks, 0), torch.zeros_like(masks)
        for other, link in zip(others, links, strict=True):
            masks.addcmul_(other, link)
    return F.interpolate(masks, size, mode="bilinear")
