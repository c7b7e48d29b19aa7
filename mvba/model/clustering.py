"""Agglomerative clustering of a grid's points, N x C row by row."""

import heapq
from collections.abc import Collection

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.cluster.hierarchy import linkage
from torch import Tensor

from mvba.model.layers import coordinates

_PLACE = 0.15  # the weight of distance, in halves of a side, beside 1 - cosine
_SHARPNESS, _OWN = 10, 2


def ward(
    points: NDArray[np.floating], width: int, counts: Collection[int], power: float = 1.0
) -> list[list[int]]:
    """Labels for each of these numbers of clusters, most first, from joining only neighbours.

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
    found = []
    for count in sorted(counts, reverse=True):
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
        found.append([labels[n] for n in range(len(points))])
    return found


@torch.compiler.disable
def average_linkage(points: Tensor, width: int, count: int, join_above: float = 1.0) -> Tensor:
    """Labels B x N for unit-length points B x N x C, by cosine and place; 0 is the largest.

    There are at most `count` clusters, and fewer while the next two to join have means whose
    cosine is above `join_above`.
    """
    size, grid = points.shape[1], coordinates(points.shape[1] // width, width, points.device)
    gaps = (1 - points @ points.mT).clamp(min=0).nan_to_num() + _PLACE * torch.cdist(grid, grid)
    rows, columns = np.triu_indices(size, 1)
    labels = np.zeros((len(points), size), np.int64)
    for own, x, pairs in zip(
        labels, points.cpu(), gaps.cpu().numpy()[:, rows, columns], strict=True
    ):
        members = {n: [n] for n in range(size)}
        for new, (a, b) in enumerate(linkage(pairs, "average")[:, :2].astype(int).tolist(), size):
            if len(members) <= count:
                likeness = F.cosine_similarity(x[members[a]].sum(0), x[members[b]].sum(0), 0)
                if likeness.clamp(max=1) <= join_above:
                    break
            members[new] = members.pop(a) + members.pop(b)
        for label, cells in enumerate(sorted(members.values(), key=len, reverse=True)):
            own[cells] = label
    return torch.from_numpy(labels).to(points.device)


def cluster_logits(
    points: Tensor, labels: Tensor, count: int, shift: Tensor | float = 0.0
) -> Tensor:
    """B x K x N: 10 · point · (its cluster's direction + shift), and 2 more for its own cluster.

    As soft masks, these scale up smoothly. An empty cluster gets nothing.
    """
    own = F.one_hot(labels, count).mT.to(points)
    logits = _SHARPNESS * (F.normalize(own @ points, dim=2) + shift) @ points.mT + _OWN * own
    return logits - 50 * (1 - own.amax(2, keepdim=True))
