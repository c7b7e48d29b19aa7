"""A model is a plain module, and each of its options has one name."""

import copy
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
import yaml
from torch import nn

import mvba
from datamodules import DataOptions, SceneDataModule
from mvba import models
from mvba.models import MVBA, Fast
from mvba.nn.binding import Where
from mvba.nn.decoders import BroadcastDecoder
from tests.support import ROOT, TINY

IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


class Gain(nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.factor = factor

    def forward(self, x, alpha):
        return self.factor * x * alpha + 1


class Net(nn.Module):
    def __init__(self, width=2, sharpness=1.0):
        super().__init__()
        self.width = width
        self.layer = nn.Conv2d(3, width, 1)
        self.scale = sharpness  # under another name, so that it cannot be read back

    def forward(self, images):
        masks = (self.scale * self.layer(images)).softmax(1)
        return {"masks": masks, "reconstruction": images * masks[:, :1]}


def saved_after_two_steps(model):
    module = mvba.MVBAModule(model)
    size = module.config.data.image_size
    data = SceneDataModule(DataOptions(image_size=size, batch_size=2, train_scenes=4, val_scenes=2))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", **quiet)
    trainer.fit(module, data)
    trainer.save_checkpoint("own.ckpt")
    return module


@pytest.mark.parametrize("name", models.__all__)
def test_a_model_builds_from_plain_values_and_learns_from_images(name, tiny_vit):
    backbone = {"backbone": str(tiny_vit)} if name in ("Dinosaur", "Photos") else {}
    model = getattr(models, name)(image_size=32, slots=3, **backbone)
    assert model(IMAGES).masks.shape[:2] == (2, 3)
    model.loss(IMAGES)["loss"].backward()
    unreached = [key for key, weight in model.named_parameters() if weight.grad is None]
    assert unreached in ([], ["decoder.4.phase_bias"])  # the loss reads no phase of the output


def test_the_first_weights_follow_torchs_seed_or_the_models_own():
    def weights(torch_seed, **arguments):
        torch.manual_seed(torch_seed)
        return MVBA(image_size=16, **arguments).decoder.mlp[0].weight

    assert weights(0).equal(weights(0, variant="baseline")) and not weights(0).equal(weights(1))
    assert weights(0, seed=5).equal(weights(1, seed=5))


@pytest.mark.slow
def test_the_papers_model_imports_nothing_of_the_suite_and_its_loss_enters_few_files():
    script = """
import sys, torch
from mvba.models import MVBA
model, files = MVBA(image_size=16), set()
sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
model.loss(torch.rand(2, 3, 16, 16))
sys.setprofile(None)
print(*files, *sys.modules, sep="\\n")
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert 3 <= sum(line.startswith(f"{ROOT}/mvba/") for line in lines) <= 6
    assert not [x for x in lines if x.startswith(("mvba.config", "probing", "lightning", "wandb"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        partial(MVBA, "feature", 32, slots=3, width=8, alpha=[1.5, 2.0]),
        partial(MVBA, image_size=32, width=8, enhancement=partial(Gain, factor=3.0)),
        partial(Fast, image_size=32, where=Where, decoder=BroadcastDecoder),
        partial(Net, width=4),
    ],
)
def test_the_checkpoint_of_a_model_built_in_python_loads(build):
    model = build()
    first_weights = copy.deepcopy(model.state_dict())
    module = saved_after_two_steps(model)
    assert any(not x.equal(first_weights[key]) for key, x in model.state_dict().items())
    loaded = mvba.load("own.ckpt", allow_imports=True)
    torch.testing.assert_close(loaded.decompose(IMAGES).masks, module(IMAGES).masks)


@pytest.mark.slow
def test_a_checkpoint_that_lacks_an_argument_is_refused_and_not_built_with_its_default(capsys):
    saved_after_two_steps(Net(sharpness=50.0))
    assert "cannot build this Net again" in capsys.readouterr().err
    with pytest.raises(mvba.InputError, match="does not hold the arguments"):
        mvba.load("own.ckpt", allow_imports=True)
    settings = {"model.architecture.init_args.sharpness": 50.0, "data.test_scenes": 2}
    folder = mvba.evaluate(f"{__file__}:Net", settings, weights="own.ckpt", out="scores")
    assert (folder / "summary.json").exists()


def test_a_predictor_passes_on_the_weights_and_attributes_of_its_model():
    predictor = mvba.load("mvba-full")
    assert predictor.state_dict().keys() == predictor.model.state_dict().keys()
    assert predictor.slot_count == 5 and predictor.encoder is predictor.model.encoder
    assert predictor.train().model.training and not predictor.eval().model.training
    expected = predictor.decompose(IMAGES).masks
    for other in (copy.deepcopy(predictor), pickle.loads(pickle.dumps(predictor))):
        assert other.model is not predictor.model and other.decompose(IMAGES).masks.equal(expected)
    outer = nn.Sequential(predictor)
    outer.load_state_dict(outer.state_dict())


def test_an_argument_is_the_same_option_in_a_file_and_on_the_command_line(cli):
    Path("mine.yaml").write_text(
        "extends: paper\nmodel: {width: 1.6e+1, alpha: [1, 2], dropout: 1e-2}"
    )
    options = ["--config=paper", "--model.width=16", "--model.alpha=1,2", "--model.dropout=1e-2"]
    printed = cli("train", *options, "--print_config").ok().out
    assert cli("train", "--config=mine.yaml", "--print_config").ok().out == printed
    model = yaml.safe_load(printed)["model"]
    assert (model["width"], model["alpha"], model["dropout"]) == (16, [1, 2], 0.01)


@pytest.mark.parametrize(
    ("option", "new_name"),
    [
        ("--experimental.width=8", "model.width"),
        ("--experimental.retries=1", "postprocess.restarts"),
        ("--experimental.smoothing=1", "postprocess.smoothing"),
        ("--experimental.attention=plain", "model.attention"),
        ("--model.architecture.init_args.width=8", "model.width"),
        ("--model.encoder.init_args.width=8", "model.width"),
        ("--model.attention.init_args.slots=3", "model.slots"),
        ("--model.attention.init_args.iterations=3", "model.iterations"),
        ("--model.decoder.init_args.side=8", "data.image_size"),
        ("--model.image_size=8", "data.image_size"),
        ("--model.architecture=mvba", "fast"),
        ("--config=slot_attention", "fast_without_priors"),
    ],
)
def test_another_spelling_is_refused_and_leads_to_the_one_name(option, new_name, cli):
    cli("train", *TINY, option, "--out=run").refused(f"did you mean {new_name}?")
    assert not Path("run").exists()


def test_a_users_class_takes_its_arguments_as_init_args(cli):
    done = cli("train", f"--model.architecture={__file__}:Net", "--model.width=3")
    done.refused("did you mean model.architecture.init_args.width?")
