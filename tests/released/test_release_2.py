"""What commit 10ead9d promised and stored. Its own code wrote tests/fixtures/release_2.

Never change these tests or that folder to make a later release pass.
"""

import importlib
import inspect
import re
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
    package, _, last = name.rpartition(".")
    module = importlib.import_module(package)
    assert last in module.__all__ and callable(getattr(module, last))
    if INTERFACE["names"][name] is None:
        return
    now = dict(inspect.signature(getattr(module, last)).parameters)
    order = list(now)
    for place, text in enumerate(INTERFACE["names"][name]):
        argument, kind, default = text.split(":", 2)
        parameter = now.pop(argument)
        assert parameter.kind.name == kind
        assert kind != "POSITIONAL_OR_KEYWORD" or order[place] == argument
        assert default == "required" or parameter.default is not parameter.empty
        if parameter.name == "rules":  # new data is read by the newest; stored runs state theirs
            assert (default, parameter.default) == ("2", 3)
            continue
        assert default in ("required", "...", repr(parameter.default))
    assert all(p.default is not p.empty or "VAR" in p.kind.name for p in now.values())


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_a_command_lists_its_flags(command, cli, capsys):
    with pytest.raises(SystemExit):
        cli(command, "--help")
    listed = set(re.findall(r"--[a-z][\w.-]*\w", capsys.readouterr().out))
    assert set(INTERFACE["flags"][command]) <= listed


@pytest.mark.parametrize("name", INTERFACE["configs"])
def test_a_shipped_config_keeps_its_meaning(name, cli):
    def flat(config):
        return pd.json_normalize(config).iloc[0].to_dict()

    now = flat(yaml.safe_load(cli("train", "--config", name, "--print_config").ok().out))
    changes = {key: x for key, x in INTERFACE["configs"][name].items() if x != {}}
    before = flat(INTERFACE["defaults"]) | changes
    del before["data.rules"]  # a new run takes the newest rules
    assert {key: now[key] for key in before} == before
