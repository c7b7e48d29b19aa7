import math

import numpy as np
import pytest
import torch
from scipy.stats import ortho_group
from sklearn.linear_model import LogisticRegression

from datamodules import InputError
from datamodules.synthetic.stimuli import Canvas, single_objects
from probing import measure_binding
from probing.measures import interaction
from probing.measures.arrays import balanced_design
from probing.measures.holm import holm
from probing.measures.logistic import fit_logistic
from tests.support import planted


def is_bound(x, labels, seed):
    """The verdict without the probes, which it does not use; the next test ties the two."""
    design = balanced_design(labels, seed)
    basis = interaction.additive_basis(design.codes)
    return interaction.interaction_p(torch.tensor(x)[design.rows], basis, 0, 1999, seed) <= 0.05


@pytest.mark.slow
def test_the_verdict_is_that_of_the_interaction_test():
    cases = [planted(seed, 1, 0.06, dim=8) for seed in range(8)]
    verdicts = [measure_binding(*case).bound for case in cases]
    assert verdicts == [is_bound(*case, 0) for case in cases]
    assert set(verdicts) == {True, False}


@pytest.mark.parametrize("noise", [0.01, 1, 10])
@pytest.mark.slow
def test_false_alarms_and_power_on_planted_codes(noise):
    assert sum(is_bound(*planted(seed, noise, 0), seed) for seed in range(100)) <= 10
    assert sum(is_bound(*planted(seed, noise, noise / 3), seed) for seed in range(100)) >= 90


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_rounding_is_not_taken_for_binding_where_there_is_no_noise(dtype):
    for seed in range(5):
        x, labels = planted(seed, 0, 0)
        found = measure_binding((x + 10).astype(dtype), labels)
        assert not found.bound and found.conjunction_share == pytest.approx(0, abs=1e-4)
    assert measure_binding(*planted(0, 0, 0.01)).bound


@pytest.mark.slow
def test_mean_rgb_of_real_stimuli_is_not_bound():
    alarms = 0
    for seed in range(40):
        images, labels = single_objects(Canvas(side=32, seed=seed), ["colour", "shape"], 288)
        alarms += is_bound(np.array([images[i].mean((0, 1)) for i in range(288)]), labels, seed)
    assert alarms <= 4


@pytest.mark.parametrize("noise", [0.1, 2])
def test_the_share_is_unbiased_and_its_interval_covers(noise):
    clean, labels = planted(0, 0, 0.7)
    means = clean[::45].reshape(4, 3, -1) - clean.mean(0)
    joint = means - means.mean(0) - means.mean(1, keepdims=True)
    truth = np.square(joint).sum() / np.square(means).sum()
    design = balanced_design(labels, 0)
    basis = interaction.additive_basis(design.codes)
    draws = np.random.RandomState(1)
    noisy = [
        torch.tensor(clean + noise * draws.randn(*clean.shape))[design.rows] for _ in range(100)
    ]
    share, low, high = np.array([interaction.conjunction_share(x, basis, 0) for x in noisy]).T
    assert share.mean() == pytest.approx(truth, abs=0.003)
    assert 0.88 <= ((low <= truth) & (truth <= high)).mean() < 1


@pytest.mark.parametrize("dim", [24, 300])
@pytest.mark.slow
def test_scores_do_not_change_under_rotation_shift_or_scale(dim):
    x, labels = planted(0, 2, 0.5, per_class=18, dim=dim)
    moved = 1e-3 * x @ ortho_group.rvs(dim, random_state=0) + 5
    first, second = (vars(measure_binding(v, labels, surrogates=1, mlp=True)) for v in (x, moved))
    for key, value in first.items():
        assert second[key] == pytest.approx(value, abs=0.03 if "mlp" in key else 1e-3), key


def test_the_linear_probe_is_scikit_learns():
    x, labels = planted(0, 3, 0)
    theirs = LogisticRegression(C=1 / (0.01 * len(x)), tol=1e-10, max_iter=5000).fit(
        x, labels["colour"]
    )
    ours = fit_logistic(torch.tensor(x), torch.tensor(labels["colour"]), 0.01)
    assert ours.weights.numpy() == pytest.approx(theirs.coef_, abs=1e-4)


@pytest.mark.slow
def test_conjunctive_codes_stand_out_from_additive_ones():
    additive = measure_binding(*planted(0, 0.5, 0), surrogates=5)
    joint = measure_binding(*planted(0, 2.5, 1, effect=0), surrogates=5, mlp=True)
    assert additive.at_ceiling and not additive.paper_rule
    assert additive.rank_matched < 2 * additive.null_high
    assert len(additive.angles) == 5  # (4 - 1) + (3 - 1)
    assert joint.bound and joint.paper_rule and joint.conjunction_share > 0.4
    assert 0 < joint.delta_low < joint.delta_accuracy < joint.delta_high
    assert joint.mlp_delta_low > 0 and joint.delta_log_loss > 0


def test_features_without_signal_are_flagged():
    x, labels = planted(0, 1, 0, effect=0)
    for found in (measure_binding(x, labels), measure_binding(0 * x + 3, labels)):
        assert found.near_chance and not found.bound and math.isnan(found.conjunction_share)


def test_correlated_labels_are_balanced_and_not_taken_for_binding():
    x, labels = planted(0, 0.5, 0)
    kept = (labels["colour"] == labels["shape"]) | (np.arange(len(x)) % 45 < 10)
    found = measure_binding(
        torch.tensor(x[kept]), {k: list(map(str, v[kept])) for k, v in labels.items()}
    )
    assert (found.images, found.dropped, found.bound) == (120, 105, False)


def test_three_concepts():
    x, labels = planted(0, 0.5, 0, per_class=20)
    size = np.arange(len(x)) % 2
    assert not measure_binding(x + size[:, None], labels | {"size": size}).bound
    assert measure_binding(x * (1 + size[:, None]), labels | {"size": size}).bound


def test_bad_input_is_named():
    x, labels = planted(0, 1, 0)
    for features, concepts, message in [
        (np.where(x > 4, np.nan, x), labels, "NaN"),
        (x[1:], labels, "539 rows, but there are 540 labels"),
        (x, labels | {"shape": [1] * 540}, "'shape' has only one class"),
        (x[45:], {k: v[45:] for k, v in labels.items()}, "colour=0, shape=0 is missing"),
        (x, {"colour": labels["colour"]}, "two or more"),
    ]:
        with pytest.raises(InputError, match=message):
            measure_binding(features, concepts)


def test_holm_on_a_worked_example():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
