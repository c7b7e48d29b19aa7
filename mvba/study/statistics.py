"""Paired statistics. Every function gives a stated result, never NaN, for degenerate input."""

import bisect
import math
import warnings
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, stats

ALPHA = 0.05
POWER = 0.8
RESAMPLES = 2000
_MOST_SEEDS = 100_000
Values = NDArray[np.float64]
Row = dict[str, Any]


def _ratio(top: float, bottom: float) -> float:
    if bottom:
        return top / bottom
    return math.copysign(math.inf, top) if top else 0.0


def _paired(a: Values, b: Values, lower_is_better: bool, ddof: int) -> tuple[Row, Values, Values]:
    """Returns the paired t-test, and for the pairs that count, a's scores and b's gain."""
    applies = ~np.isnan(a) & ~np.isnan(b)
    finite = np.isfinite(a) & np.isfinite(b)
    infinite = (applies & ~finite).sum()
    notes = [f"{infinite} infinite pairs left out"] if infinite else []
    a = a[finite]
    b = b[finite]
    n = len(a)
    difference = a - b
    mean_a, mean_b, mean = (float(x.mean()) if n else 0.0 for x in (a, b, difference))
    t = 0.0
    p = 1.0
    d = 0.0
    if n < 2:
        notes.append("too few pairs for a test")
    elif not difference.any():
        notes.append("identical scores")
    elif np.ptp(difference) <= 1e-14 * np.abs([a, b]).max():
        notes.append("the difference is constant")
        t = _ratio(mean, 0)
        p = 0.0
        d = _ratio(mean, 0)
    else:
        t = mean / difference.std(ddof=1) * math.sqrt(n)
        d = mean / difference.std(ddof=ddof)
        p = float(2 * stats.t.sf(abs(t), n - 1))
    if n and not mean_a and mean:
        notes.append("a's mean is 0, so percentages are infinite")
    sign = 1 if lower_is_better else -1
    row = {"n": n, "mean_a": mean_a, "mean_b": mean_b, "mean_diff": mean, "t": t, "p": p}
    row |= {"cohen_d": d, "improvement_percent": _ratio(100 * sign * mean, abs(mean_a)) + 0.0}
    return row | _gain(sign * difference) | {"note": "; ".join(notes)}, a, sign * difference


def _gain(gains: Values) -> Row:
    """Returns the mean gain in the metric's own units, with its t interval."""
    n = len(gains)
    mean = float(gains.mean()) + 0.0 if n else 0.0
    half = (
        float(stats.t.isf(ALPHA / 2, n - 1) * gains.std(ddof=1)) / math.sqrt(n)
        if n > 1
        else math.inf
    )
    return {"gain": mean, "gain_low": mean - half, "gain_high": mean + half}


def _gain_percent(gain: Values, a: Values, axis: int) -> Values:
    total_gain = gain.sum(axis)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(total_gain == 0, 0.0, 100 * total_gain / np.abs(a.sum(axis)))


def by_image(a: Values, b: Values, lower_is_better: bool) -> Row:
    """Compares two models over images, as the paper does.

    Cohen's d has ddof 0, and the interval is a seeded bootstrap's.
    """
    row, a, gain = _paired(a, b, lower_is_better, ddof=0)
    low = -math.inf
    high = math.inf
    normal = 1.0
    if len(a) > 1:
        with warnings.catch_warnings(action="ignore"):  # of resamples that are all alike
            resampled = stats.bootstrap(
                (gain, a),
                _gain_percent,
                paired=True,
                n_resamples=RESAMPLES,
                batch=50,
                method="percentile",
                random_state=np.random.RandomState(0),
            ).bootstrap_distribution
        # scipy's own interval interpolates, which gives NaN between infinite percentages.
        low, high = np.percentile(resampled, [2.5, 97.5], method="nearest").tolist()
    if len(a) > 2 and 0 < abs(row["cohen_d"]) < math.inf:
        with warnings.catch_warnings(action="ignore"):  # that p is approximate above 5,000 pairs
            normal = float(stats.shapiro(gain / gain.std()).pvalue)
    return row | {"ci_low": low, "ci_high": high, "shapiro_p": normal}


def by_seed(a: Values, b: Values, lower_is_better: bool, margin: float, family: int) -> Row:
    """Returns a paired t interval, and what these seeds can show in a family of that many tests.

    Percentages are of |mean(a)|. Detectable effect and equivalence use the level 5% / family,
    the strictest of Holm's steps.
    """
    row, a, gain = _paired(a, b, lower_is_better, ddof=1)
    n = len(a)
    level = ALPHA / family
    if n < 2:
        unknown = {"detectable_percent": math.inf, "seeds_needed": math.inf}
        return row | {"ci_low": -math.inf, "ci_high": math.inf, "equivalent": False, **unknown}
    mean = float(gain.mean())
    spread = float(gain.std(ddof=1))
    base = abs(row["mean_a"])
    error = spread / math.sqrt(n)
    one_sided = float(stats.t.isf(level, n - 1)) * error
    return row | {
        "ci_low": _ratio(100 * row["gain_low"], base) + 0.0,
        "ci_high": _ratio(100 * row["gain_high"], base) + 0.0,
        "equivalent": abs(mean) + one_sided <= margin / 100 * base,  # two one-sided tests
        "detectable_percent": _ratio(100 * detectable_effect(n, level) * spread, base),
        "seeds_needed": seeds_needed(_ratio(margin / 100 * base, spread), level) if spread else 2,
    }


def power(effect: float, n: int, level: float) -> float:
    """Returns the power of a two-sided paired t-test to find an effect of that many standard
    deviations.
    """
    critical = stats.t.isf(level / 2, n - 1)
    shift = effect * math.sqrt(n)
    return 1.0 if shift > 4 * critical + 10 else float(stats.nct.sf(critical, n - 1, shift))


@lru_cache
def detectable_effect(n: int, level: float) -> float:
    """Returns the smallest effect that n pairs find 80% of the time, in standard deviations."""
    highest = 2 * stats.t.isf(level / 2, n - 1) + 2
    return float(optimize.brentq(lambda e: power(e, n, level) - POWER, 0, highest / math.sqrt(n)))


def seeds_needed(effect: float, level: float) -> float:
    """Returns the fewest pairs that find this effect 80% of the time; infinite beyond 100,000."""
    counts = range(2, _MOST_SEEDS + 1)
    index = bisect.bisect_left(counts, True, key=lambda n: power(effect, n, level) >= POWER)
    return counts[index] if index < len(counts) else math.inf


def verdict(row: Row) -> str:
    """Returns the verdict on b against a, from a `by_seed` row with its `p_holm`."""
    if row["p_holm"] <= ALPHA:
        side = "better" if row["improvement_percent"] > 0 else "worse"
        return f"{side}, but within the margin" if row["equivalent"] else side
    return "equivalent" if row["equivalent"] else "inconclusive"
