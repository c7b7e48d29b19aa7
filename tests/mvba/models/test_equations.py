"""The folded and factored forms against the plain equations, in value and gradient."""

import pytest
import torch

import mvba
from mvba.losses.reconstruction import sample_pixels
from mvba.models import MVBA
from mvba.nn.binding import Enhancer, PowerLaw
from mvba.nn.variants import VARIANTS
from mvba.optim import StackedMatrices
from tests import plain


def model_of(recipe, **settings):
    torch.manual_seed(0)
    small = {"data.image_size": 16, **{key.replace("__", "."): v for key, v in settings.items()}}
    return mvba.MVBAModule(small, recipe).model.eval()


def assert_same(ours, theirs, inputs, tolerance):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    weights = torch.rand_like(ours)
    a, b = (torch.autograd.grad(x, inputs, weights, materialize_grads=True) for x in (ours, theirs))
    largest = max(gradient.norm() for gradient in b)
    for mine, reference in zip(a, b, strict=True):
        assert (mine - reference).norm() <= tolerance * (reference.norm() + 1e-3 * largest)


@pytest.mark.parametrize(
    ("recipe", "variant"), [*(("paper", name) for name in VARIANTS), ("release", "full")]
)
def test_the_paper_recipe_equals_its_equations(recipe, variant):
    model = model_of(recipe, model__variant=variant)
    images = torch.rand(3, 3, 16, 16)
    ours = model.loss(images)["loss"]
    assert_same(
        ours, plain.plain_loss(model, model.prepare(images)), list(model.parameters()), 2e-3
    )


@pytest.mark.parametrize("recipe", ["paper", "fast_without_priors"])
def test_attention_equals_its_equations(recipe):
    stage = model_of(recipe).slot_attention.double()
    features = torch.randn(2, stage.key.in_features, 5, 5, dtype=torch.float64, requires_grad=True)
    theirs = plain.slot_attention(stage, features.flatten(2).mT)[0]
    assert_same(stage(features)[0], theirs, [features, *stage.parameters()], 1e-9)


def test_the_decoder_gives_the_same_without_gradients():
    decoder = model_of("fast").decoder
    slots = torch.randn(3, 5, 64)
    maps = torch.rand(3, 5, 8, 8)
    with torch.no_grad():
        quick = decoder(slots, maps)
    torch.testing.assert_close(quick, decoder(slots, maps), rtol=1e-4, atol=1e-4)


def test_stacked_muon_equals_one_matrix_at_a_time():
    torch.manual_seed(0)
    updates = [torch.randn(*s) for s in [(16, 40), (40, 16), (20, 20), (32, 4, 3, 3), (64, 17)]]
    for update, found in zip(updates, StackedMatrices(updates)(updates, 0.1), strict=True):
        x = update.flatten(1).double()
        u, values, v = torch.linalg.svd(x / x.norm(), full_matrices=False)
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        expected = -0.1 * max(1, len(x) / x.shape[1]) ** 0.5 * (u * values) @ v
        torch.testing.assert_close(found, expected.float().view_as(update), atol=1e-4, rtol=1e-3)


def test_the_factored_power_law_with_zeros_among_the_features(monkeypatch):
    monkeypatch.setattr("mvba.nn.power_sums._CPU_CACHE_FLOATS", 1)
    torch.manual_seed(0)
    features = (torch.randn(3, 20, 6) * (torch.rand(3, 20, 6) > 0.2)).requires_grad_()
    alpha, gain, weights = (
        x.requires_grad_() for x in (1 + 2 * torch.rand(3, 4), *(0.1 + torch.rand(2, 3, 4, 20)))
    )
    theirs = [
        (plain.enhance(gain[:, k, :, None] * features, alpha[:, k]) * weights[:, k, :, None]).sum(1)
        for k in range(4)
    ]
    ours = Enhancer(PowerLaw(), alpha).pool(features, gain, weights)
    assert_same(ours, torch.stack(theirs, 1), [features, alpha, gain, weights], 1e-4)


def test_sampled_pixels_keep_the_mean_unbiased():
    torch.manual_seed(0)
    image = torch.zeros(1, 3, 16, 16)
    image[..., 3:9, 4:7] = 1
    pixels, weights = sample_pixels(image.expand(2000, -1, -1, -1), torch.rand(2000, 32), 0.7)
    values = image[0, 0].flatten()[pixels]
    assert values.mean() > 2 * image.mean()
    assert (values * weights).mean().item() == pytest.approx(image.mean().item(), rel=0.02)


@pytest.mark.parametrize("recipe", ["fast", "paper"])
@pytest.mark.slow
def test_a_step_compiles_as_one_graph(recipe):
    model = model_of(recipe)
    images = torch.rand(2, 3, 16, 16)
    arguments = [
        images,
        torch.tensor(150),
        *([model.random_numbers(2)] if recipe == "fast" else []),
    ]
    compiled = torch.compile(model.loss, fullgraph=True, backend="eager", dynamic=False)
    plain_loss = model.loss(*arguments)["loss"]
    assert_same(compiled(*arguments)["loss"], plain_loss, list(model.parameters()), 1e-3)


def test_the_weighted_mean_changes_the_update_and_no_first_weight():
    summing, averaging = (
        MVBA(image_size=16, as_released=True, weighted_mean=x, seed=0).slot_attention.eval()
        for x in (False, True)
    )
    torch.testing.assert_close(averaging.state_dict(), summing.state_dict(), rtol=0, atol=0)

    # Each cell twice: a weighted mean stays as it was, and a weighted sum doubles.
    features = torch.randn(2, 72, 3, 3)
    twice = features.repeat(1, 1, 2, 1)
    torch.testing.assert_close(averaging(twice)[0], averaging(features)[0], atol=1e-4, rtol=0)
    assert (summing(twice)[0] - summing(features)[0]).abs().max() > 0.1
