"""No command replaces a file that it did not write, and no result outlives its code."""

import shutil
from pathlib import Path

import pytest

from tests.datamodules.readers.writers import WRITERS, drawn, put
from tests.support import FIXTURES, TINY, TINY_RUN, read, snapshot

MODEL = """
import torch
from helper import sharpened

GAIN = 1.0

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 3, 1)

    def forward(self, x):
        masks = sharpened(GAIN * self.conv(x)).softmax(1)
        return {"masks": masks, "reconstruction": masks}
"""
MINE = "--model.architecture=mine.py:Net"


@pytest.fixture
def commands(trained):
    WRITERS["index masks"](drawn(), list)
    for name in ("a.csv", "b.csv"):
        shutil.copy(trained / "evaluation/per_image.csv", name)
    return {
        "data": ["data", "--data.root=data"],
        "evaluate": ["evaluate", trained],
        "predict": ["predict", trained, "data/test/images/0.PNG"],
        "compare": ["compare", "a.csv", "b.csv"],
        "train": ["train", *TINY, "--data.root=data"],
        "study": ["study", *TINY, "--study.arms=full", "--seeds=1"],
    }


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(("data", name) for name in ("manifest.csv", "summary.csv")),
        *(("evaluate", name) for name in ("summary.json", "meta.json", "per_clip.csv")),
        *(("predict", name) for name in ("report.html", "0_overlay.png")),
        *(("compare", name) for name in ("cost.csv", "latex/by_image_x.tex", "results.md")),
        *(("train", name) for name in ("manifest.csv", "run.json")),
        ("study", "summary.csv"),
    ],
)
def test_a_users_file_in_the_way_is_named_and_kept(command, name, commands, cli):
    put(f"out/{name}", "mine")
    said = cli(*commands[command], "--out=out")
    assert said.status == 1 and name in said.err.splitlines()[-1]
    assert snapshot("out") == {Path("out", name): b"mine"}


@pytest.mark.parametrize("command", ["data", "evaluate", "predict", "compare"])
@pytest.mark.slow
def test_results_replace_themselves_until_one_is_edited(command, commands, cli):
    put("out/figures/notes.pdf", "mine")
    for _ in range(2):
        cli(*commands[command], "--out=out").ok()
    put("out/report.html", "edited")
    before = snapshot("out")
    assert "report.html was edited" in cli(*commands[command], "--out=out").err
    assert snapshot("out") == before and before[Path("out/figures/notes.pdf")] == b"mine"


@pytest.mark.slow
def test_no_table_of_an_earlier_evaluation_stays(cli, trained):
    cli("evaluate", trained, "--shifts=textures", "--postprocess=edges", "--out=out").ok()
    cli("evaluate", trained, "--postprocess=none", "--out=out").ok()
    assert not {"shifts.csv", "floors_raw.csv"} & {path.name for path in Path("out").iterdir()}


@pytest.mark.slow
def test_the_results_of_an_older_release_are_set_aside(cli, trained):
    shutil.copytree(FIXTURES / "release_3/video_run_evaluation", "out")
    put("out/shifts.csv", "mine")
    before = {path.name: content for path, content in snapshot("out").items()}
    cli("evaluate", trained, "--out=out").ok()
    assert {x.name: content for x, content in snapshot("out/earlier-results-1").items()} == before


@pytest.fixture
def own_model():
    put("mine.py", MODEL)
    put("helper.py", "def sharpened(x):\n    return 2 * x\n")


@pytest.mark.parametrize(("file", "old"), [("mine.py", "1.0"), ("helper.py", "2")])
@pytest.mark.slow
def test_a_finished_run_is_not_passed_off_as_the_edited_codes(file, old, own_model, cli):
    cli("train", *TINY_RUN, MINE, "--out=run").ok()
    before = read("run/evaluation/summary.json")
    assert "already finished" in cli("train", *TINY_RUN, MINE, "--out=run").ok().out

    put(file, Path(file).read_text().replace(old, "3"))
    cli("train", *TINY_RUN, MINE, "--out=run").refused(file.removesuffix(".py"), "has changed")
    assert "evaluation-last-" in cli("evaluate", "run", "--allow_imports").ok().out
    assert read("run/evaluation/summary.json") == before


@pytest.mark.slow
def test_a_study_does_not_report_cells_of_other_code(own_model, cli, cells_in_process):
    put("study.yaml", "study: {arms: {mine: {model.architecture: 'mine.py:Net'}}, seeds: 1}")
    study = "study", *TINY_RUN, "--config=study.yaml", "--out=study"
    cli(*study).ok()
    put("mine.py", MODEL.replace("1.0", "3"))
    assert "mine.py:Net has changed" in cli(*study, "--seeds=2").err
    assert not Path("study/cells/mine-seed1").exists()
