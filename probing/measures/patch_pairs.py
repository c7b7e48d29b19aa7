"""Scores how well a likeness of patches tells which lie on one object, within one image."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

INSIDE = 0.7  # the share of a patch that one object must cover
SCORES = ("auc", "matched_auc", "same_class_auc", "binding_auc")
_MOST = 200  # patches of an image


class Labelled(NamedTuple):
    """The patches that lie inside one object."""

    cells: NDArray[np.integer]
    objects: NDArray[np.integer]
    classes: NDArray[np.integer]  # -1 where unknown
    side: int  # of the grid


def labelled_patches(mask: NDArray[np.integer], classes: tuple[str, ...], side: int) -> Labelled:
    """Returns the cells of a `side` x `side` grid that lie mostly inside one object."""
    edges = np.arange(len(mask)) * side // len(mask)
    count = max(int(mask.max()), 0) + 1
    cell = edges[:, None] * side + edges
    shares = np.bincount((cell * count + mask.clip(0)).ravel(), minlength=side**2 * count)
    shares = shares.reshape(-1, count)
    owner = shares.argmax(1)
    cells = np.flatnonzero((owner > 0) & (shares.max(1) >= INSIDE * shares.sum(1)))
    cells = np.sort(np.random.RandomState(0).permutation(cells)[:_MOST])
    kinds = np.unique(classes, return_inverse=True)[1] if classes else np.full(count, -1)
    return Labelled(cells, owner[cells], kinds[owner[cells] - 1], side)


def squared_distances(patches: Labelled) -> NDArray[np.integer]:
    """Returns the squared distance between each two patches, in cells."""
    y, x = np.divmod(patches.cells, patches.side)
    return (y[:, None] - y) ** 2 + (x[:, None] - x) ** 2


def auc_within(scores: NDArray[Any], positive: NDArray[np.bool_], strata: NDArray[Any]) -> float:
    """Returns the probability that a positive scores above a negative of its stratum; ties count
    half.
    """
    if positive.all() or not positive.any():
        return np.nan
    order = np.lexsort((scores, strata))
    scores = scores[order]
    positive = positive[order]
    strata = strata[order]
    starts = np.r_[True, strata[1:] != strata[:-1]]
    levels = np.flatnonzero(starts | np.r_[True, scores[1:] != scores[:-1]])
    above, below = (np.add.reduceat(x.astype(float), levels) for x in (positive, ~positive))
    stratum = starts[levels].cumsum() - 1
    before = below.cumsum() - below
    lower = before - before[starts[levels]][stratum] + below / 2
    total = np.bincount(stratum, above) @ np.bincount(stratum, below)
    return float(above @ lower / total) if total else np.nan


def patch_scores(likeness: NDArray[Any], patches: Labelled) -> list[float]:
    """Returns `SCORES`: over all pairs; among those equally far apart; of one class; and both.

    Where no classes are known, the last takes all objects to be of one.
    """
    a, b = np.triu_indices(len(patches.cells), 1)
    scores = likeness[a, b]
    same = patches.objects[a] == patches.objects[b]
    kinds = patches.classes
    alike = (kinds[a] == kinds[b]) & (kinds[a] >= 0)
    distances = squared_distances(patches)[a, b]
    hardest = kinds[a] == kinds[b]
    strata = kinds[a] * 2 * patches.side**2 + distances
    return [
        auc_within(scores, same, np.zeros(len(a))),
        auc_within(scores, same, distances),
        auc_within(scores[alike], same[alike], kinds[a][alike]),
        auc_within(scores[hardest], same[hardest], strata[hardest]),
    ]
