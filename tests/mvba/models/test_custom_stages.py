"""All the stages and the callbacks as the user's own, and options that cannot act."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

import mvba
from mvba.config.model_options import STAGES
from mvba.config.resolving import resolve
from tests.support import FIXTURES, TINY, assert_same_run, read

OWN = {f"model.{stage}": f"mine.py:{stage.title()}" for stage in STAGES}
FLAGS = [f"--{key}={value}" for key, value in OWN.items()]
FLAGS += ["--model.loss.init_args.weight=1e-1", "--trainer.callbacks=mine.py:Shrink"]
FLAGS += ["--trainer.callbacks.init_args.rate=0.01"]
CONFIG = FIXTURES / "tiny.yaml"


@pytest.fixture(autouse=True)
def own_file(own_folders):
    shutil.copy(FIXTURES / "own_parts.py", "mine.py")


@pytest.mark.parametrize("keys", [*([key] for key in OWN), list(OWN)], ids=str)
@pytest.mark.slow
def test_each_keeps_the_contract(keys):
    mvba.check_contract({key: OWN[key] for key in keys} | {"data.image_size": 16})


@pytest.mark.slow
def test_all_of_them_train_resume_from_elsewhere_and_load(cli, crash_at, monkeypatch):
    cli("train", *TINY, *FLAGS, "--out=unbroken").ok()
    crash_at(5, *FLAGS, "--trainer.checkpoint_every=4")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert cli("train", "--resume=../run").ok().err == ""
    assert_same_run("../run", "../unbroken")
    rows = pd.read_csv("../run/metrics.csv")
    assert rows["calls"].tolist() == [2, 4, 6] and (rows["train/loss_Loss"] > 0).all()
    cli("evaluate", "../run", "--out=e").refused("mine.py", "--allow_imports")
    cli("evaluate", "../run", "--out=e", "--allow_imports").ok()
    assert read("e/summary.json") == read("../run/evaluation/summary.json")
    out = mvba.load("../run", allow_imports=True).decompose(torch.rand(2, 3, 9, 9), slots=2)
    assert out.attention.shape == (2, 2, 8, 4)
    with pytest.raises(mvba.InputError, match="allow_imports"):
        mvba.MVBAModule.load_from_checkpoint("../run")


@pytest.mark.slow
def test_a_resume_says_that_the_file_has_changed(cli, crash_at):
    crash_at(4, "--model.loss=mine.py:Loss", "--trainer.callbacks=mine.py:Shrink")
    Path("mine.py").write_text(Path("mine.py").read_text().replace("** 2", "** 4"))
    said = cli("train", "--resume=run").ok().err.splitlines()
    assert len(said) == 2 and all("mine.py" in line and "changed" in line for line in said)
    first, second = (start["code"] for start in read("run/run.json")["starts"])
    assert first.keys() == second.keys() and first != second


def test_a_loss_term_is_added_and_sees_whole_masks():
    images = torch.rand(2, 3, 16, 16)
    draws = torch.rand(2, 32)
    plain, own = (
        mvba.MVBAModule(s, CONFIG).model.eval() for s in ({}, {"model.loss": "mine.py:Loss"})
    )
    before, after = (model.loss(images, random_numbers=draws) for model in (plain, own))
    out = plain(images)
    term = out.masks.diff(dim=3).abs().mean() + out.slots.mean() ** 2
    torch.testing.assert_close([after["loss"] - before["loss"], after["loss_Loss"]], [term] * 2)


@pytest.mark.slow
def test_lightnings_callbacks_stop_early_and_save(cli):
    stop = {"class_path": "EarlyStopping", "init_args": {"monitor": "val/loss", "min_delta": 99.0}}
    stop["init_args"]["patience"] = 1
    save = {"class_path": "ModelCheckpoint", "init_args": {"monitor": "val/ari", "save_last": True}}
    Path("c.yaml").write_text(yaml.safe_dump({"trainer": {"callbacks": [stop, save]}}))
    command = ["train", *TINY, "--config=c.yaml", "--trainer.max_steps=50", "--out=run"]
    cli(*command).ok()
    assert read("run/evaluation/meta.json")["step"] == 8
    assert mvba.load("run/callbacks/checkpoints/last.ckpt").image_size == 16
    assert "already finished" in cli(*command).ok().out
    Path("run/evaluation/meta.json").unlink()
    cli(*command).ok()
    assert read("run/evaluation/meta.json")["step"] == 8


def test_a_callback_state_that_could_not_be_resumed_is_named(cli):
    Path("mine.py").write_text(
        Path("mine.py").read_text().replace('": self.calls}', '": range(3)}')
    )
    cli("train", *TINY, "--trainer.callbacks=mine.py:Shrink", "--out=run").refused(
        "Shrink", "plain"
    )


@pytest.mark.parametrize(
    ("stage", "old", "new", "words"),
    [
        ("encoder", "self.layers(inputs)", "self.layers(inputs).flatten(2)", "B x F x h x w"),
        ("encoder", "(self, channels, side,", "(self,", "__init__(channels, side)"),
        ("attention", "/ 32), maps", "/ 32)", "slots B x K x D, maps B x K x h x w"),
        ("attention", "/ 32), maps", "/ 32), maps.flatten(2)", "(2, 3, 8, 8) is expected"),
        ("attention", "/ 32), maps", "/ 32), maps.log()", "negative"),
        ("attention", "(self, features):", "(self, features, slots):", "forward(features)"),
        ("enhancement", "(x * alpha).tanh()", "x.mean(1)", "forward(x, alpha)"),
        ("where", "0.3).softmax(1)", "0.3).softmax(1)[:, :2]", "maps B x K x h x w"),
        ("what", "enhance(slots)", "slots @ slots", "slots B x K x D"),
        ("decoder", "return values,", "return values.flatten(3),", "B x K x C x H x W"),
        ("loss", "rendering.slots.mean()", "rendering.slots", "a scalar"),
        ("loss", "rendering.slots", "rendering.slotz", "slotz"),
    ],
)
def test_a_stage_of_the_wrong_form_is_named_before_training(stage, old, new, words, cli):
    Path("mine.py").write_text(Path("mine.py").read_text().replace(old, new))
    Path("c.yaml").write_text((FIXTURES / "tiny_run.yaml").read_text())
    given = ["--config=c.yaml", f"--model.{stage}={OWN[f'model.{stage}']}", "--out=run"]
    cli("train", *given).refused(f"model.{stage}: mine.py:{stage.title()}", words)
    cli("study", *given, "--study.arms=full").refused(stage.title(), words)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train --model.variant=spatial --model.what=a.B", ["model.what", "spatial"]),
        ("train --config=fast_without_priors --model.where=a.B", ["model.where", "baseline"]),
        ("train --model.variant=full_fixed --model.exponent=a.B", ["model.exponent"]),
        ("train --config=paper --optimizer.muon_factor=2", ["optimizer.muon_factor"]),
        ("train --data.root=. --data.same_colour=true", ["data.same_colour", "data.root"]),
        ("evaluate mvba-full --data.fit=crop --out=e", ["data.fit"]),
        ("study --study.arms=baseline,spatial --model.what=a.B", ["model.what"]),
        (
            'study --study.arms={"x":{"config":"fast_without_priors","model.where":"a.B"}}',
            ["arm x"],
        ),
        ('study --study.arms=baseline --study.axes={"model.what":["a.B","a.C"]}', ["model.what"]),
    ],
)
def test_an_option_that_cannot_act_is_refused(arguments, words, cli):
    cli(*arguments.split()).refused("no effect", *words)
    assert [path.name for path in Path().iterdir()] == ["mine.py"]


def test_a_recipe_may_hold_more_than_one_variant_needs(cli):
    Path("c.yaml").write_text(cli("train", "--print_config", "--model.binding_width=9").out)
    assert (
        not cli("train", "--config=c.yaml", "--model.variant=baseline", "--print_config").ok().err
    )
    Path("c.yaml").write_text("model: {architecture: dinosaur, variant: spatial}")
    assert "model.variant" in cli("train", "--config=c.yaml", "--print_config").ok().err
    Path("c.yaml").write_text("model: {variant: feature, where: a.B}")
    cli("train", "--config=c.yaml").refused("model.where")
    cli("study", "--model.what=a.B", "--dry_run").ok()  # it acts in four of the seven arms


OTHER = {"standardise": "published", "alpha": 2.0, "alpha_as": "gain", "alpha_min": 0.5}
OTHER |= {"dropout": 0.5, "edge_share": 0.1, "heads": 2, "contrast_cost": 0.5}


@pytest.mark.parametrize("recipe", ["video", "paper"])
@pytest.mark.slow
def test_every_argument_of_a_model_changes_its_loss(recipe):
    def loss(settings):
        model = mvba.MVBAModule({"data.image_size": 16} | settings, recipe).model
        torch.manual_seed(0)
        return model.loss(torch.rand(8, 3, 16, 16), torch.tensor(100))["loss"].item()

    usual = loss({})
    for name, value in resolve({}, recipe).model.arguments.items():
        other = OTHER.get(name) or (not value if isinstance(value, bool) else value + 8)
        assert loss({f"model.{name}": other}) != usual, name


@pytest.mark.parametrize("name", ["mvba-full", "paper.ckpt", "features.ckpt"])
def test_decode_gives_the_decomposition_back(name):
    shutil.copytree(FIXTURES / "release_1", ".", dirs_exist_ok=True)
    model = mvba.load(name)
    out = model.decompose(torch.rand(9, 3, 20, 30))
    torch.testing.assert_close(vars(model.decode(out)), vars(out), rtol=0, atol=0)
    assert not torch.allclose(model.decode(replace(out, slots=out.slots.flip(0))).masks, out.masks)
    with pytest.raises(mvba.InputError, match="to go with their maps"):
        model.decode(replace(out, slots=out.slots[:, :2]))


@pytest.mark.slow
def test_more_slots_find_more_objects(cli):
    crowded = ["--data.min_objects=7", "--data.max_objects=7", "--data.overlap=false"]
    crowded += ["--data.test_scenes=10", "--data.train_scenes=4"]
    cli("evaluate", "mvba-full", *crowded, "--out=five").ok()
    cli("evaluate", "mvba-full", *crowded, "--model.slots=9", "--out=nine").ok()
    assert read("nine/summary.json")["mbo"] > read("five/summary.json")["mbo"] + 0.2
    Image.new("RGB", (9, 9)).save("a.png")
    cli("predict", "mvba-full", "a.png", "--model.slots=9", "--out=p").ok()
    assert len(np.load("p/a_slots.npz")["masks"]) == 9
    model = mvba.load("mvba-full")
    images = torch.rand(1, 3, 8, 8)
    assert [model.decompose(images, k).slots.shape[1] for k in (2, None)] == [2, 5]


@pytest.mark.slow
def test_the_shipped_model_seeds_a_run_with_more_slots(cli):
    still = ["--optimizer.lr=1e-30", "--trainer.max_steps=1", "--data.test_scenes=2"]
    still += ["--data.val_scenes=2", "--data.train_scenes=16", "--trainer.init_from=mvba-full"]
    assert "except" not in cli("train", "--config=textured", *still, "--out=run").ok().out
    images = torch.rand(2, 3, 64, 64)
    raw = {"postprocess": "none"}
    shipped = mvba.MVBAModule.load_from_checkpoint("mvba-full", settings=raw).predictor
    expected = shipped.decompose(images, slots=7).masks
    torch.testing.assert_close(mvba.load("run").decompose(images).masks, expected)
    cli("train", *still, "--model.slot_dim=32", "--out=other").refused("init_from", "shape")


def test_learned_rows_for_each_slot_are_kept_and_added_ones_are_flagged():
    model = mvba.load(FIXTURES / "release_1/paper.ckpt")
    with pytest.warns(UserWarning, match="mean were never trained"):
        larger = model.with_slots(5)
    assert torch.equal(larger.slot_attention.mean[:3], model.slot_attention.mean)
    assert model.slot_count == len(model.slot_attention.mean) == 3
