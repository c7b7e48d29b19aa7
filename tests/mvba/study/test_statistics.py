import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from mvba.study import statistics
from mvba.study.analysis import _seed_rows
from mvba.study.options import Plan
from mvba.study.synergy import synergy_table


def test_both_levels_are_scipys():
    a, b = 5 + np.random.RandomState(0).randn(2, 400) + [[0.2], [0]]
    theirs = stats.ttest_rel(a, b)
    image = statistics.by_image(a, b, True)
    seed = statistics.by_seed(a, b, True, 5, 1)
    interval = 100 * np.array(theirs.confidence_interval()) / a.mean()
    for row in (image, seed):
        assert (row["t"], row["p"]) == pytest.approx((theirs.statistic, theirs.pvalue))
    assert [seed["ci_low"], seed["ci_high"]] == pytest.approx(interval)
    assert [image["ci_low"], image["ci_high"]] == pytest.approx(interval, abs=0.4)
    assert image["shapiro_p"] == pytest.approx(stats.shapiro(a - b).pvalue)
    assert statistics.by_image(a, b, False)["improvement_percent"] == -image["improvement_percent"]


def test_sample_sizes_match_cohens_table():
    assert [statistics.seeds_needed(d, 0.05) for d in (0.2, 0.5, 0.8)] == [199, 34, 15]


@pytest.mark.parametrize(
    ("a", "b", "note", "p"),
    [
        ([1, 2, 3], [1, 2, 3], "identical", 1),
        ([0, 0, 0], [0, 0, 0], "identical", 1),
        ([0.3, 0.6, 0.9], [0.2, 0.5, 0.8], "constant", 0),
        ([0, 0, 0], [1, 1, 1], "mean is 0", 0),
        ([1, 2, math.inf], [1, 2, math.inf], "1 infinite", 1),
        ([math.inf] * 3, [1, 2, 3], "too few", 1),
    ],
)
def test_degenerate_scores_give_a_stated_result(a, b, note, p):
    a = np.array(a, float)
    b = np.array(b, float)
    for row in (statistics.by_image(a, b, True), statistics.by_seed(a, b, True, 5, 3)):
        assert note in row["note"] and row["p"] == p
        assert not any(isinstance(value, float) and math.isnan(value) for value in row.values())


def simulate(seed, effect=0.0, noise=0.02):
    """The planned rows of a study in which `full_fixed` alone is worse by `effect`."""
    arms = ["full_fixed", "spatial", "feature", "full"]
    draws = np.random.RandomState(seed)
    scores = 1 + 0.1 * draws.randn(6) + noise * draws.randn(4, 6) + [[effect], [0], [0], [0]]
    table = pd.DataFrame(
        {"arm": np.repeat(arms, 6), "seed": list(range(6)) * 4, "mse": scores.ravel()}
    )
    plan = Plan(arms, [(arm, "full") for arm in arms[:3]])
    return _seed_rows(table, "mse", plan.contrasts, plan, primary=True)


@pytest.mark.slow
def test_false_alarms_and_power_in_simulated_studies():
    null = [simulate(seed) for seed in range(400)]
    assert np.mean([any(row["p_holm"] <= 0.05 for row in rows) for rows in null]) <= 0.07
    stated = math.sqrt(
        np.mean([(r[0]["detectable_percent"] * r[0]["mean_a"] / 100) ** 2 for r in null])
    )
    found = [simulate(seed, stated)[0]["verdict"].startswith("better") for seed in range(400, 800)]
    assert np.mean(found) == pytest.approx(0.8, abs=0.06)


def test_equivalent_is_told_from_inconclusive():
    assert simulate(0, noise=0.002)[0]["verdict"] == "equivalent"
    assert simulate(0, noise=0.2)[0]["verdict"] == "inconclusive"
    assert simulate(0, 0.02, 0.002)[0]["verdict"] == "better, but within the margin"
    assert simulate(0, -0.2, 0.002)[0]["verdict"] == "worse"


@pytest.mark.parametrize("planted", [0.0, 0.2])
def test_synergy_is_the_planted_interaction_of_the_two_streams(planted):
    random = np.random.default_rng(0)
    levels = {"baseline": 1.2, "spatial": 1.0, "feature": 0.9, "full": 0.7 - planted}
    means = pd.DataFrame({arm: x + random.normal(0, 0.01, 6) for arm, x in levels.items()})
    seeds = means.rename_axis("seed").reset_index().melt("seed", var_name="arm", value_name="mse")
    (row,) = synergy_table(seeds, "mse", lower_is_better=True).itertuples()
    oracle = stats.ttest_1samp(means.eval("spatial + feature - baseline - full"), 0)
    assert (row.ci_low, row.ci_high, row.p) == pytest.approx(
        (*oracle.confidence_interval(), oracle.pvalue)
    )
    assert (row.synergy, row.sum_of_gains) == pytest.approx((planted, 0.5), abs=0.03)
    assert synergy_table(seeds.query("arm != 'spatial'"), "mse", lower_is_better=True) is None
