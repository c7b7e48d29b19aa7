"""Segmentation without learning, which a model has to be set beside."""

import heapq

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from mvba.model.layers import coordinates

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


def ward(points: NDArray[np.floating], width: int, count: int, power: float = 1.0) -> list[int]:
    """Labels for a grid's points, N x C row by row, from joining only neighbouring clusters.

    The cheapest join goes first. It costs (ab / (a + b))^power |mean_a - mean_b|², for sizes a and
    b; a power of 1 is Ward's rule, and a lower one lets large regions stay whole.
    """
    means, members = dict(enumerate(points)), {n: [n] for n in range(len(points))}
    beside = {
        n: {n - width, n + width, *[n - 1][: n % width], *[n + 1][: (n + 1) % width]} & means.keys()
        for n in means
    }

    def join(a: int, b: int) -> tuple[float, int, int]:
        gap, first, second = means[a] - means[b], len(members[a]), len(members[b])
        return (first * second / (first + second)) ** power * float(gap @ gap), a, b

    heap, new = sorted(join(a, b) for a in beside for b in beside[a] if a < b), len(points)
    while len(members) > count:
        _, a, b = heapq.heappop(heap)
        if a not in members or b not in members:
            continue
        first, second = members.pop(a), members.pop(b)
        members[new] = first + second
        means[new] = (len(first) * means[a] + len(second) * means[b]) / len(members[new])
        beside[new] = (beside[a] | beside[b]) & members.keys()
        for other in beside[new]:
            beside[other].add(new)
            heapq.heappush(heap, join(other, new))
        new += 1
    labels = {n: label for label, own in enumerate(members.values()) for n in own}
    return [labels[n] for n in range(len(points))]


def feature_clusters(features: Tensor, count: int, power: float | None) -> Tensor:
    """Soft masks B x K x h x w for unit-length features B x C x h x w: Ward's, or without a
    `power`, k-means'. They are soft so that they scale up as smoothly as a model's.
    """
    points, count = features.flatten(2).mT.contiguous(), min(count, features[0, 0].numel())
    if power is None:
        labels = _nearest(points, k_means(points, count))
    else:
        labels = torch.tensor([ward(x, features.shape[3], count, power) for x in points.numpy()])
    own = F.one_hot(labels, count).mT.to(points)
    logits = 10 * F.normalize(own @ points, dim=2) @ points.mT + 2 * own
    return logits.softmax(1).unflatten(2, features.shape[2:])
