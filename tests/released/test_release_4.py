"""What commit 4b248c5 stored. Its own code wrote tests/fixtures/release_4, which never changes."""

import pandas as pd
import pytest

import mvba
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
