"""Segmentation without learning, which a model has to be set beside."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from mvba.model.clustering import average_linkage, cluster_logits, ward
from mvba.model.layers import coordinates, mean_under
from mvba.model.sharpening import along_edges, posterior

_ROUNDS = 8


def colour_components(pixels: Tensor, tolerance: int = 0) -> Tensor:
    """Regions whose neighbouring pixels differ by at most `tolerance` in each channel.

    B x H x W x 3, uint8 -> labels B x H x W.
    """
    count, height, width, _ = pixels.shape
    planes = pixels.permute(0, 3, 1, 2).to(torch.int16, memory_format=torch.contiguous_format)
    # At twice the size, the cell between two pixels is set where they are alike.
    joined = np.zeros((count, 2 * height - 1, 2 * width - 1), bool)
    joined[:, ::2, ::2] = True
    joined[:, ::2, 1::2] = planes.diff(dim=3).abs_().amax(1).numpy() <= tolerance
    joined[:, 1::2, ::2] = planes.diff(dim=2).abs_().amax(1).numpy() <= tolerance
    return torch.from_numpy(np.stack([ndimage.label(x)[0][::2, ::2] - 1 for x in joined])).long()


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    return torch.baddbmm(centres.square().sum(2)[:, None], points, centres.mT, alpha=-2).argmin(2)


def k_means(points: Tensor, count: int) -> Tensor:
    """The centres B x K x C of points B x N x C, by Lloyd's rounds.

    They start at the point nearest the mean, and then at each one farthest from those before, so
    that a small object gets one.
    """
    rows = torch.arange(len(points))
    centres = [points[rows, (points - points.mean(1, keepdim=True)).square().sum(2).argmin(1)]]
    gaps = torch.full_like(points[..., 0], torch.inf)
    for _ in range(count - 1):
        gaps = gaps.minimum((points - centres[-1][:, None]).square().sum(2))
        centres.append(points[rows, gaps.argmax(1)])
    found = torch.stack(centres, 1)
    for _ in range(_ROUNDS):
        members = F.one_hot(_nearest(points, found), count).to(points)
        sizes = members.sum(1)[..., None]
        found = torch.where(sizes > 0, members.mT @ points / sizes.clamp(min=1), found)
    return found


def colour_and_place(pixels: Tensor, count: int, place: float) -> Tensor:
    """Labels B x H x W from k-means on each pixel's colour, and its coordinates times `place`."""
    batch, height, width, _ = pixels.shape
    where = place * coordinates(height, width, pixels.device).view(1, height, width, 2)
    points = torch.cat([pixels / 255, where.expand(batch, -1, -1, -1)], 3)
    step = max(1, height // 20)  # the centres need only a sample
    centres = k_means(points[:, step // 2 :: step, step // 2 :: step].flatten(1, 2), count)
    return _nearest(points.flatten(1, 2), centres).view(batch, height, width)


def feature_clusters(features: Tensor, count: int, method: str, power: float = 1.0) -> Tensor:
    """Soft masks B x K x h x w for unit-length features B x C x h x w."""
    points, count = features.flatten(2).mT.contiguous(), min(count, features[0, 0].numel())
    width = features.shape[3]
    if method == "k-means":
        labels = _nearest(points, k_means(points, count))
    elif method == "Ward":
        labels = torch.tensor([ward(x, width, [count], power)[0] for x in points.numpy()])
    else:
        labels = average_linkage(points, width, count)
    return cluster_logits(points, labels, count).softmax(1).unflatten(2, features.shape[2:])


def fitted(found: Tensor, images: Tensor, colour_noise: float, smoothing: int) -> Tensor:
    """Labels or soft masks after a model's last steps. A segment paints its mean colour."""
    if found.ndim == 3:
        found = F.avg_pool2d(F.one_hot(found).permute(0, 3, 1, 2).float(), 3, 1, 1)
    if colour_noise:
        found = F.interpolate(found, images.shape[2:], mode="bilinear")
        found = posterior(found, mean_under(found, images)[..., None, None], images, colour_noise)
    return along_edges(found, images, smoothing) if smoothing else found
