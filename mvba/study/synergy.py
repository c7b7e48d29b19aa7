"""The MVBA paper's "synergy": do WHERE and WHAT together gain more than the sum of their gains?"""

import pandas as pd

from mvba.study import statistics
from mvba.study.ablation import FACTORIAL_ARMS


def synergy_table(seeds: pd.DataFrame, metric: str, lower_is_better: bool) -> pd.DataFrame | None:
    """Tests the interaction of the two streams, paired by seed. It is exploratory.

    Gains are over the baseline, in the metric's own units. Returns None unless at least two seeds
    have all four arms.
    """
    means = seeds.dropna(subset="seed").pivot(index="seed", columns="arm", values=metric)
    means = means.reindex(columns=FACTORIAL_ARMS).dropna()
    if len(means) < 2:
        return None

    neither, where, what, both = (means[arm].to_numpy(float) for arm in FACTORIAL_ARMS)
    if_additive = where + what - neither
    test = statistics.by_seed(if_additive, both, lower_is_better, margin=1, family=1)
    sign = -1 if lower_is_better else 1
    row = {
        "metric": metric,
        "seeds": len(means),
        "gain_together": sign * (both - neither).mean(),
        "sum_of_gains": sign * (if_additive - neither).mean(),
        "synergy": test["gain"],
        "ci_low": test["gain_low"],
        "ci_high": test["gain_high"],
        "p": test["p"],
    }
    return pd.DataFrame([row])
