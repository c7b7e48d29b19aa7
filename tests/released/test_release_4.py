"""What commit 4b248c5 stored. Its own code wrote tests/fixtures/release_4, which never changes."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml

import mvba
from mvba.dotted import flatten
from mvba.migrate.configs import as_stored
from mvba.nn.variants import VARIANTS
from tests.released.support import (
    assert_holds_parts,
    assert_holds_scores,
    assert_holds_table,
    assert_resumes,
    stored_by,
    two_images,
)
from tests.support import read, snapshot

RUNS = ["fast", "paper", "synchrony", "stage", "manifest", "mine", "photos"]
ON_STORED_IMAGES = ["manifest", "photos"]

stored_files = stored_by("release_4")


def place_of_data(name):
    """The stored images have moved since the run began."""
    return ["--data.root=set"] if name in ON_STORED_IMAGES else []


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_its_masks_and_slots(name):
    assert_holds_parts(mvba.load(name, allow_imports=True).decompose(two_images()), f"{name}.npz")


def test_a_checkpoint_of_a_users_trainer_gives_its_masks_and_slots():
    assert_holds_parts(mvba.load("own_trainer.ckpt").decompose(two_images()), "own_trainer.npz")


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_run_gives_its_scores(name, cli):
    cli("evaluate", name, *place_of_data(name), "--allow_imports", "--out=e").ok()
    assert_holds_scores("e/per_image.csv", f"{name}.csv")


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_run_that_was_cut_off_ends_where_it_would_have(name, cli):
    assert_resumes(name, cli, *place_of_data(name))


@pytest.mark.parametrize("name", ["fast_finished", "mine_finished"])
def test_a_finished_run_stays_finished(name, cli):
    before = snapshot(name)
    assert "already finished" in cli("train", "--resume", name).ok().out
    assert snapshot(name) == before


@pytest.mark.slow
def test_finished_runs_are_compared_by_their_raw_scores(cli):
    cli("compare", "fast_finished", "mine_finished", "--out=c").ok()
    raw = read("fast_finished/evaluation/summary.json")["raw_fg_ari"]
    assert pd.read_csv("c/seeds.csv", index_col="arm")["fg_ari"]["full"] == pytest.approx(raw)


@pytest.mark.slow
def test_a_study_that_was_cut_off_ends_where_it_would_have(cli, cells_in_process):
    assert cli("study", "--out=study").ok().out.count(" starts;") == 1
    assert read("study/cells/full,experimental.pixels=24-seed0/run.json")["starts"][1]["step"] == 3
    assert_holds_table("study/seeds.csv", "study_seeds.csv", rtol=2e-3, atol=2e-3)


def test_a_stages_argument_that_overrode_the_models_becomes_the_models(cli):
    for source in ("--resume=stage", "--config=stage/config.yaml"):
        model = yaml.safe_load(cli("train", source, "--print_config").ok().out)["model"]
        assert model["decoder_width"] == 12 and model["decoder"]["init_args"] == {}


def test_the_first_command_again_keeps_the_post_processing_that_the_run_had(cli):
    config = yaml.safe_load(Path("fast_finished/config.yaml").read_text())
    assert config.pop("postprocess")["colour_noise"] > 0
    config["model"] |= config["model"]["architecture"].pop("init_args")
    Path("mine.yaml").write_text(yaml.safe_dump(config))
    assert "already finished" in cli("train", "--config=mine.yaml", "--out=fast_finished").ok().out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fast", "manifest"])
def test_a_checkpoint_goes_on_without_its_folder(name, cli):
    shutil.move(f"{name}/checkpoints/last.ckpt", "saved.ckpt")
    shutil.rmtree(name)
    cli("train", "--resume=saved.ckpt", *place_of_data(name), f"--out={name}").ok()
    timed = ["train/images_per_second"]
    assert_holds_table(f"{name}/metrics.csv", f"{name}_metrics.csv", timed, rtol=2e-3, atol=2e-3)


def test_a_study_of_a_users_model_keeps_its_arm_and_its_axes():
    stored = dict(flatten(yaml.safe_load(Path("study/study.yaml").read_text())))
    stored |= {"model.architecture.class_path": "mine.py:Net", "model.architecture.init_args": {}}
    stored |= {"study.arms": list(VARIANTS), "study.axes": {"experimental.depth": [1, 2]}}
    arms = as_stored(stored)["study.arms"]
    assert arms == {
        f"Net,experimental.depth={depth}": {"model.architecture.init_args": {"depth": depth}}
        for depth in (1, 2)
    }
