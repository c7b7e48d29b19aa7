import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

import mvba
from datamodules import DataOptions, SceneDataModule
from tests.support import ROOT, TINY, assert_same_run, read, snapshot


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("trian", ["trian"]),
        ("train --model.variant ful", ["model.variant", "ful", "full_fixed"]),
        ("train --trainer.max_step 5", ["did you mean trainer.max_steps"]),
        ("train --trainer.max_steps 2.5", ["trainer.max_steps", "whole number"]),
        ("train --trainer.max_steps", ["needs a value"]),
        ("train --seed true", ["seed"]),
        ("train --optimizer.lr nan", ["optimizer.lr"]),
        ("train --config nothing", ["nothing", "paper"]),
        ("train --data.root nowhere", ["nowhere"]),
        ("train --data.colours red,mauve", ["mauve"]),
        ("train --model.where no.Such", ["no.Such"]),
        ("train --resume nowhere", ["nowhere"]),
        ("evaluate nowhere", ["nowhere"]),
        ("predict nowhere x.png --out p", ["x.png"]),
        ("probe", ["--backbone"]),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(arguments, words, cli):
    cli(*arguments.split()).refused(*words)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "command", ["train", "evaluate", "predict", "study", "compare", "probe", "data"]
)
@pytest.mark.slow
def test_help_is_one_screen_and_does_not_wait_for_torch(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "mvba", command, "--help"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "--out" in done.stdout
    assert len(done.stdout.splitlines()) <= 50 and done.stdout.count(f"\n  mvba {command} ") == 2
    assert " torch\n" not in done.stderr


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffSeed: 3\r\nModel:\r\n\tSlots: '7'\r\noptimizer: {lr: 1e-3}",
        "---\nseed: 3.0  # note\nmodel: {slots: 7, variant: Full}\noptimizer.lr: 0.001\nwandb:",
    ],
)
def test_a_config_as_people_type_it(text, cli):
    Path("c.yaml").write_text(text, encoding="utf-8")
    found = yaml.safe_load(cli("train", "--config=c.yaml", "--print_config").ok().out)
    assert (found["seed"], found["model"]["slots"], found["optimizer"]["lr"]) == (3, 7, 0.001)


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("seed: 1\nSeed: 2", "line 2"),
        ("a: [", "not valid"),
        ("", "empty"),
        ("extends: c.yaml", "extends itself"),
        ("extends: nothing", "nothing"),
        ("extends: {a: 1}", "a list of names"),
        ("seed: !!python/name:os.getpid", "not valid"),
    ],
)
def test_a_bad_config_is_named(text, word, cli):
    Path("c.yaml").write_text(text)
    cli("train", "--config=c.yaml").refused("c.yaml", word)


def test_a_config_builds_on_others(cli):
    Path("configs").mkdir()
    Path("configs/base.yaml").write_text("extends: textured\nseed: 4\nmodel: {slot_dim: 32}")
    Path("configs/c.yaml").write_text("Extends: [base.yaml, same_colour]\nseed: 5")
    config = yaml.safe_load(cli("train", "--config=configs/c.yaml", "--print_config").ok().out)
    assert (config["seed"], config["model"]["slot_dim"], config["model"]["slots"]) == (5, 32, 7)
    assert config["data"]["same_colour"] and config["data"]["kind"] == "textured"


@pytest.mark.parametrize(
    "name", sorted({path.stem for path in ROOT.glob("configs/*.yaml")} - {"scorecard"})
)
def test_every_shipped_config_plans_a_study(name, cli):
    assert " new" in cli("study", "--config", name, "--dry_run").ok().out


@pytest.mark.slow
def test_a_runs_config_repeats_it_and_its_summary_is_of_its_rows(cli, trained):
    cli("train", "--config", trained / "config.yaml", "--out", "again").ok()
    assert_same_run(trained, "again")
    rows = pd.read_csv(trained / "evaluation/per_image.csv", index_col="index")
    assert read(trained / "evaluation/summary.json") == pytest.approx(rows.mean().to_dict())
    images = SceneDataModule(DataOptions(image_size=16)).batch("test", range(7)).images
    error = (mvba.load(trained).decompose(images).reconstruction - images).square().mean((1, 2, 3))
    assert rows["mse"].tolist() == pytest.approx(error.tolist(), rel=1e-4)


@pytest.mark.slow
def test_the_default_recipe_learns_to_split_objects(cli):
    small = [
        "--data.image_size=32",
        "--data.test_scenes=100",
        "--data.val_scenes=10",
        "--data.batch_size=8",
    ]
    cli("train", *small, "--trainer.max_steps=300", "--trainer.threads=1", "--out", "run").ok()
    scores = read("run/evaluation/summary.json")
    assert scores["paper_mse"] < 0.335 and scores["fg_ari"] > 0.7


def test_a_folder_of_other_files_is_not_overwritten(cli):
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("precious")
    cli("train", *TINY, "--out", "mine").refused("mine", "overwritten")
    assert Path("mine/config.yaml").read_text() == "precious"


@pytest.mark.slow
def test_other_scores_never_replace_the_evaluation(cli, trained):
    shutil.copytree(trained, "run")
    before = snapshot("run/evaluation")
    cli("evaluate", "run", "--data.seed=4").ok()
    cli("evaluate", "run/checkpoints/previous.ckpt").ok()
    cli("evaluate", "run", "--data.seed=4", "--out", "run/evaluation").refused("kept for")
    assert snapshot("run/evaluation") == before
    assert sorted(read(path)["step"] for path in Path("run").glob("evaluation-*/meta.json")) == [
        3,
        6,
    ]


@pytest.mark.slow
def test_predict_keeps_each_images_size_and_name(cli, trained):
    Path("in/sub").mkdir(parents=True)
    Image.new("L", (70, 30), 90).save("in/sub/<a>.JPG")
    Image.new("RGB", (16, 16), "red").save("in/b.png")
    cli("predict", trained, "in", "--out", "p").ok()
    assert Image.open("p/sub/<a>_segments.png").size == (70, 30)
    red = torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1).expand(1, 3, 16, 16)
    assert np.allclose(
        np.load("p/b_slots.npz")["masks"], mvba.load(trained).decompose(red).masks[0], atol=1e-5
    )
    assert "<a>" not in Path("p/report.html").read_text()


@pytest.mark.slow
def test_exported_scenes_train_to_the_same_run(cli, trained):
    cli("data", *TINY, "--export=scenes", "--out", "d").ok()
    assert pd.read_csv("d/summary.csv")["scenes"].tolist() == [20, 4, 7]
    assert Image.open("d/contact_sheet.png").size == (1000, 600)
    cli("train", *TINY, "--data.root=d/scenes", "--out", "run").ok()
    assert_same_run("run", trained)
    cli("data", *TINY, "--export=scenes", "--out", "d").refused("exists already")


@pytest.mark.slow
def test_exported_pairs_read_back(cli):
    from datamodules.readers.labelled import read_labelled_pairs

    few = [
        "--data.image_size=32",
        "--data.colours=red,green,blue,cyan",
        "--data.shapes=circle,cross",
    ]
    cli("data", *TINY, *few, "--export=pairs", "--out", "d").ok()
    files, splits, _ = read_labelled_pairs(Path("d/pairs/swapped.csv"), Path("d/pairs"), 0)
    assert len(files) == 6 * 8 * 8 and len(splits["test"].a) == 6 * 3 * 8 * 4


@pytest.mark.slow
def test_the_feature_recipe_embeds_each_image_once(cli, tiny_vit, monkeypatch):
    from mvba.nn.frozen import FrozenBackbone

    shutil.copytree(tiny_vit, "vit")
    options = ["--config=features", *TINY, "--model.backbone=vit", "--data.image_size=32"]
    cli("train", *options, "--out", "run").ok()
    assert {"feature_mse", "fg_ari"} <= read("run/evaluation/summary.json").keys()
    assert "mse" not in read("run/evaluation/summary.json")
    out = mvba.load("run").decompose(torch.rand(2, 3, 40, 50))
    assert (out.reconstruction, out.features.shape, out.masks.shape) == (
        None,
        (2, 16, 4, 4),
        (2, 3, 40, 50),
    )
    cli("evaluate", "run", "--out", "uncached").ok()
    assert read("uncached/summary.json") == pytest.approx(
        read("run/evaluation/summary.json"), abs=1e-3
    )

    seen = []
    embed = FrozenBackbone.__call__
    monkeypatch.setattr(
        FrozenBackbone, "__call__", lambda self, x: seen.append(len(x)) or embed(self, x)
    )
    cli("train", *options, "--model.variant=spatial", "--out", "second").ok()
    # Blank images give the sizes of the inputs, and the last call is for the report's examples.
    assert seen == [1, 1, 1, 6]
    weights = Path("vit/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4000] + bytes(4000))
    cli("evaluate", "run").refused("no longer has the weights")


@pytest.mark.slow
def test_full_scored_with_alpha_one_is_full_fixed_with_its_weights(cli, trained):
    shutil.copytree(trained, "run")
    before = snapshot("run/evaluation")
    cli("evaluate", "run", "--alpha=1").ok()
    assert snapshot("run/evaluation") == before
    checkpoint = torch.load("run/checkpoints/last.ckpt")
    checkpoint["config"]["model"]["variant"] = "full_fixed"
    weights = checkpoint["state_dict"]
    checkpoint["state_dict"] = {key: weights[key] for key in weights if ".alphas." not in key}
    torch.save(checkpoint, "fixed.ckpt")
    cli("evaluate", "fixed.ckpt", "--out=fixed").ok()
    (scored,) = Path("run").glob("evaluation-*-alpha1.0/summary.json")
    assert read(scored) == read("fixed/summary.json") != read("run/evaluation/summary.json")
    cli("evaluate", "run", "--alpha=1", "--out=run/evaluation").refused("--out")
    cli("evaluate", "run", "--alpha=0").refused("--alpha")
