"""What commit 10ead9d promised and stored. Its own code wrote tests/fixtures/release_2.

Never change that folder, or a stored value that these tests expect, to make a later release pass.
"""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import mvba
import probing
from datamodules import DataOptions, SceneDataModule
from mvba.config.effects import experiment_changes
from mvba.config.options import flatten
from mvba.config.resolving import resolve
from tests.released.interface import assert_lists_its_flags, assert_takes_its_arguments
from tests.support import FIXTURES, read

STORED = FIXTURES / "release_2"
INTERFACE = read(STORED / "interface.json")
RUNS = ["fast", "release", "photos"]


@pytest.fixture(autouse=True)
def stored_files(own_folders):
    shutil.copytree(STORED, Path.cwd(), dirs_exist_ok=True)


def assert_holds_table(path, expected, without=(), **tolerance):
    expected = pd.read_csv(expected).drop(columns=list(without))
    pd.testing.assert_frame_equal(pd.read_csv(path)[expected.columns], expected, **tolerance)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_its_masks_and_slots(name):
    images = SceneDataModule(DataOptions(image_size=32)).batch("test", range(2)).images
    out = mvba.load(name).decompose(images)
    for part, expected in np.load(f"{name}.npz").items():
        np.testing.assert_allclose(getattr(out, part), expected, atol=2e-3, rtol=1e-3, err_msg=part)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_its_scores_and_those_of_the_baselines(name, cli):
    cli("evaluate", name, "--data.test_scenes=24", "--data.train_scenes=20", "--out=e").ok()
    assert_holds_table("e/per_image.csv", f"{name}.csv", rtol=1e-3, atol=1e-5)
    assert_holds_table("e/floors.csv", f"{name}_floors.csv", rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_was_cut_off_ends_where_it_would_have(name, cli):
    cli("train", "--resume", name).ok()
    assert [start["step"] for start in read(f"{name}/run.json")["starts"]] == [0, 3]
    timed = ["train/images_per_second"]
    assert_holds_table(f"{name}/metrics.csv", f"{name}_metrics.csv", timed, rtol=2e-3, atol=2e-3)
    weights = mvba.load(name).state_dict()
    gaps = [(weights[key].numpy() - x).ravel() for key, x in np.load(f"{name}_weights.npz").items()]
    # Not all: Adam moves a bias that a softmax cancels by rounding, which differs among CPUs.
    assert np.quantile(np.abs(np.concatenate(gaps)), 0.995) < 2e-4


def test_a_study_that_was_cut_off_ends_where_it_would_have(cli):
    assert cli("study", "--out=study").ok().out.count(" starts;") == 1
    assert read("study/cells/full-seed0/run.json")["starts"][1]["step"] == 3
    assert_holds_table("study/seeds.csv", "study_seeds.csv", rtol=2e-3, atol=2e-3)
    now, before = (
        pd.read_csv(file).query("metric == 'mse'")[["t", "ci_low", "ci_high"]]
        for file in ("study/comparisons.csv", "study_comparisons.csv")
    )
    pd.testing.assert_frame_equal(now, before, rtol=0.02)


def test_each_probe_task_gives_its_results(cli):
    given = ["probe", "--backbone=./vit", "--config=probe.yaml"]
    cli(*given, "--tasks=objects,pairs,patches", "--out=now").ok()
    colours = "--colours=red,green,blue,cyan,yellow,orange,purple,magenta"
    cli(*given, "--tasks=ladder", "--image_size=64", colours, "--out=ladder").ok()
    scores = {
        ("now", "probe", "layers"): ["conjunction_share", "rank_matched", "joint_accuracy"],
        ("now", "probe", "pairs"): ["auc"],
        ("now", "probe", "patches"): ["auc", "matched_auc"],
        ("ladder", "probe_ladder", "ladder"): ["auc"],
    }
    for (new, old, table), columns in scores.items():
        now, before = (pd.read_csv(f"{folder}/{table}.csv") for folder in (new, old))
        assert set(before) <= set(now)
        columns = ["backbone", "layer", *columns]
        pd.testing.assert_frame_equal(now[columns], before[columns], atol=0.02)
    model = runpy.run_path("dual.py")["DualEncoder"]()
    result = probing.probe(model, tasks=["captions"], caption_trials=8, caption_objects=[1, 2])
    columns = ["test", "objects", "accuracy"]
    pd.testing.assert_frame_equal(result.captions[columns], pd.read_csv("captions.csv")[columns])


@pytest.mark.parametrize("name", INTERFACE["names"])
def test_a_public_name_takes_its_arguments(name):
    assert_takes_its_arguments(name, INTERFACE["names"][name])


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_a_command_lists_its_flags(command, cli, capsys):
    assert_lists_its_flags(command, INTERFACE["flags"][command], cli, capsys)


@pytest.mark.parametrize("name", INTERFACE["configs"])
def test_a_shipped_config_keeps_its_meaning(name):
    """The whole config that the release made of it is migrated, and set beside today's."""
    before = dict(flatten(INTERFACE["defaults"])) | INTERFACE["configs"][name]
    Path("before.yaml").write_text(yaml.safe_dump(before))
    changes = experiment_changes(resolve({}, "before.yaml"), resolve({}, name))
    free = {"data.rules"}  # a new run takes the newest rules
    if name.startswith(("power_law", "controls")):  # their studies have none, as they had then
        free |= {"postprocess.restarts", "postprocess.colour_noise"}
    assert changes.keys() <= free, changes
