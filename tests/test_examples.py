"""Each example, as its own first lines say to run it."""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lightning import Trainer
from PIL import Image

from tests.support import ROOT, SMALL_PROBE_FLAGS, TINY, read

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def run(monkeypatch):
    """Runs an example, and returns what its last `Trainer.test` found."""

    def example(name, *arguments):
        found = [{}]
        test = Trainer.test
        monkeypatch.setattr(Trainer, "test", lambda *given: found.extend(test(*given)))
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return found[-1]

    return example


@pytest.mark.slow
def test_your_own_trainer(run):
    assert {"test/mse", "test/fg_ari"} < run("own_trainer.py", 2, 32).keys()
    assert len(list(Path("runs/own_trainer").rglob("*.ckpt"))) == 1


@pytest.mark.slow
def test_the_pair_probe_finds_binding(run):
    assert run("pair_probe.py")["test/auc"] > 0.7


def test_swapped_slots_trade_colours(run):
    run("swap_slots.py")
    before, after = np.split(np.asarray(Image.open("swapped.png"))[:, :64].astype(int), 2)
    green, orange = ((before == colour).all(2) for colour in [(0, 255, 0), (255, 128, 0)])
    assert np.median(after[green], 0) == pytest.approx((255, 128, 0), abs=25)
    assert np.median(after[orange], 0) == pytest.approx((0, 255, 0), abs=25)


@pytest.mark.slow
def test_your_own_attention_and_loss_as_arms(cli, cells_in_process):
    shutil.copytree(ROOT / "examples", "examples")
    cli("study", *TINY, "--config=examples/my_study.yaml", "--seeds=1", "--jobs=2", "--out=s").ok()
    scores = pd.read_csv("s/seeds.csv", index_col="arm")["mse"]
    assert list(scores.index) == ["baseline", "k_means", "distinct"] and scores.is_unique
    assert "train/loss_Distinct" in pd.read_csv("s/cells/distinct-seed0/metrics.csv")


@pytest.mark.slow
def test_the_page_on_your_own_model_runs(cli, cells_in_process):
    """With fewer scenes, steps and seeds."""
    shutil.copytree(ROOT / "examples", "examples")
    source = Path("examples/my_model.py").read_text()
    assert len(source.splitlines()) < 80 and "import mvba" not in source
    page = (ROOT / "docs/your_model.md").read_text(encoding="utf-8")
    commands = re.findall(r"^mvba (.*)", page.split("```")[1], re.MULTILINE)
    few = ["--data.train_scenes=16", "--data.val_scenes=2", "--data.test_scenes=4"]
    brief = [*few, "--trainer.max_steps=2"]
    shorter = [brief, [*brief, "--seeds=1", "--jobs=2"], few, SMALL_PROBE_FLAGS]
    for command, options in zip(commands, shorter, strict=True):
        cli(*command.split(), *options).ok()
    seeds = pd.read_csv("runs/my_study/seeds.csv")
    assert seeds["arm"].tolist() == ["mine", "full", "slot_attention"]
    assert "slots" in set(pd.read_csv("runs/my_probe/layers.csv")["layer"])


@pytest.mark.slow
def test_the_python_page_runs(monkeypatch):
    """With fewer scenes and steps."""
    page = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    small = "DataOptions(image_size=16, train_scenes=32, val_scenes=4, test_scenes=4)"
    few = '"trainer.max_steps": 2, "data.test_scenes": 4, "data.train_scenes": 4'
    code = code.replace("max_epochs=4", "max_epochs=1").replace("image_size=64", "image_size=16")
    code = code.replace("DataOptions()", small).replace('"trainer.max_steps": 300', few)
    exec(code, {})
    assert read("runs/demo/evaluation/meta.json")["step"] == 2


@pytest.mark.slow
def test_a_video_model_goes_through_train_study_and_compare(cli, cells_in_process):
    """The commands at the top of its config, with fewer clips, steps and seeds."""
    shutil.copytree(ROOT / "examples", "examples")
    source = Path("examples/my_video_model.py").read_text()
    assert len(source.splitlines()) < 80 and not re.search("(import|from) mvba", source)
    commands = re.findall(r"^# mvba (.*)", Path("examples/my_video_model.yaml").read_text(), re.M)
    brief = ["--data.val_scenes=1", "--data.test_scenes=3", "--data.image_size=16"]
    brief.append("--trainer.max_steps=2")
    for command, options in zip(commands, [brief, [*brief, "--seeds=1"], []], strict=True):
        cli(*command.split(), *options).ok()
    alone = read("runs/my_video_model/evaluation/summary.json")["video_fg_ari"]
    for folder in ("my_video_study", "my_video_compared"):
        scores = pd.read_csv(f"runs/{folder}/seeds.csv").query("arm != 'full'")["video_fg_ari"]
        assert scores.tolist() == pytest.approx([alone])
        assert "Video FG-ARI ↑ | Video mBO ↑" in Path(f"runs/{folder}/results.md").read_text()
