"""The controls of docs/findings.md differ from `full` in just the way that they claim."""

import pytest
import torch

import mvba
from mvba.building.build import build_predictor
from mvba.config.files import read_settings
from mvba.config.reading import build
from mvba.nn.binding import Alpha, Amplifier, PowerLaw
from mvba.study.design import expand
from mvba.study.options import StudyConfig


def study(name):
    return expand(build(read_settings(name, StudyConfig), kind=StudyConfig))


@pytest.fixture(scope="module")
def arms():
    cells = [cell for cell in study("controls")[0] if cell.config.seed == 100]
    return {cell.arm: build_predictor(cell.config).eval() for cell in cells}


@pytest.mark.parametrize("name", ["power_law", "controls", "power_law_textured", "power_law_plain"])
def test_a_shipped_study_sets_full_against_others_on_fresh_seeds(name):
    cells, plan = study(name)
    assert plan.metric == "paper_mse" and {b for _, b in plan.contrasts} == {"full"}
    for arm in {"full", "full_fixed"}:
        own = [cell.config for cell in cells if cell.arm == arm]
        assert [(c.model.variant, c.seed) for c in own] == [(arm, s) for s in range(100, 108)]


@pytest.mark.slow
def test_the_controls_match_full_in_size_and_first_alpha(arms):
    size = {arm: sum(p.numel() for p in model.parameters()) for arm, model in arms.items()}
    assert size["wide"] == pytest.approx(size["full"], rel=0.002)
    assert size["gain"] == size["below_one"] == size["full"]
    images = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    assert (arms["constant"].decompose(images).alpha_what == 1.6).all()
    for arm in ("full", "below_one", "gain"):
        assert arms[arm].decompose(images).alpha_what.mean() == pytest.approx(1.6, abs=0.2)


def test_alpha_reaches_both_of_its_bounds():
    alpha = Alpha(4, alpha_min=0.25)
    ends = []
    for bias in (-50, 50):
        torch.nn.init.constant_(alpha.mlp[2].bias, bias)
        ends.append(alpha(torch.zeros(1, 1, 4)).item())
    assert ends == pytest.approx([0.25, 3])


def test_a_gain_scales_the_signal_and_keeps_its_shape():
    torch.manual_seed(0)
    features = torch.randn(2, 9, 5)
    (gain, weights) = torch.rand(2, 2, 3, 9)
    alpha = 1 + torch.rand(2, 3)
    signal = gain[..., None] * features[:, None]
    expected = alpha[..., None, None] * signal / signal.abs().mean((2, 3), keepdim=True)
    amplifier = Amplifier(PowerLaw(), alpha)
    torch.testing.assert_close(amplifier(signal), expected)
    pooled = (weights[..., None] * expected).sum(2)
    torch.testing.assert_close(amplifier.pool(features, gain, weights), pooled)


@pytest.mark.parametrize("control", [{"alpha": 1.6}, {"alpha_min": 0.25}, {"alpha_as": "gain"}])
@pytest.mark.slow
def test_each_control_keeps_the_contract(control):
    mvba.check_contract({"model": control, "data.image_size": 16})
