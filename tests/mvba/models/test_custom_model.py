"""A user's own model, through every tool."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Trainer
from PIL import Image
from sklearn.metrics import adjusted_rand_score
from torch import nn

import mvba
from datamodules import DataOptions, SceneDataModule
from tests.support import FIXTURES, SMALL_PROBE_FLAGS, assert_same_run, read

SMALL = {"data.image_size": 16, "data.train_scenes": 20, "data.val_scenes": 4}
SMALL |= {"data.test_scenes": 7, "data.batch_size": 4}
DATA = [f"--{key}={value}" for key, value in SMALL.items()]
TRAIN = [*DATA, "--trainer.max_steps=6", "--trainer.checkpoint_every=3", "--trainer.log_every=2"]
SEGMENTATION = {"ari", "fg_ari", "miou", "mbo", "count_accuracy"}


@pytest.fixture(autouse=True)
def custom_file(own_folders):
    shutil.copy(FIXTURES / "custom_models.py", "mine.py")


def scenes():
    return SceneDataModule(DataOptions(image_size=16)).batch("test", range(7))


class ByColour(nn.Module):
    """It has no weights, and its labels are colours as numbers."""

    def forward(self, images):
        red, green, blue = (255 * images).round().long().unbind(1)
        return {"masks": 65536 * red + 256 * green + blue}


@pytest.mark.parametrize("name", ["Net", "OwnLoss"])
@pytest.mark.slow
def test_it_trains_and_resumes_exactly(name, cli, crash_at, monkeypatch):
    given = [f"--model.architecture=mine.py:{name}", "--model.architecture.init_args.width=6"]
    cli("train", "--config", FIXTURES / "tiny.yaml", *given, "--out=whole").ok()
    crash_at(5, *given)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli("train", "--resume=../run").ok()
    assert_same_run("../run", "../whole")

    cli("evaluate", "../run", "--out=e").refused("mine.py", "--allow_imports")
    cli("evaluate", "../run", "--out=e", "--allow_imports").ok()
    assert read("e/summary.json") == read("../run/evaluation/summary.json")
    assert ("mse" in read("e/summary.json")) == (name == "Net")
    rows = pd.read_csv("../run/metrics.csv")
    if name == "OwnLoss":
        np.testing.assert_allclose(rows["train/loss"], rows["train/a"] + rows["train/b"], rtol=1e-5)
    assert rows["val/loss"].notna().sum() == 2
    assert mvba.load("../run", allow_imports=True).net.encoder.out_channels == 6


@pytest.mark.slow
def test_its_scores_are_those_of_its_own_outputs(cli):
    cli("train", *TRAIN, "--model.architecture=mine.py:Net", "--out=run").ok()
    model = mvba.load("run", allow_imports=True)
    torch.save({"epoch": 3, "model": model.net.state_dict()}, "net.pt")
    cli("evaluate", "mine.py:Net", "--weights=net.pt", *DATA, "--shifts=all", "--out=e").ok()
    assert read("e/summary.json") == read("run/evaluation/summary.json")
    assert "more_objects" in set(pd.read_csv("e/shifts.csv")["shift"])

    batch = scenes()
    out = model.decompose(batch.images)
    assert out.masks.shape == (7, 4, 16, 16) and out.slots.shape == (7, 4, 8)
    errors = (out.reconstruction - batch.images).square().mean((1, 2, 3))
    assert pd.read_csv("e/per_image.csv")["mse"].tolist() == pytest.approx(errors.tolist(), 1e-4)

    Image.new("RGB", (30, 20), "red").save("a.png")
    cli("predict", "mine.py:Net", "a.png", "--weights=net.pt", "--out=p").ok()
    assert Image.open("p/a_segments.png").size == (30, 20)
    cli("probe", "--backbone=mine.py:Net", "--weights=net.pt", *SMALL_PROBE_FLAGS, "--out=q").ok()
    assert {"encoder", "slots"} <= set(pd.read_csv("q/layers.csv")["layer"])
    cli("compare", "run", "e", "--out=c").ok()
    cli("evaluate", "mine.py:OwnLoss", "--weights=net.pt", "--out=e").refused("do not fit")


def test_labels_of_any_numbers_get_the_scores_that_apply():
    folder = mvba.evaluate(ByColour(), SMALL, out="e")
    assert read(folder / "summary.json").keys() == SEGMENTATION
    batch = scenes()
    labels = ByColour()(batch.images)["masks"]
    pairs = zip(batch.masks.flatten(1), labels.flatten(1), strict=True)
    expected = [adjusted_rand_score(*pair) for pair in pairs]
    assert pd.read_csv(folder / "per_image.csv")["ari"].tolist() == pytest.approx(expected)
    assert "colour regions" in (folder / "report.html").read_text()


def test_more_labels_than_masks_are_all_scored():
    class EachPixel(nn.Module):
        def forward(self, images):
            return mvba.Decomposition(
                masks=torch.arange(256).view(1, 16, 16).expand(len(images), -1, -1)
            )

    scores = pd.read_csv(mvba.evaluate(EachPixel(), SMALL, out="e") / "per_image.csv")
    expected = mvba.score_masks(EachPixel()(scenes().images).masks, scenes().masks)
    pd.testing.assert_frame_equal(scores[expected.columns], expected.reset_index(drop=True))


@pytest.mark.slow
def test_evaluate_leaves_a_module_as_it_was_and_repeats():
    module = mvba.MVBAModule({"model.architecture": "mine.py:Net"})
    net = module.model.net.train()
    before = copy.deepcopy(net.state_dict())
    first, second = (read(mvba.evaluate(net, SMALL, out=out) / "summary.json") for out in "ab")
    assert first == second and net.training
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
def test_a_class_from_python_trains_under_your_own_trainer():
    class Local(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 3, 1)

        def forward(self, images):
            return {"masks": self.conv(images).softmax(1), "reconstruction": self.conv(images)}

    module = mvba.MVBAModule({"model.architecture": Local, "data.image_size": 16})
    mvba.check_contract({"model.architecture": Local})
    data = SceneDataModule(DataOptions(image_size=16, train_scenes=64, test_scenes=8))
    trainer = Trainer(max_steps=100, logger=False, enable_checkpointing=False, limit_val_batches=0)
    (before,) = trainer.test(module, data, verbose=False)
    trainer.fit(module, data)
    assert trainer.test(module, data, verbose=False)[0]["test/loss"] < 0.8 * before["test/loss"]


@pytest.mark.slow
def test_a_study_sets_it_against_our_models(cli, cells_in_process):
    Path("study.yaml").write_text(
        "study:\n  arms:\n    full:\n    mine: {model.architecture: 'mine.py:OwnLoss'}\n"
    )
    cli("study", "--config=study.yaml", *TRAIN, "--seeds=2", "--jobs=2", "--out=s").ok()
    planned = pd.read_csv("s/comparisons.csv").query("planned")
    assert planned[["metric", "a", "b", "n"]].to_numpy().tolist() == [["fg_ari", "full", "mine", 2]]
    cli("compare", *sorted(Path("s/cells").iterdir()), "--out=c").ok()
    assert pd.read_csv("c/seeds.csv")["arm"].tolist() == [
        "full",
        "full",
        "mine.OwnLoss",
        "mine.OwnLoss",
    ]


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("Net", '"masks": masks', '"alpha": masks', "no `masks`"),
        ("Net", '"masks": masks', '"masks": masks.log()', "sum to 1"),
        ("Net", '"masks": masks', '"masks": masks.permute(0, 2, 3, 1)', "sum to 1"),
        ("Net", '"masks": masks', '"masks": masks[:, 0]', "float32 tensor of shape (3, 8, 8)"),
        ("Net", '"masks": masks', '"masks": masks[:1]', "for 3 images"),
        ("Net", '"masks": masks', '"masks": masks / 0 * 0', "not finite"),
        ("Net", '"slots": slots', '"slots": slots.mT', "`slots`"),
        ("Net", ": rebuilt}", ": rebuilt[:, :1]}", "`reconstruction`"),
        ("Net", ', "reconstruction": rebuilt}', "}", "neither a `loss` nor"),
        ("Net", "self.encoder(images)", "self.encoder(images[:, 0])", "fails in `forward`"),
        ("Net", "width: int = 8", "width", "cannot be built"),
        ("OwnLoss", '"a": masks.square().mean()', '"a": masks.square()', "a scalar"),
        ("OwnLoss", '"a": ', '"loss": ', "twice"),
        ("OwnLoss", "self(images)[", "torch.no_grad()(self)(images)[", "without a gradient"),
    ],
)
def test_a_wrong_output_is_refused_before_training(name, old, new, words, cli):
    source = Path("mine.py").read_text()
    assert old in source
    Path("mine.py").write_text(source.replace(old, new))
    given = [*DATA, f"--model.architecture=mine.py:{name}", "--out=run"]
    cli("train", *given).refused(f"model.architecture: mine.py:{name}", words)
    cli("study", *given).refused(words)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train --model.architecture=mine.py:Net --model.slots=7", ["model.slots", "init_args"]),
        ("train --model.architecture=dinosaur --model.variant=spatial", ["model.variant"]),
        ("train --model.architecture=slot_attention --model.pixels=8", ["mlp_width"]),
        ("train --model.architecture=nothing", ["nothing", "dinosaur"]),
        ("train --model.widht=8", ["widht", "model.width"]),
        ("train --model.width=wide", ["model.width", "whole number"]),
        ("evaluate mine.py:Net --model.slots=7 --out=e", ["another number of slots"]),
        ("evaluate mine.py:Net --alpha=1 --out=e", ["--alpha"]),
        ("evaluate mvba-full --weights=mine.py --out=e", ["--weights"]),
        ("evaluate mvba-full --model.slot_dim=8 --out=e", ["model.slot_dim"]),
    ],
)
def test_an_option_of_another_model_is_refused(arguments, words, cli):
    cli(*arguments.split()).refused(*words)


@pytest.mark.slow
def test_edited_code_is_scored_beside_the_runs_own_evaluation(cli):
    cli("train", *TRAIN, "--model.architecture=mine.py:Net", "--out=run").ok()
    before = read("run/evaluation/summary.json")
    source = Path("mine.py").read_text()
    Path("mine.py").write_text(source.replace("self.encoder(images)", "self.encoder(1 - images)"))
    cli("evaluate", "run", "--allow_imports").ok()
    (edited,) = Path("run").glob("evaluation-*/summary.json")
    assert read("run/evaluation/summary.json") == before != read(edited)
