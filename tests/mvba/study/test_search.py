"""`study.search` chooses on validation, and only its choice meets the test set."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

from tests.support import TINY, read

pytestmark = pytest.mark.slow

GREY = """
import torch

class Net(torch.nn.Module):
    def __init__(self, level: float = 0.5, offset: float = 0.0):
        super().__init__()
        self.level = level + offset
        self.shift = torch.nn.Parameter(torch.zeros(()))

    def forward(self, images):
        grey = torch.zeros_like(images) + self.level + 1e-6 * self.shift
        if self.level > 5 and self.training:
            grey = grey * torch.nan
        return {"masks": (images[:, 0] > 0.5).long(), "reconstruction": grey.clamp(0, 1)}
"""
LEVEL = "model.architecture.init_args.level"


@pytest.fixture
def plan(cells_in_process):
    """A dark grey suits the validation images, and a light one the test images."""
    random = np.random.default_rng(0)
    for split, level in {"train": 0.5, "val": 0.2, "test": 0.8}.items():
        Path("set", split).mkdir(parents=True)
        for number in range(4):
            pixels = 255 * level + random.integers(-40, 41, (16, 16, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(f"set/{split}/{number}.png")
    Path("grey.py").write_text(GREY)

    def write(**study):
        config = {
            "model": {"architecture": "grey.py:Net"},
            "data": {"root": "set", "image_size": 16, "batch_size": 2},
            "trainer": {"max_steps": 1},
            "study": {"seeds": 1, "metric": "mse", "arms": {"plain": {}}} | study,
        }
        Path("plan.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        return ["study", "--config=plan.yaml", "--out=study"]

    return write


def cells_with_test_scores():
    return sorted(path.parent.name for path in Path("study/cells").glob("*/evaluation"))


def test_each_arm_gets_its_own_winner_and_no_loser_is_tested(cli, plan):
    arms = {"plain": {}, "darker": {"model.architecture.init_args.offset": -0.6}}
    cli(*plan(arms=arms, search={LEVEL: [0.8, 0.2]})).ok()
    search = pd.read_csv("study/search.csv")
    assert search.loc[search["chosen"], ["arm", LEVEL]].values.tolist() == [
        ["plain", 0.2],
        ["darker", 0.8],
    ]
    noise = (40 / 255) ** 2 / 3
    assert search["val_mse"].tolist() == pytest.approx(np.add([0.36, 0, 0, 0.04], noise), abs=0.01)
    assert pd.read_csv("study/seeds.csv")["mse"].tolist() == pytest.approx([0.368] * 2, abs=0.01)
    assert (
        len(cells_with_test_scores()) == 2
        and "What was tried" in Path("study/report.html").read_text()
    )
    assert "starts" not in cli("study", "--out=study").ok().out


def test_nothing_is_tested_while_the_choice_is_open_and_a_diverged_candidate_loses(cli, plan):
    command = plan(search={LEVEL: [0.8, 9.0, 0.3]})
    cli(*command, "--cell=0").ok()
    assert cli(*command, "--report_only").status and not cells_with_test_scores()
    cli(*command)
    search = pd.read_csv("study/search.csv")
    assert search["chosen"].tolist() == [False, False, True]
    assert search["diverged"].tolist() == [0, 1, 0] and len(cells_with_test_scores()) == 1

    done = cli(*plan(search={LEVEL: [0.3, 0.2]})).ok()
    assert "was an earlier choice" in done.out


@pytest.mark.parametrize(
    ("study", "words"),
    [
        ({"search": {"data.image_size": [16, 32]}}, "validation images"),
        ({"search": {"optimizer.lr": 0.1}}, "needs a list"),
        ({"search": {"postprocess.smoothing": [0, 4]}}, "same for all arms"),
        ({"search": {LEVEL: [0, 1]}, "axes": {LEVEL: [0, 1]}}, "is an axis too"),
        ({"search": {LEVEL: [0, 1]}, "arms": {"a": {LEVEL: 0}}}, "same candidates"),
        ({"search": {"trainer.log_every": [1, 2]}}, "no effect"),
    ],
)
def test_a_search_that_cannot_be_judged_is_refused(cli, plan, study, words):
    cli(*plan(**study)).refused("study.search", words)
    assert not Path("study").exists()


def test_a_run_is_tuned_on_validation_listed_and_then_tested(cli, trained):
    cli("train", *TINY, "--trainer.evaluate_on=val", "--out=runs/tuned").ok()
    assert not Path("runs/tuned/evaluation").exists()
    on_val = read("runs/tuned/evaluation-val/summary.json")
    logged = pd.read_csv("runs/tuned/metrics.csv").iloc[-1]
    assert on_val["mse"] == pytest.approx(logged["val/mse"], rel=1e-4)
    cli("evaluate", trained, "--split=val", "--out=on_val").ok()
    assert read("on_val/summary.json")["mse"] == pytest.approx(on_val["mse"])

    line = cli("runs").ok().out.splitlines()[1].split()
    assert line[:5] == ["tuned", "full", "0", "6/6", "finished"] and f"{on_val['mse']:.4f}" in line
    cli("compare", "runs", "--out=compared").refused("test scores")

    cli("train", "--resume=runs/tuned", "--trainer.evaluate_on=test").ok()
    assert read("runs/tuned/evaluation/summary.json") == read(trained / "evaluation/summary.json")
    cli("train", *TINY, "--model.variant=baseline", "--out=runs/later/other").ok()
    cli("compare", "runs", "--out=compared").ok()
    assert set(pd.read_csv("compared/seeds.csv")["arm"]) == {"baseline", "full"}
