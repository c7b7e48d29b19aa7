"""A user's model gets what published models need, or is refused before training."""

import numpy as np
import pandas as pd
import pytest
import torch

import mvba
from datamodules import DataOptions, SceneDataModule
from tests.fixtures import published_habits
from tests.support import FIXTURES, TINY, assert_same_run, read


def named(name):
    return f"{FIXTURES / 'published_habits.py'}:{name}"


def train(cli, name, *options, out="run"):
    return cli("train", *TINY, f"--model.architecture={named(name)}", *options, f"--out={out}")


def weight_of(run):
    return float(mvba.load(run, allow_imports=True).net.weight.detach())


@pytest.mark.parametrize(
    ("name", "options", "rates"),
    [
        ("Halving", [], [1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32]),
        ("Halving", ["--trainer.accumulate=2"], [1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32]),
        # An epoch of 8 scenes is two steps.
        (
            "Halving",
            ["--model.architecture.init_args.interval=epoch", "--data.train_scenes=8"],
            [1, 1, 1 / 2, 1 / 2, 1 / 4, 1 / 4],
        ),
        ("Watching", ["--trainer.validate_every=2"], [1, 1, 1, 1, 1 / 2, 1 / 2]),
    ],
)
@pytest.mark.slow
def test_its_own_optimiser_and_schedule_are_used_through_a_resume(
    cli, crash_at, name, options, rates
):
    crash_at(4, f"--model.architecture={named(name)}", *options)
    assert "the model's own SGD" in cli("train", "--resume=run").ok().out
    assert weight_of("run") == pytest.approx(-0.1 * sum(rates))


@pytest.mark.slow
def test_a_named_optimiser_takes_the_place_of_its_own(cli):
    level = ["--optimizer.name=adam", "--optimizer.warmup_steps=0", "--optimizer.decay=0"]
    assert "not the model's own" in train(cli, "Halving", *level).ok().out
    assert weight_of("run") == pytest.approx(-6 * 0.004, rel=1e-3)


@pytest.mark.slow
def test_all_noise_and_augmentation_resume_exactly(cli, crash_at):
    augmented = "--data.augment=flip,crop"
    train(cli, "Noisy", augmented, out="whole").ok()
    crash_at(4, f"--model.architecture={named('Noisy')}", augmented)
    np.random.seed(123)
    cli("train", "--resume=run").ok()
    assert_same_run("run", "whole")
    train(cli, "Noisy", out="plain").ok()
    assert weight_of("plain") != weight_of("whole")


@pytest.mark.slow
def test_the_step_counts_updates_and_not_passes():
    settings = {"model.architecture": published_habits.Counting, "trainer.accumulate": 2}
    mvba.train(settings, TINY[1], "run")
    assert published_habits.Counting.steps[-12:] == np.repeat(range(6), 2).tolist()


@pytest.mark.slow
def test_the_validation_loss_is_the_models_own(cli):
    train(cli, "Halving").ok()
    last = pd.read_csv("run/metrics.csv")["val/loss"].dropna().iloc[-1]
    assert last == pytest.approx(0.1 * weight_of("run"))


@pytest.mark.slow
def test_a_model_of_clips_is_scored_on_its_own_tracking(cli):
    train(cli, "OfClips", "--data.frames=2", "--data.test_scenes=3").ok()
    scores = pd.read_csv("run/evaluation/floors.csv", index_col=0).loc["video_fg_ari"]
    assert scores["model"] < 0.1 < 0.3 < scores["frames linked by memory"]


@pytest.mark.slow
def test_further_masks_are_scored_and_compared(cli):
    train(cli, "TwoKindsOfMasks").ok()
    batch = SceneDataModule(DataOptions(image_size=16)).batch("test", range(7))
    expected = mvba.score_masks(published_habits.colour_masks(batch.images).argmax(1), batch.masks)
    found = read("run/evaluation/summary.json")
    assert found["mbo_attention"] == pytest.approx(expected["mbo"].mean()) != found["mbo"]
    train(cli, "TwoKindsOfMasks", "--model.masks=attention", out="other").ok()
    assert read("other/evaluation/summary.json")["mbo"] == pytest.approx(found["mbo_attention"])
    cli("compare", "run", "other", "--metric=mbo_attention", "--out=c").ok()


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("TwoOptimisers", [], ["SGD, SGD", "one optimiser"]),
        ("MisplacedScheduler", [], ["configure_optimizers", "lr_scheduler"]),
        ("WithHook", [], ["on_train_batch_end", "trainer.callbacks"]),
        ("OfClips", [], ["data.frames"]),
        ("FramesWithoutTime", ["--data.frames=2"], ["B x T x K x h x w"]),
        ("FlatMasks", [], ["pixels in one row", "B x K x h x w"]),
        ("FromMinusOne", [], ["from -1 to 1", "in [0, 1]"]),
        ("Sliding", ["--postprocess.restarts=1"], ["postprocess.restarts"]),
    ],
)
def test_what_would_be_lost_is_refused_before_training(cli, tmp_path, name, options, words):
    train(cli, name, *options).refused(name, *words)
    assert not (tmp_path / "run").exists()


def test_wandb_lists_only_what_is_true_of_the_model():
    from mvba.config.resolving import resolve
    from mvba.loggers.wandb_run import wandb_config

    mine = wandb_config(resolve({"model.architecture.class_path": named("Halving")}))
    ours = wandb_config(resolve({}))
    assert (mine["arm"], ours["arm"]) == ("published_habits.Halving", "full")
    assert not {"slots", "variant"} & mine["model"].keys() and ours["model"]["slots"] == 5


@pytest.mark.slow
def test_any_models_masks_are_refined_with_the_raw_scores_beside(cli):
    given = [named("Coarse"), "--data.image_size=32", "--data.test_scenes=8", "--data.val_scenes=4"]
    given.append("--data.train_scenes=8")
    cli("evaluate", *given, "--out=raw").ok()
    raw = read("raw/summary.json")
    for name in ("colours", "edges"):
        said = cli("evaluate", *given, f"--postprocess={name}", f"--out={name}").ok().out
        refined = read(f"{name}/summary.json")
        assert refined["mbo"] > refined["raw_mbo"] == pytest.approx(raw["mbo"])
        assert f"Post-processing: {name}" in said
    images = torch.rand(1, 3, 8, 8)
    assert mvba.load("mvba-full").decompose(images).painted_masks is None
