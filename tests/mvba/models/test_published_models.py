"""Slot Attention and DINOSAUR, against their published sizes and equations."""

import pandas as pd
import pytest
import torch

import mvba
from mvba.nn.gaussian_slot_attention import GaussianSlotAttention
from tests.support import SMALL_PROBE_FLAGS, TINY_RUN, assert_same_run, read


def test_slot_attention_has_the_authors_size():
    """Their model for CLEVR is counted here layer by layer, as Keras counts it."""
    convolution = 5 * 5 * 64 * 64 + 64
    dense = 64 * 64 + 64
    position = 4 * 64 + 64
    norm = 2 * 64
    encoder = (5 * 5 * 3 * 64 + 64) + 3 * convolution + position + norm + 2 * dense
    mlp = (64 * 128 + 128) + (128 * 64 + 64)
    attention = 3 * norm + 2 * 64 + 3 * 64 * 64 + 6 * dense + mlp
    decoder = position + 5 * convolution + (3 * 3 * 64 * 4 + 4)
    model = mvba.MVBAModule({"data.image_size": 128}, "slot_attention_published").model
    assert sum(p.numel() for p in model.parameters()) == encoder + attention + decoder


def test_the_attention_equals_a_loop_over_slots():
    torch.manual_seed(0)
    module = GaussianSlotAttention(6, 8, slots=3, iterations=2, mlp_width=5).eval()
    inputs = torch.randn(10, 6)
    keys = module.key(module.input_norm(inputs))
    values = module.value(module.input_norm(inputs))
    slots = list(module.mean + module.log_std.exp() * module.evaluation_noise)
    for _ in range(2):
        scores = [(keys @ module.query(module.slot_norm(slot)) / 8**0.5).exp() for slot in slots]
        shares = [score / sum(scores) for score in scores]
        means = [share @ values / share.sum() for share in shares]
        slots = [module.gru(mean, slot) for mean, slot in zip(means, slots, strict=True)]
        slots = [slot + module.mlp(slot[None])[0] for slot in slots]
    torch.testing.assert_close(module(inputs[None])[0][0], torch.stack(slots))


def test_learned_slots_get_the_gradient_of_the_last_round_alone():
    torch.manual_seed(0)
    module = GaussianSlotAttention(6, 8, slots=3, iterations=3, mlp_width=5, learned_slots=True)
    inputs = torch.randn(1, 10, 6)
    slots, _ = module(inputs)
    (gradient,) = torch.autograd.grad(slots.square().sum(), module.mean)

    module.iterations = 2
    module.mean.data = module(inputs)[0][0].detach()
    module.iterations = 1
    last_round, _ = module(inputs)
    torch.testing.assert_close(last_round, slots)
    torch.testing.assert_close(
        torch.autograd.grad(last_round.square().sum(), module.mean)[0], gradient
    )


@pytest.fixture(params=["slot_attention_published", "dinosaur"])
def small(request, tiny_vit):
    """A published config, and the settings that make it small."""
    if request.param == "dinosaur":
        settings = {"model.backbone": str(tiny_vit), "data.image_size": 32}
        return request.param, settings | {"model.decoder_width": 16}
    return request.param, {"data.image_size": 16, "model.width": 8}


@pytest.mark.slow
def test_it_keeps_the_contract_and_decodes_its_slots(small):
    config, settings = small
    mvba.check_contract(settings, config)
    model = mvba.MVBAModule(settings, config).predictor
    out = model.decompose(torch.rand(2, 3, 20, 30), slots=9)
    assert out.masks.shape == (2, 9, 20, 30)
    torch.testing.assert_close(model.decode(out).masks, out.masks)


@pytest.mark.slow
def test_it_learns_resumes_and_is_probed(small, cli, crash_at):
    config, settings = small
    given = [f"--config={config}", *TINY_RUN, *(f"--{key}={x}" for key, x in settings.items())]
    given += ["--trainer.max_steps=30", "--optimizer.lr=0.005", "--trainer.validate_every=30"]
    cli("train", *given, "--out=whole").ok()
    losses = pd.read_csv("whole/metrics.csv")["train/loss"]
    assert losses.iloc[-1] < 0.7 * losses.iloc[0]
    assert "fg_ari" in read("whole/evaluation/summary.json")
    crash_at(16, *given)
    cli("train", "--resume=run").ok()
    assert_same_run("run", "whole")
    cli("probe", "--backbone=run", *SMALL_PROBE_FLAGS, "--untrained=true", "--out=p").ok()
    assert "slots" in set(pd.read_csv("p/layers.csv")["layer"])
