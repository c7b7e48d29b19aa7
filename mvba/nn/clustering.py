"""Clustering of a grid's points. The points are N x C, row by row."""

import heapq
from collections.abc import Collection

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.cluster.hierarchy import linkage
from torch import Tensor

from mvba.nn.layers import coordinates

PLACE_WEIGHT = 0.15  # of the distance in the image, in halves of a side, beside 1 - cosine
_COSINE_GAIN = 10
_OWN_CLUSTER_BONUS = 2
_EMPTY_CLUSTER_PENALTY = 50
_K_MEANS_ROUNDS = 8
_FEW_IMAGES = 8


def ward(
    points: NDArray[np.floating], width: int, counts: Collection[int], power: float = 1.0
) -> list[list[int]]:
    """Clusters by Ward's method, merging only neighbours.

    Returns labels for each count, largest first.

    The cheapest merge goes first. It costs (ab / (a + b))^power |mean_a - mean_b|², for clusters
    of sizes a and b. A power of 1 is Ward's rule, and a lower one lets large regions stay whole.
    """
    means = dict(enumerate(points))
    members = {cell: [cell] for cell in range(len(points))}
    neighbours = _grid_neighbours(len(points) // width, width)

    def merge_cost(a: int, b: int) -> float:
        gap = means[a] - means[b]
        size_a = len(members[a])
        size_b = len(members[b])
        return (size_a * size_b / (size_a + size_b)) ** power * float(gap @ gap)

    candidates = [(merge_cost(a, b), a, b) for a in neighbours for b in neighbours[a] if a < b]
    heapq.heapify(candidates)
    merged = len(points)  # the number of the next cluster
    labellings = []
    for count in sorted(counts, reverse=True):
        while len(members) > count:
            _, a, b = heapq.heappop(candidates)
            if a not in members or b not in members:
                continue
            cells_a = members.pop(a)
            cells_b = members.pop(b)
            members[merged] = cells_a + cells_b
            total = len(cells_a) * means[a] + len(cells_b) * means[b]
            means[merged] = total / len(members[merged])
            neighbours[merged] = (neighbours[a] | neighbours[b]) & members.keys()
            for other in neighbours[merged]:
                neighbours[other].add(merged)
                heapq.heappush(candidates, (merge_cost(other, merged), other, merged))
            merged += 1
        labels = {cell: label for label, cells in enumerate(members.values()) for cell in cells}
        labellings.append([labels[cell] for cell in range(len(points))])
    return labellings


def _grid_neighbours(height: int, width: int) -> dict[int, set[int]]:
    """Returns the cells above, below, left and right of each cell."""
    neighbours = {}
    for row, column in np.ndindex(height, width):
        around = [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
        inside = [(y, x) for y, x in around if 0 <= y < height and 0 <= x < width]
        neighbours[row * width + column] = {y * width + x for y, x in inside}
    return neighbours


@torch.compiler.disable
def average_linkage(
    points: Tensor,
    width: int,
    count: int,
    join_above: float = 1.0,
    place_weight: float = PLACE_WEIGHT,
    extra_distances: Tensor | float = 0.0,
) -> Tensor:
    """Clusters unit-length points B x N x C by cosine and place. Returns labels B x N.

    There are at most `count` clusters, and cluster 0 is the largest. Merging goes on below that
    number while the next two clusters have means whose cosine is above `join_above`.
    """
    grid = coordinates(points.shape[1] // width, width, points.device)
    cosine_distances = (1 - points @ points.mT).clamp(min=0).nan_to_num()
    distances = cosine_distances + place_weight * torch.cdist(grid, grid) + extra_distances
    # A training step must not wait for the host. Elsewhere, the thousands of launches of the
    # device's loop pay only if many images share them.
    if points.is_cuda and (torch.is_grad_enabled() or len(points) > _FEW_IMAGES):
        return linkage_on_device(points, distances, count, join_above)
    return linkage_on_host(points.cpu(), distances.cpu(), count, join_above).to(points.device)


def linkage_on_host(points: Tensor, distances: Tensor, count: int, join_above: float) -> Tensor:
    """Cuts scipy's tree of merges, one image at a time."""
    size = points.shape[1]
    rows, columns = np.triu_indices(size, 1)
    labels = np.zeros((len(points), size), np.int64)
    for image, pairs in enumerate(distances.numpy()[:, rows, columns]):
        members = {cell: [cell] for cell in range(size)}
        merges = linkage(pairs, "average")[:, :2].astype(int).tolist()
        for merged, (a, b) in enumerate(merges, size):
            if len(members) <= count:
                sum_a = points[image, members[a]].sum(0)
                sum_b = points[image, members[b]].sum(0)
                if F.cosine_similarity(sum_a, sum_b, 0).clamp(max=1) <= join_above:
                    break
            members[merged] = members.pop(a) + members.pop(b)
        for label, cells in enumerate(sorted(members.values(), key=len, reverse=True)):
            labels[image, cells] = label
    return torch.from_numpy(labels)


def linkage_on_device(points: Tensor, distances: Tensor, count: int, join_above: float) -> Tensor:
    """Gives the same clusters by a fixed list of tensor operations, as a CUDA graph needs.

    A cluster is named after one of its cells. A merge keeps the name `a`, and retires `b`.
    """
    batch, size, _ = points.shape
    images = torch.arange(batch, device=points.device)
    cells = torch.arange(size, device=points.device).expand(batch, -1)
    distances = distances.float().clone()
    distances.diagonal(dim1=1, dim2=2).fill_(torch.inf)
    retired = distances.new_full((batch, size), torch.inf)
    sizes = distances.new_ones(batch, size)
    clusters = cells  # of each cell, with all merges made
    accepted = cells  # the same, without the merges from the first that `join_above` refused
    birth = cells  # when each cluster was formed, which orders clusters of equal size
    is_merging = torch.ones(batch, 1, dtype=torch.bool, device=points.device)

    for remaining in range(size, 1, -1):
        closest = distances.flatten(1).argmin(1)
        a = closest // size
        b = closest % size
        in_b = clusters == b[:, None]
        if remaining <= count:
            sum_a = (points * (clusters == a[:, None])[..., None]).sum(1)
            sum_b = (points * in_b[..., None]).sum(1)
            cosine = F.cosine_similarity(sum_a, sum_b, 1).clamp(max=1)
            is_merging = is_merging & (cosine[:, None] > join_above)
        clusters = torch.where(in_b, a[:, None], clusters)
        accepted = torch.where(is_merging, clusters, accepted)
        birth = birth.masked_fill(is_merging & (cells == a[:, None]), 2 * size - remaining)

        size_a = sizes[images, a]
        size_b = sizes[images, b]
        total = size_a + size_b
        row = size_a[:, None] * distances[images, a] + size_b[:, None] * distances[images, b]
        row = row / total[:, None]
        distances[images, a] = row
        distances[images, :, a] = row
        distances[images, b] = retired
        distances[images, :, b] = retired
        sizes[images, a] = total

    final_sizes = torch.zeros_like(accepted).scatter_add_(1, accepted, torch.ones_like(accepted))
    largest_first = (birth - 2 * size * final_sizes).argsort(1)
    return largest_first.argsort(1).gather(1, accepted)


def k_means(points: Tensor, count: int) -> Tensor:
    """Finds the centres B x K x C of points B x N x C, by Lloyd's algorithm.

    The first centre starts at the point nearest the mean. Each further one starts at the point
    farthest from those before, so that a small object gets a centre.
    """
    images = torch.arange(len(points), device=points.device)
    from_mean = (points - points.mean(1, keepdim=True)).square().sum(2)
    starts = [points[images, from_mean.argmin(1)]]
    for _ in range(count - 1):
        from_starts = _to_nearest(points, torch.stack(starts, 1))
        starts.append(points[images, from_starts.argmax(1)])
    return _lloyds_rounds(points, torch.stack(starts, 1))


def best_k_means(points: Tensor, count: int, tries: int = 10) -> Tensor:
    """Runs k-means from several k-means++ starts, and returns the tightest centres, B x K x C.

    Every image gets the same random numbers, so its centres do not depend on its batch.
    """
    draws = torch.rand(tries, count, generator=torch.Generator().manual_seed(0)).tolist()
    images = torch.arange(len(points), device=points.device)
    found = []
    errors = []
    for quantiles in draws:
        starts = []
        probabilities = torch.ones_like(points[..., 0])
        for quantile in quantiles:
            # This draws a point in proportion to its probability.
            running_sums = probabilities.cumsum(1)
            chosen = (running_sums < quantile * running_sums[:, -1:]).sum(1)
            starts.append(points[images, chosen])
            probabilities = _to_nearest(points, torch.stack(starts, 1))
        found.append(_lloyds_rounds(points, torch.stack(starts, 1)))
        errors.append(_to_nearest(points, found[-1]).sum(1))
    return torch.stack(found)[torch.stack(errors).argmin(0), images]


def _to_nearest(points: Tensor, centres: Tensor) -> Tensor:
    """Returns each point's squared distance from its nearest centre, B x N."""
    return (points[:, :, None] - centres[:, None]).square().sum(3).amin(2)


def _lloyds_rounds(points: Tensor, centres: Tensor) -> Tensor:
    """Moves every centre to the mean of its points, round after round."""
    for _ in range(_K_MEANS_ROUNDS):
        members = F.one_hot(nearest_centre(points, centres), centres.shape[1]).to(points)
        sizes = members.sum(1)[..., None]
        centres = torch.where(sizes > 0, members.mT @ points / sizes.clamp(min=1), centres)
    return centres


def nearest_centre(points: Tensor, centres: Tensor) -> Tensor:
    """Points B x N x C and centres B x K x C -> labels B x N."""
    # |p - c|² = |p|² - 2 p·c + |c|², and |p|² is the same for every centre.
    squared_lengths = centres.square().sum(2)[:, None]
    return torch.baddbmm(squared_lengths, points, centres.mT, alpha=-2).argmin(2)


def membership(labels: Tensor, count: int) -> Tensor:
    """Labels B x N -> B x K x N booleans. Unlike `F.one_hot`, it never waits for a GPU."""
    return labels[:, None] == torch.arange(count, device=labels.device)[:, None]


def cluster_logits(
    points: Tensor, labels: Tensor, count: int, shift: Tensor | float = 0.0
) -> Tensor:
    """Turns clusters into the logits of soft masks, B x K x N, which scale up smoothly.

    A logit is 10 · point · (the cluster's direction + shift), and 2 more for the point's own
    cluster. An empty cluster gets no point.
    """
    members = membership(labels, count).to(points)
    directions = F.normalize(members @ points, dim=2) + shift
    logits = _COSINE_GAIN * directions @ points.mT + _OWN_CLUSTER_BONUS * members
    is_empty = 1 - members.amax(2, keepdim=True)
    return logits - _EMPTY_CLUSTER_PENALTY * is_empty
