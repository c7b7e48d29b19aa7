"""Mask refinement: fits soft masks B x K x H x W to the pixels of images B x 3 x H x W in [0, 1].

Nothing here learns, so the baselines are offered the same steps as a model.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mvba.models.decomposition import MAX_SLOTS, one_hot
from mvba.nn.layers import mean_under
from mvba.postprocess.options import PostprocessOptions

_FIRST_NOISE = 0.14  # the spread of colours that is assumed before a slot's own is known
_EDGE = 0.05  # the distance between two colours at which their link falls to 1/e
_REACH = 4
_DIRECTIONS = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]
_OFFSETS = [(0, 0), *((far * y, far * x) for far in (1, 2, _REACH) for y, x in _DIRECTIONS)]


def fit_masks(
    masks: Tensor, images: Tensor, options: PostprocessOptions, slot_images: Tensor | None = None
) -> Tensor:
    """Takes soft masks of any size, or labels B x H x W. Returns soft masks at the images' size.

    Without `slot_images`, a slot's colour is the mean colour under its mask.
    """
    if masks.ndim == 3:  # blurred, so that a pixel can move to the next segment
        masks = F.avg_pool2d(one_hot(masks, min(int(masks.max()) + 1, MAX_SLOTS)), 3, 1, 1)

    if options.colour_noise:
        if slot_images is None:
            masks = F.interpolate(masks, images.shape[2:], mode="bilinear")
            slot_images = mean_under(masks, images.to(masks))[..., None, None]
        masks = colour_posterior(masks, slot_images, images.to(masks), options.colour_noise)

    if options.smoothing:
        masks = smooth_along_edges(masks, images, options.smoothing, options.smoothing_size)
    return masks


def colour_posterior(masks: Tensor, colours: Tensor, images: Tensor, noise: float) -> Tensor:
    """Applies Bayes' rule, as if a pixel were one slot's colour plus Gaussian noise.

    `colours` is B x K x 3 x H x W. A slot's variance is noise² plus its own mean squared error,
    which texture makes larger.
    """
    log_prior = masks.clamp(min=1e-30).log()
    misfit = (colours - images[:, None]).square().sum(2)
    first_guess = (log_prior - misfit / (2 * _FIRST_NOISE**2)).softmax(1)
    area = first_guess.sum((2, 3), keepdim=True) + 1e-3
    slot_error = (first_guess * misfit).sum((2, 3), keepdim=True) / area
    variance = slot_error / 3 + noise**2
    return (log_prior - misfit / (2 * variance) - 1.5 * variance.log()).softmax(1)


def smooth_along_edges(masks: Tensor, images: Tensor, rounds: int, size: int = 56) -> Tensor:
    """Smooths masks along colour edges.

    In each round, a pixel takes the mean of the masks nearby, weighted by likeness of colour.
    """
    full_size = images.shape[2:]
    if images.is_mps:  # its pooling needs whole factors
        images = images.cpu()
    images = F.interpolate(images, size, mode="area").to(masks)
    far_colour = 9  # beyond the border, so that no link leads there
    squares = [(other - images).square() for other in _shifted(images, far_colour)]
    distances = torch.stack(squares).sum(2, keepdim=True).sqrt()
    links = (distances / -_EDGE).softmax(0)
    masks = F.interpolate(masks, size, mode="bilinear")
    for _ in range(rounds):
        neighbours = _shifted(masks, 0)
        masks = torch.zeros_like(masks)
        for neighbour, link in zip(neighbours, links, strict=True):
            masks.addcmul_(neighbour, link)
    return F.interpolate(masks, full_size, mode="bilinear")


def _shifted(x: Tensor, outside: float) -> list[Tensor]:
    """Returns a view of `x` for each of the offsets."""
    height, width = x.shape[2:]
    padded = F.pad(x, [_REACH] * 4, value=outside)
    corners = [(_REACH + y, _REACH + x) for y, x in _OFFSETS]
    return [padded[..., top : top + height, left : left + width] for top, left in corners]
