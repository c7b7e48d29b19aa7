"""What commit 10ead9d promised and stored. Its own code wrote tests/fixtures/release_2."""

import runpy
from pathlib import Path

import pandas as pd
import pytest
import yaml

import mvba
import probing
from mvba.config.effects import experiment_changes
from mvba.config.resolving import resolve
from mvba.dotted import flatten
from mvba.migrate.names import RENAMED_CONFIGS
from tests.released.support import (
    assert_holds_parts,
    assert_holds_scores,
    assert_holds_table,
    assert_lists_its_flags,
    assert_resumes,
    assert_study_resumes,
    assert_takes_its_arguments,
    stored_by,
    two_images,
)
from tests.support import FIXTURES, read

INTERFACE = read(FIXTURES / "release_2/interface.json")
RUNS = ["fast", "release", "photos"]


stored_files = stored_by("release_2")


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_its_masks_and_slots(name):
    out = mvba.load(name).decompose(two_images())
    assert_holds_parts(out, f"{name}.npz")


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_run_gives_its_scores_and_those_of_the_baselines(name, cli):
    cli("evaluate", name, "--data.test_scenes=24", "--data.train_scenes=20", "--out=e").ok()
    assert_holds_scores("e/per_image.csv", f"{name}.csv")
    assert_holds_table("e/floors.csv", f"{name}_floors.csv", rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_run_that_was_cut_off_ends_where_it_would_have(name, cli):
    assert_resumes(name, cli)


@pytest.mark.slow
def test_a_study_that_was_cut_off_ends_where_it_would_have(cli, cells_in_process):
    assert_study_resumes(cli)
    now, before = (
        pd.read_csv(file).query("metric == 'mse'")[["t", "ci_low", "ci_high"]]
        for file in ("study/comparisons.csv", "study_comparisons.csv")
    )
    pd.testing.assert_frame_equal(now, before, rtol=0.02)


@pytest.mark.slow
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
        now = now[now["backbone"] != "local"].reset_index()  # a later baseline
        pd.testing.assert_frame_equal(now[columns], before[columns], atol=0.02)
    model = runpy.run_path("dual.py")["DualEncoder"]()
    result = probing.probe(model, tasks=["captions"], caption_trials=8, caption_objects=[1, 2])
    columns = ["test", "objects", "accuracy"]
    by_image = result.captions.assign(accuracy=result.captions["image_accuracy"])
    pd.testing.assert_frame_equal(by_image[columns], pd.read_csv("captions.csv")[columns])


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
    changes = experiment_changes(
        resolve({}, "before.yaml"), resolve({}, RENAMED_CONFIGS.get(name, name))
    )
    free = {key for key in changes if key.startswith("postprocess.")}  # it is now only on request
    if name in ("coco", "voc", "clevrtex"):  # CHANGELOG.md has these
        free |= {"data.protocol"}
    if name == "dinosaur":
        free |= {f"data.{key}" for key in ("protocol", "mask_size", "overlaps", "crowds")}
        free |= {"data.extra_scores", "trainer.precision", "data.resize", "data.augment"}
        free |= {"optimizer.half_life_from"}
    assert changes.keys() <= free, changes
