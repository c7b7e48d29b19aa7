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
POWER = 0.8
NEEDS_NO_BINDING: Row = {"unbound": 1.0, "p": math.nan}
"""For a test that the features alone can pass in full. It gets no verdict."""


def p_above(gaps: ArrayLike) -> float:
    """Returns the one-sided p of a mean above 0.

    A gap is a score less its rival's, on an independent unit.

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


def above(*gaps_to_rivals: ArrayLike) -> Row:
    """Tests a score against one or more rivals, all of which it must beat.

    Returns the row's `p`, and the `standard_error` that gives its smallest detectable effect.
    """
    return {
        "p": max(map(p_above, gaps_to_rivals)),
        "standard_error": max(map(_standard_error, gaps_to_rivals)),
    }


def _standard_error(gaps: ArrayLike) -> float:
    """Returns that of the mean gap. Where all units agree, one unit's worth stands in for it."""
    known = np.asarray(gaps, float)
    known = known[~np.isnan(known)]
    if len(known) < 2:
        return math.nan
    return float(stats.sem(known)) if np.ptp(known.round(6)) else 1 / len(known)


def p_above_rate(hits: ArrayLike, rate: float) -> float:
    """Returns the exact one-sided p of so many hits. A tie among answers is a part of a hit."""
    values = np.asarray(hits, float)
    return float(stats.binom.sf(math.floor(values.sum() + 1e-9) - 1, len(values), rate))


def add_verdicts(rows: Iterable[Row], verdict: str, p: str = "p") -> None:
    """Adds the verdict, corrected over a model's rows by Holm's method. Without a p it is False."""
    for row in (rows := list(rows)):
        row |= {f"{p}_holm": math.nan, verdict: False}
    for own in _tested_by_model(rows, p):
        for row, adjusted in zip(own, holm([row[p] for row in own]).tolist(), strict=True):
            row |= {f"{p}_holm": adjusted, verdict: adjusted <= ALPHA}


def add_detectable_effects(rows: list[Row]) -> None:
    """Adds `detectable`: the smallest gain over `unbound` that four of five runs would find.

    It is a normal approximation, at the strictest level of Holm's correction.
    """
    for row in rows:
        row["detectable"] = math.nan
    for own in _tested_by_model(rows, "p"):
        errors_needed = stats.norm.isf(ALPHA / len(own)) + stats.norm.ppf(POWER)
        for row in own:
            row["detectable"] = float(errors_needed * row["standard_error"])


def _tested_by_model(rows: Iterable[Row], p: str) -> Iterable[list[Row]]:
    tested = defaultdict(list)
    for row in rows:
        if not math.isnan(row[p]):
            tested[row["backbone"]].append(row)
    return tested.values()
