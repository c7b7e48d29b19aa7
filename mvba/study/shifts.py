"""Each arm's drop under each shift, over its seeds."""

from collections.abc import Sequence

import pandas as pd
from scipy import stats


def by_arm(runs: Sequence[tuple[str, pd.DataFrame]]) -> pd.DataFrame:
    """Returns each arm's means over seeds, with the drop's 95% t interval."""
    table = pd.concat([own.assign(arm=arm) for arm, own in runs])
    groups = table.groupby(["arm", "shift", "metric"], sort=False)
    means = groups[["base", "shifted", "drop"]].mean().assign(seeds=groups.size())
    half_width = groups["drop"].sem() * stats.t.ppf(0.975, means["seeds"] - 1)
    return means.assign(
        ci_low=means["drop"] - half_width, ci_high=means["drop"] + half_width
    ).reset_index()
