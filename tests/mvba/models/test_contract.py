import runpy
from pathlib import Path

import pytest
import torch

import mvba
from mvba.nn.variants import VARIANTS
from tests.support import ROOT


@pytest.mark.parametrize("recipe", ["fast", "paper"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_every_variant_keeps_the_contract(variant, recipe):
    mvba.check_contract({"model.variant": variant, "data.image_size": 16}, recipe)


@pytest.mark.slow
def test_the_release_has_the_papers_size_and_first_weights():
    mvba.check_contract({"data.image_size": 16}, "release")
    model = mvba.MVBAModule(config="release").model
    assert round(sum(p.numel() for p in model.parameters()), -4) == 1_800_000
    recurrent = model.slot_attention.update.gru.weight_hh
    torch.testing.assert_close(recurrent.T @ recurrent, torch.eye(128), atol=1e-4, rtol=0)
    assert model.encoder.convs[3].weight.std().item() == pytest.approx((2 / 1152) ** 0.5, rel=0.02)
    assert not model.slot_attention.query.bias.any()
    table1 = mvba.MVBAModule(config="table1")
    assert table1.hparams == mvba.MVBAModule(config="release").hparams
    assert table1.config.trainer.max_steps == 25_000


@pytest.mark.parametrize(
    "prior",
    [
        {"model.seeding": False},
        {"model.locality": 0},
        {"model.rivalry": False},
        {"model.attention": "plain", "model.decoder": "broadcast"},
    ],
)
@pytest.mark.slow
def test_each_prior_can_be_switched_off(prior):
    mvba.check_contract(prior | {"data.image_size": 16})
    images = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    usual = mvba.MVBAModule()(images).attention
    without = mvba.MVBAModule(prior)(images).attention
    assert (usual - without).abs().max() > 0.01


@pytest.mark.slow
def test_the_example_stages_keep_the_contract(capsys):
    runpy.run_path(str(ROOT / "examples/my_stages.py"), run_name="__main__")
    assert capsys.readouterr().out.count("keeps the contract") == 3


@pytest.mark.parametrize(
    ("stage", "body", "message"),
    [
        ("enhancement", "x + 0 * self.unused", "gets no gradient"),
        ("enhancement", "(x - x.mean(0)) * alpha * self.unused", "other images"),
        ("enhancement", "x.log() * alpha * self.unused", "not finite"),
        ("where", "2 * rest[0]", "no sum to 1"),
    ],
)
def test_the_contract_catches_a_faulty_stage(stage, body, message):
    Path("idea.py").write_text(
        "import torch\nclass Faulty(torch.nn.Module):\n"
        "    def __init__(self, **sizes):\n        super().__init__()\n"
        "        self.unused = torch.nn.Parameter(torch.ones(1))\n"
        f"    def forward(self, x, alpha, *rest):\n        return {body}\n"
    )
    with pytest.raises(AssertionError, match=message):
        mvba.check_contract({f"model.{stage}": "idea.py:Faulty", "data.image_size": 16})


@pytest.mark.slow
def test_variants_start_from_the_same_weights_in_shared_stages():
    def weights(variant, seed):
        return mvba.MVBAModule({"model.variant": variant, "seed": seed}).model.state_dict()

    first = {}
    for variant in VARIANTS:
        for key, value in weights(variant, 1).items():
            assert torch.equal(first.setdefault(key, value), value), key
    key = "decoder.slot.weight"
    assert not torch.equal(first[key], weights("full", 2)[key])


@pytest.mark.slow
def test_decompose_takes_any_size_and_number(trained):
    model = mvba.load(trained)
    images = torch.rand(5, 3, 30, 50)
    whole = model.decompose(images)
    assert not model.training and whole.masks.shape == (5, 3, 30, 50)
    assert 0 <= whole.reconstruction.min() <= whole.reconstruction.max() <= 1
    torch.testing.assert_close(whole.masks.sum(1), torch.ones(5, 30, 50))
    model.chunk_size = 1
    torch.testing.assert_close(model.decompose(images).masks, whole.masks, atol=1e-4, rtol=0)
    with pytest.raises(mvba.InputError, match="divide 8-bit"):
        model.decompose(255 * images)


@pytest.mark.slow
def test_decompose_takes_fewer_images_at_once_when_memory_runs_out(trained):
    model = mvba.load(trained)
    images = torch.rand(7, 3, 16, 16)
    whole = model.decompose(images)

    def limit_memory(_encoder, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    model.encoder.register_forward_pre_hook(limit_memory)
    torch.testing.assert_close(model.decompose(images).masks, whole.masks, atol=1e-4, rtol=0)
    assert model.chunk_size == 1
