"""Sets today's results and interface beside those that a release stored.

The release's own code wrote its folder in tests/fixtures. Never change that folder, or a stored
value that a test expects, to make a later release pass.
"""

import importlib
import inspect
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mvba
from datamodules import DataOptions, SceneDataModule
from tests.support import FIXTURES, read

# The docs show these classes' attributes or keys, and never the order of their arguments.
FREE_SIGNATURES = ("Decomposition", "Enhancer", "Rendering", "DataOptions", "StoredData")
_OF_MASKS = ["ari", "fg_ari", "miou", "mbo"]


def stored_by(release):
    """A fixture that gives each test a copy of that release's files."""

    @pytest.fixture(autouse=True)
    def stored_files(own_folders):
        shutil.copytree(FIXTURES / release, Path.cwd(), dirs_exist_ok=True)

    return stored_files


def two_images():
    return SceneDataModule(DataOptions(image_size=32)).batch("test", range(2)).images


def assert_holds_table(path, expected, without=(), **tolerance):
    expected = pd.read_csv(expected).drop(columns=list(without))
    pd.testing.assert_frame_equal(pd.read_csv(path)[expected.columns], expected, **tolerance)


def assert_holds_scores(path, expected):
    """One image may differ by a pixel.

    In a scene of release 2, two masks tie at one pixel to within 1e-6. Rounding decides its slot,
    so the release's own code misses its stored score on some processors. Users run all kinds of
    kernels, so the tests allow for that and do not pin one.
    """
    assert_holds_table(path, expected, _OF_MASKS, rtol=1e-3, atol=1e-5)
    gaps = (pd.read_csv(path)[_OF_MASKS] - pd.read_csv(expected)[_OF_MASKS]).abs().max(axis=1)
    assert (gaps > 1e-5).sum() <= 1 and gaps.max() < 0.02


def assert_holds_parts(out, file):
    for part, expected in np.load(file).items():
        np.testing.assert_allclose(getattr(out, part), expected, atol=2e-3, rtol=1e-3, err_msg=part)


def assert_resumes(run, cli, *options):
    """The run was cut off after three steps. The release went on with it, and stored the end."""
    cli("train", "--resume", run, *options).ok()
    assert [start["step"] for start in read(f"{run}/run.json")["starts"]] == [0, 3]
    timed = pd.read_csv(f"{run}_metrics.csv").filter(like="per_second").columns
    assert_holds_table(f"{run}/metrics.csv", f"{run}_metrics.csv", timed, rtol=2e-3, atol=2e-3)
    weights = mvba.load(run, allow_imports=True).state_dict()
    gaps = [(weights[key].numpy() - x).ravel() for key, x in np.load(f"{run}_weights.npz").items()]
    # Not all: Adam moves a bias that a softmax cancels by rounding, which differs among CPUs.
    assert np.quantile(np.abs(np.concatenate(gaps)), 0.995) < 2e-4


def assert_study_resumes(cli):
    """Its one unfinished cell was cut off after three steps, like a run."""
    assert cli("study", "--out=study").ok().out.count(" starts;") == 1
    assert read("study/cells/full-seed0/run.json")["starts"][1]["step"] == 3
    assert_holds_table("study/seeds.csv", "study_seeds.csv", rtol=2e-3, atol=2e-3)


def assert_takes_its_arguments(name, before):
    package, _, last = name.rpartition(".")
    module = importlib.import_module(package)
    assert last in module.__all__ and callable(getattr(module, last))
    if before is None or last in FREE_SIGNATURES:
        return

    now = dict(inspect.signature(getattr(module, last)).parameters)
    order = list(now)
    for place, (argument, kind, default) in enumerate(text.split(":", 2) for text in before):
        found = now.pop(argument)
        assert found.kind.name == kind
        assert kind != "POSITIONAL_OR_KEYWORD" or order[place] == argument
        assert default == "required" or found.default is not found.empty
        assert default in ("required", "...", repr(found.default))
    assert all(p.default is not p.empty or "VAR" in p.kind.name for p in now.values())


def assert_lists_its_flags(command, before, cli, capsys):
    """The `experimental` keys now belong to each model, so the help has only one model's.

    A run's manifest has taken the place of `data.rules`.
    """
    with pytest.raises(SystemExit):
        cli(command, "--help", "all")
    listed = set(re.findall(r"--[a-z][\w.-]*\w", capsys.readouterr().out))
    assert {x for x in before if not x.startswith(("--experimental.", "--data.rules"))} <= listed
