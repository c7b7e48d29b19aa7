"""How the packages are laid out. import-linter holds the layers; see pyproject.toml."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, TINY

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for package in ("datamodules", "probing", "mvba")
    for path in (ROOT / package).rglob("*.py")
}


def test_no_file_needs_the_public_names_of_a_package_that_a_users_may_hide():
    by_package = re.compile(
        r"^ *(from (datamodules|probing) import [A-Z]|import (datamodules|probing)$)", re.M
    )
    for module, path in FILES.items():
        assert not by_package.search(path.read_text(encoding="utf-8")), module


def test_the_suite_names_no_variant_or_stage_of_a_model():
    names = re.compile(
        r"(spatial|feature|full)_fixed|alpha_wh|(out|model)\.(where|what|encoder|decoder)"
    )
    allowed = ("mvba.models", "mvba.nn", "mvba.migrate", "mvba.study.ablation")
    allowed += ("mvba.config.model_options", "mvba.building.checks")
    for module, path in FILES.items():
        found = names.search(path.read_text(encoding="utf-8"))
        assert module.startswith(allowed) or not found, (module, found)


@pytest.fixture
def own_packages():
    for name in ("datamodules", "probing"):
        Path(name).mkdir()
        Path(name, "__init__.py").write_text("MINE = True\nopen('ran', 'w').close()\n")
    Path("probing/idea.py").write_text(
        "import torch\nclass Gain(torch.nn.Module):\n"
        "    def forward(self, x, alpha):\n        return x * alpha\n"
    )


@pytest.mark.slow
def test_a_users_own_packages_break_no_study(own_packages, spawn):
    options = ["--study.arms=full", "--seeds=1", "--model.enhancement=probing.idea.Gain"]
    process = spawn("study", *TINY, *options, "--trainer.devices=2", "--out=s")
    assert process.communicate()[1] == "" and process.returncode == 0
    assert not Path("ran").exists()


@pytest.mark.slow
def test_a_users_script_has_both_its_own_packages_and_mvba(own_packages):
    script = (
        "import mvba, datamodules, probing, torch\n"
        "assert datamodules.MINE and probing.MINE\n"
        "print(mvba.load('mvba-full').decompose(torch.rand(1, 3, 8, 8)).masks.shape[1])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "5\n", done.stderr
