"""Imports run one way: each layer may import only those listed before it."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, TINY

LAYERS = {
    "datamodules": "utils sample vocabulary options manifest synthetic discovery readers leaks "
    "inspection batches augment order loading clips video_files scenes pairs export",
    "probing": "device options result heads backbones intervention features measures plotting "
    "tasks activations pipeline monitor report",
    "mvba": "import_fallback migrate out_folder report.console nn metrics losses "
    "models.decomposition postprocess models config loggers training.batch training.signals "
    "training.folder training.code training.run_data "
    "training.checkpoint training.launcher training.hardware report optim callbacks module "
    "evaluation training study cli __main__",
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


@pytest.mark.slow
def test_no_layer_imports_a_later_one():
    def layer(module):
        """A file that is listed by itself comes before its folder."""
        return ORDER.index(module if module in ORDER else ".".join(module.split(".")[:2]))

    for module in FILES.keys() - LAYERS.keys():
        for other in imports(module):
            assert other not in LAYERS, f"{module} needs {other}'s names, which a user's may hide"
            assert layer(other) <= layer(module), f"{module} imports {other}"


@pytest.mark.slow
def test_no_modules_import_each_other():
    graph = {module: set(imports(module)) for module in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


@pytest.mark.slow
def test_only_the_models_know_which_model_they_are():
    models = ("mvba", "fast", "photos", "binding_model", "stages", "slot_attention", "dinosaur")
    named = {"mvba.nn.binding", *(f"mvba.models.{name}" for name in models)}
    for module in FILES.keys() - {"mvba"}:
        assert module.startswith("mvba.models") or not named & set(imports(module)), module


def test_the_suite_names_no_variant_or_stage_of_a_model():
    names = re.compile(
        r"(spatial|feature|full)_fixed|alpha_wh|(out|model)\.(where|what|encoder|decoder)"
    )
    allowed = ("mvba.models", "mvba.nn", "mvba.migrate", "mvba.study.ablation")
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
