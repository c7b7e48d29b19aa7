"""What commit 350bad1 promised and stored. Its own code wrote tests/fixtures/release_1."""

from pathlib import Path

import pandas as pd
import pytest
import yaml

import mvba
from mvba.migrate.names import RENAMED_CONFIGS
from tests.released.support import (
    assert_holds_parts,
    assert_holds_scores,
    assert_lists_its_flags,
    assert_resumes,
    assert_study_resumes,
    assert_takes_its_arguments,
    stored_by,
    two_images,
)
from tests.support import FIXTURES, read

INTERFACE = read(FIXTURES / "release_1/interface.json")
MODELS = {"mvba-full": "mvba-full"} | {n: f"{n}.ckpt" for n in ("fast", "paper", "features")}


stored_files = stored_by("release_1")


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_gives_its_masks_and_slots(name):
    out = mvba.load(MODELS[name]).decompose(two_images())
    assert_holds_parts(out, f"{name}.npz")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_a_checkpoint_gives_its_scores(name, cli):
    cli("evaluate", MODELS[name], "--data.test_scenes=24", "--data.train_scenes=20", "--out=e").ok()
    assert_holds_scores("e/per_image.csv", f"{name}.csv")


@pytest.mark.slow
def test_a_run_that_was_cut_off_ends_where_it_would_have(cli):
    assert_resumes("run", cli)


@pytest.mark.slow
def test_a_study_that_was_cut_off_ends_where_it_would_have(cli, cells_in_process):
    """Its `model.what` cannot act in the baseline's cell, which that release stored anyway."""
    assert_study_resumes(cli)
    assert mvba.load("study/cells/baseline-seed0", allow_imports=True).what is None


@pytest.mark.parametrize("name", INTERFACE["names"])
def test_a_public_name_takes_its_arguments(name):
    assert_takes_its_arguments(name, INTERFACE["names"][name])


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_a_command_lists_its_flags(command, cli, capsys):
    assert_lists_its_flags(command, INTERFACE["flags"][command], cli, capsys)


def test_every_config_key_takes_its_value(cli):
    Path("all.yaml").write_text(yaml.safe_dump(INTERFACE["defaults"]))
    found = yaml.safe_load(cli("train", "--config=all.yaml", "--print_config").ok().out)
    now, before = (pd.json_normalize(x).iloc[0].to_dict() for x in (found, INTERFACE["defaults"]))
    for key, value in before.items():
        if key.startswith("experimental."):  # the others chose among the layers of three models
            assert now.get(key.replace("experimental", "model"), value) == value
        else:
            assert now[key] == value


@pytest.mark.parametrize("name", INTERFACE["configs"])
def test_a_shipped_config_is_still_there(name, cli):
    name = RENAMED_CONFIGS.get(name, name)
    assert "variant" in cli("train", "--config", name, "--print_config").ok().out
