"""Tests a score against what a model with the same features and no binding scores."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from probing.measures.holm import holm
from probing.result import Row

ALPHA = 0.05
NEEDS_NO_BINDING: Row = {"unbound": 1.0, "p": math.nan}
"""For a test that the features alone can pass in full. It gets no verdict."""


def p_above(gaps: ArrayLike) -> float:
    """The one-sided p of a mean above 0. A gap is a score less its rival's, on an independent unit.

    Gaps of one size get the exact sign test. Others get the t test, but no p below what the signs
    of so few units could give. A long left tail would inflate t, so it is corrected for that.
    """
    known = np.asarray(gaps, float)
    known = known[~np.isnan(known)].round(6)  # rounding errors are no evidence
    sizes = np.abs(known[known != 0])
    if not len(sizes):
        return 1.0
    if np.ptp(sizes) == 0:
        return float(stats.binom.sf((known > 0).sum() - 1, len(sizes), 0.5))
    t = known.mean() / stats.sem(known)
    # A small sample tends to miss such a tail, so its skewness is lowered by one standard error.
    skewness = stats.skew(known, bias=False) - math.sqrt(6 / len(known))
    corrected = min(t, _without_skew(t, skewness, len(known)))
    return max(float(stats.t.sf(corrected, len(known) - 1)), 0.5 ** len(sizes))


def _without_skew(t: float, skewness: float, count: int) -> float:
    """Applies Hall's (1992) transformation, which removes the skewness of a t statistic."""
    a = skewness / (3 * math.sqrt(count))
    return t + a * t**2 + a**2 * t**3 / 3 + a / 2


def p_above_rate(hits: ArrayLike, rate: float) -> float:
    """The exact one-sided p of so many hits. A tie among answers is a part of a hit."""
    values = np.asarray(hits, float)
    return float(stats.binom.sf(math.floor(values.sum() + 1e-9) - 1, len(values), rate))


def add_verdicts(rows: Iterable[Row], verdict: str, p: str = "p") -> None:
    """Corrects over all of a model's rows, by Holm's method. A row without a p gets False."""
    tested = defaultdict(list)
    for row in rows:
        row |= {f"{p}_holm": math.nan, verdict: False}
        if not math.isnan(row[p]):
            tested[row["backbone"]].append(row)
    for own in tested.values():
        for row, adjusted in zip(own, holm([row[p] for row in own]).tolist(), strict=True):
            row |= {f"{p}_holm": adjusted, verdict: adjusted <= ALPHA}
