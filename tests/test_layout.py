"""Imports run one way: each layer may import only those listed before it."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, TINY

LAYERS = {
    "datamodules": "utils sample vocabulary options synthetic discovery readers inspection batches "
    "order loading clips scenes pairs stimuli export",
    "probing": "device options result heads backbones intervention features measures plotting "
    "tasks activations pipeline monitor report",
    "mvba": "import_fallback console signals intervals plugins compat nn metrics losses "
    "postprocess models config loggers folder launcher hardware report checkpoint batch features "
    "optim mask_choice module callbacks contract evaluation training study cli __main__",
}
ORDER = [f"{package}.{name}" for package, names in LAYERS.items() for name in names.split()]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in LAYERS
    for path in (ROOT / package).rglob("*.py")
}


def imports(module):
    """All of them, those inside functions and for type checking too."""
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, module
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield from [name] if name in FILES else [node.module] * (node.module in FILES)


def test_no_layer_imports_a_later_one():
    def layer(module):
        return ORDER.index(".".join(module.split(".")[:2]))

    for module in FILES.keys() - LAYERS.keys():
        for other in imports(module):
            assert other not in LAYERS, f"{module} needs {other}'s names, which a user's may hide"
            assert layer(other) <= layer(module), f"{module} imports {other}"


def test_no_modules_import_each_other():
    graph = {module: set(imports(module)) for module in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_only_the_models_know_which_model_they_are():
    named = {f"mvba.models.{name}" for name in ("mvba", "slot_attention", "dinosaur", "custom")}
    for module in FILES:
        assert module.startswith("mvba.models") or not named & set(imports(module)), module


@pytest.fixture
def own_packages():
    for name in ("datamodules", "probing"):
        Path(name).mkdir()
        Path(name, "__init__.py").write_text("MINE = True\nopen('ran', 'w').close()\n")
    Path("probing/idea.py").write_text(
        "import torch\nclass Gain(torch.nn.Module):\n"
        "    def forward(self, x, alpha):\n        return x * alpha\n"
    )


def test_a_users_own_packages_break_no_study(own_packages, spawn):
    options = ["--study.arms=full", "--seeds=1", "--model.enhancement=probing.idea.Gain"]
    process = spawn("study", *TINY, *options, "--trainer.devices=2", "--out=s")
    assert process.communicate()[1] == "" and process.returncode == 0
    assert not Path("ran").exists()


def test_a_users_script_has_both_its_own_packages_and_mvba(own_packages):
    script = (
        "import mvba, datamodules, probing, torch\n"
        "assert datamodules.MINE and probing.MINE\n"
        "print(mvba.load('mvba-full').decompose(torch.rand(1, 3, 8, 8)).masks.shape[1])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "5\n", done.stderr
