"""Flags a metric that has no room to show a difference between two arms."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from mvba.metrics import VIDEO_KEYS

_AT_MOST_ONE = {"ssim", "paper_ssim", "ari", "fg_ari", "miou", "mbo", "count_accuracy"}
_AT_MOST_ONE |= {"mbo_class", "miou_all"} | set(VIDEO_KEYS) - {"id_switches"}
_ERROR_RATES = {"conjunction_error", "miss_rate"}
_RARE = 0.01


def read_baselines(folder: Path | None) -> pd.DataFrame:
    """What each baseline scores on an evaluation's test set, with a row for each metric."""
    if folder is None or not (folder / "floors.csv").is_file():
        return pd.DataFrame()
    baselines = pd.read_csv(folder / "floors.csv", index_col=0).drop(columns="model")
    # The mean image draws no object, so it never draws one in another's colour.
    return baselines.drop("conjunction_error", errors="ignore")


def limits(
    metric: str,
    a: float,
    b: float,
    baselines: Iterable[float],
    lower_is_better: bool,
    margin: float,
) -> list[str]:
    """Says whether the means `a` and `b` are at the metric's floor or its ceiling.

    At the floor, neither beats a baseline by the margin. At the ceiling, a gain of the margin over
    `a` would pass 1, or both arms almost never err.
    """
    sign = -1 if lower_is_better else 1
    share = margin / 100
    flags = []
    if any(max(sign * a, sign * b) <= sign * score + share * abs(score) for score in baselines):
        flags.append("floor")
    is_capped = metric in _AT_MOST_ONE and a * (1 + share) > 1
    if is_capped or (metric in _ERROR_RATES and max(a, b) < _RARE):
        flags.append("ceiling")
    return flags
