"""What commit d3c15a7 stored. Its own code wrote tests/fixtures/release_3, which never changes."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import mvba
from datamodules import DataOptions
from datamodules.synthetic.moving import moving_scenes
from mvba.models import MVBA
from mvba.nn.variants import VARIANTS
from mvba.predictor import Predictor
from tests.released.support import (
    assert_holds_parts,
    assert_holds_scores,
    assert_resumes,
    stored_by,
    two_images,
)
from tests.support import read

RUNS = ["video", "photos_fine", "mine", "own_loss", "plain", "slot_attention", "dinosaur"]
CLIPS = ["--video", "--data.test_scenes=3", "--data.image_size=16"]


stored_files = stored_by("release_3")


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_its_masks_and_slots(name):
    assert_holds_parts(mvba.load(name, allow_imports=True).decompose(two_images()), f"{name}.npz")


@pytest.mark.parametrize("name", ["video", "photos_fine", "mine"])
def test_a_run_tracks_as_it_did(name):
    scenes = list(moving_scenes(DataOptions(image_size=32), "test", 0))[:5]
    frames = torch.from_numpy(np.stack([x.image for x in scenes])).permute(0, 3, 1, 2) / 255
    out = mvba.track(mvba.load(name, allow_imports=True), frames)
    assert_holds_parts(out, f"{name}_tracked.npz")


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_run_gives_its_scores(name):
    scenes = len(pd.read_csv(f"{name}.csv"))
    mvba.evaluate(name, {"data.test_scenes": scenes}, out="e", allow_imports=True)
    assert_holds_scores("e/per_image.csv", f"{name}.csv")


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_run_that_was_cut_off_ends_where_it_would_have(name, cli):
    assert_resumes(name, cli)


@pytest.mark.slow
def test_a_video_evaluation_is_found_again_and_can_be_compared(cli):
    cli("evaluate", "colour_components", *CLIPS, "--out=now").ok()
    before = read("video_evaluation_of_colours/summary.json")
    assert {key: read("now/summary.json")[key] for key in before} == pytest.approx(before)

    cli("compare", "video_evaluation", "video_evaluation_of_colours", "--out=c").ok()
    means = pd.read_csv("c/seeds.csv", index_col="arm")["video_fg_ari"]
    assert means["video_evaluation_of_colours"] == pytest.approx(before["video_fg_ari"])


@pytest.mark.slow
def test_refined_scores_without_raw_ones_meet_only_their_like(cli):
    shutil.copytree("video_run_evaluation", "copy")
    assert "every arm: restarts" in cli("compare", "video_run_evaluation", "copy", "--out=c").out
    cli("evaluate", "video", "--postprocess=none", "--out=raw").ok()
    cli("compare", "video_run_evaluation", "raw", "--out=c").refused("--postprocess none")


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_papers_model_gives_what_release_gave_from_the_same_weights(variant):
    model = MVBA(variant, 16, slots=3, slot_dim=16, width=8, as_released=True)
    stored = np.load("release_weights.npz")
    model.load_state_dict({key: torch.from_numpy(stored[key]) for key in model.state_dict()})
    out = Predictor(model).decompose(F.avg_pool2d(two_images(), 2))
    for part in ("masks", "slots", "reconstruction"):
        expected = np.load("release_variants.npz")[f"{variant}/{part}"]
        np.testing.assert_allclose(getattr(out, part), expected, atol=1e-5, rtol=1e-5, err_msg=part)


def test_a_study_whose_arms_and_axes_changed_the_recipe_opens(cli):
    """Only the configs of its cells are kept. A cell whose config differed would be `changed`."""
    rows = cli("study", "--out=study_of_recipes", "--status").ok().out.splitlines()
    assert rows[-1] == "In all: 4 cut off" and "broad,experimental.dropout=0.1" in rows[-2]
