"""Means, intervals and comparisons of models, from a score for each independent unit."""

import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from probing.measures.holm import holm
from probing.result import Row

_RESAMPLES = 1000


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """Returns the 95% interval of a share of `count` trials. scipy's takes whole numbers alone."""
    z = float(stats.norm.ppf(0.975))
    centre = (share * count + z**2 / 2) / (count + z**2)
    half = z * math.sqrt(max(0.0, share * (1 - share)) * count + z**2 / 4) / (count + z**2)
    return min(share, max(0.0, centre - half)), max(share, min(1.0, centre + half))


def mean_with_interval(values: NDArray[np.floating]) -> tuple[float, float, float]:
    """Returns the mean of scores from 0 to 1, and the ends of its 95% interval.

    The interval resamples the units that it applies to. That would have no width where they all
    agree, so there, and for hits and misses, it is Wilson's.
    """
    values = values[~np.isnan(values)]
    if len(values) < 2:
        return (float(values[0]) if len(values) else np.nan), np.nan, np.nan
    mean = float(values.mean())
    if np.ptp(values) == 0 or np.isin(values, (0, 1)).all():
        return mean, *wilson_interval(mean, len(values))
    interval = stats.bootstrap(
        (values,), np.mean, n_resamples=_RESAMPLES, batch=100, method="percentile", rng=0
    ).confidence_interval
    return mean, float(interval.low), float(interval.high)


def percentile_interval(
    score: Callable[[NDArray[np.integer]], float], count: int, resamples: int, seed: int
) -> tuple[float, float]:
    """Returns the 95% interval of a score of `count` units.

    A resample whose score is NaN is left out.
    """
    if count < 2:
        only_score = score(np.arange(count))
        return only_score, only_score

    with warnings.catch_warnings(action="ignore"):  # scipy warns of resamples that give NaN
        resampled = stats.bootstrap(
            (np.arange(count),),
            score,
            n_resamples=resamples,
            method="percentile",
            random_state=np.random.RandomState(seed),
        )
    low, high = np.nanpercentile(resampled.bootstrap_distribution, [2.5, 97.5]).tolist()
    return low, high


def interval_columns(
    values: NDArray[np.floating], mean: str, low: str = "ci_low", high: str = "ci_high"
) -> Row:
    """Returns `mean_with_interval` under these names."""
    return dict(zip((mean, low, high), mean_with_interval(values), strict=True))


def best_on_validation(rows: Iterable[Row]) -> Row:
    """Returns the row of one model's best layer on validation. A tie goes to the deeper one."""

    def merit(row: Row) -> float:
        known = row["units"].validation[~np.isnan(row["units"].validation)]
        return float(known.mean()) if len(known) else -1.0

    return max(reversed(list(rows)), key=merit)


def compare_models(rows: Iterable[Row], models: list[str]) -> tuple[list[Row], list[Row]]:
    """Returns each model's score on each task, best first; and a - b for each two, on the same
    units.

    Intervals of differences are paired t intervals. Holm's correction runs over all of them.
    """
    layers: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if "task" in row and row["backbone"] in models:
            layers[row["task"]][row["backbone"]].append(row)
    ranking = list[Row]()
    differences = list[Row]()
    for task, own in layers.items():
        chosen = {name: best_on_validation(each) for name, each in own.items()}
        scores: list[Row] = []
        for name, row in chosen.items():
            about = {"task": task, "backbone": name, "layer": row.get("layer")}
            scores.append(about | interval_columns(row["units"].test, "score"))
        ranking += sorted(scores, key=lambda row: -np.nan_to_num(row["score"]))
        for a, b in itertools.combinations(chosen, 2):
            gaps = chosen[a]["units"].test - chosen[b]["units"].test
            if len(gaps := gaps[~np.isnan(gaps)]) > 1:
                about = {"layer_a": chosen[a].get("layer"), "layer_b": chosen[b].get("layer")}
                differences.append({"task": task, "a": a, "b": b, **_paired(gaps), **about})
    adjusted = holm([row["p"] for row in differences]).tolist()
    return ranking, [row | {"p_holm": p} for row, p in zip(differences, adjusted, strict=True)]


def _paired(gaps: NDArray[np.floating]) -> Row:
    mean = float(gaps.mean())
    error = float(stats.sem(gaps))
    half = error * float(stats.t.ppf(0.975, len(gaps) - 1))
    p = 2 * float(stats.t.sf(abs(mean) / error, len(gaps) - 1)) if error else float(not mean)
    return {
        "difference": mean,
        "ci_low": mean - half,
        "ci_high": mean + half,
        "p": p,
        "n": len(gaps),
    }
