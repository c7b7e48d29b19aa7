"""Trains the pair probe on every layer, and scores it on unseen images."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats
from torch import Tensor

from datamodules.sample import Pairs
from probing.heads import PairProbe
from probing.measures.units import percentile_interval, wilson_interval
from probing.result import Units

_BATCH = 256
_RESAMPLES = 400


def standardised(x: Tensor, train: Tensor) -> Tensor:
    """Standardises by the rows `train` alone.

    A dimension that is nearly constant there is not blown up.
    """
    spread, mean = torch.std_mean(x[train], 0)
    least = 0.1 * spread[spread > 0].median() if spread.any() else 1.0
    return (x - mean) / spread.clamp(min=least)


@torch.inference_mode(False)
@torch.no_grad()
def pair_scores(
    features: Mapping[str, Tensor], train: Pairs, test: Pairs, rank: int, steps: int, seed: int
) -> dict[str, dict[str, Any]]:
    """Trains a pair probe on each layer's N x d features, and returns its AUC with interval,
    accuracy and `units`.
    """
    a, b, same = (torch.tensor(column) for column in train[:3])
    seen = torch.cat([a, b]).unique()
    by_width = defaultdict(list)
    for name, values in features.items():
        by_width[values.shape[1]].append(name)
    batches = torch.randint(len(a), (steps, _BATCH), generator=torch.Generator().manual_seed(seed))
    scores: dict[str, dict[str, Any]] = {}
    for width, names in by_width.items():
        x = torch.stack([standardised(features[name].float(), seen) for name in names], 1)
        head = PairProbe(width, rank, seed, layers=len(names))
        head.fit(
            (_features_of(x, a[rows]), _features_of(x, b[rows]), same[rows].float())
            for rows in batches
        )
        parts = zip(*(torch.tensor(side).split(_BATCH) for side in test[:2]), strict=True)
        logits = torch.cat(
            [head(_features_of(x, first), _features_of(x, second)) for first, second in parts], 1
        )
        scores |= {
            name: _score(logits[index].numpy(), test, seed) for index, name in enumerate(names)
        }
    return {name: scores[name] for name in features}


def _features_of(x: Tensor, images: Tensor) -> Tensor:
    """Takes some images from features N x L x d, as L x B x d."""
    return x.index_select(0, images).transpose(0, 1)


def _score(logits: NDArray[Any], test: Pairs, seed: int) -> dict[str, Any]:
    """Returns the AUC and accuracy of the test pairs.

    The interval resamples groups of pairs: pairs share images, so they are not independent.
    """
    group = np.unique(test.group, return_inverse=True)[1]
    level = np.unique(logits, return_inverse=True)[1]
    count = group.max() + 1

    def auc_of(drawn_groups: NDArray[Any]) -> float:
        return auc(level, test.same, np.bincount(drawn_groups, minlength=count)[group])

    low, high = percentile_interval(auc_of, count, _RESAMPLES, seed)
    if low == high:  # every resample agrees
        low, high = wilson_interval(low, count)
    members = np.split(np.argsort(group, kind="stable"), np.cumsum(np.bincount(group))[:-1])
    each = np.array([auc(level[own], test.same[own], np.ones(len(own))) for own in members])
    return {
        "units": Units(each[::3], np.delete(each, slice(None, None, 3))),
        "auc": auc(level, test.same, np.ones(len(level))),
        "accuracy": float(((logits > 0) == test.same).mean()),
        "auc_low": low,
        "auc_high": high,
    }


def auc(level: NDArray[np.integer], positive: NDArray[np.integer], weights: NDArray[Any]) -> float:
    """Returns how often a positive's `level` (its rank) is above a negative's. Ties count half."""
    above, below = (np.bincount(level, weights * (positive == label)) for label in (1, 0))
    total = above.sum() * below.sum()
    return float((above * (below.cumsum() - below / 2)).sum() / total) if total else np.nan


def auc_pseudo_values(
    scores: NDArray[np.floating], is_positive: NDArray[np.bool_], groups: NDArray[np.integer]
) -> NDArray[np.floating]:
    """Returns a value for each group, whose mean is the AUC and whose spread gives its error.

    They are sums of DeLong's placement values, as Obuchowski (1997) uses them for clustered data.
    """
    group = np.unique(groups, return_inverse=True)[1]
    count = len(set(group))
    if is_positive.all() or not is_positive.any():
        return np.full(count, np.nan)
    ranks = stats.rankdata(scores)
    positives, negatives = is_positive.sum(), (~is_positive).sum()
    negatives_below = (ranks[is_positive] - stats.rankdata(scores[is_positive])) / negatives
    positives_above = 1 - (ranks[~is_positive] - stats.rankdata(scores[~is_positive])) / positives
    area = negatives_below.mean()
    influences = np.zeros(len(scores))
    influences[is_positive] = (negatives_below - area) / positives
    influences[~is_positive] = (positives_above - area) / negatives
    return np.asarray(area + count * np.bincount(group, influences))
