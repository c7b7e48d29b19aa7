"""Tables and figures that are ready to submit, and scores under shifts."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from datamodules import DataOptions, SceneDataModule
from mvba.cli import main
from mvba.report.paper_table import decimals
from tests.support import TINY, read

HELD = "--data.held_out=red circle,blue square"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Its cells are trained here, which is quicker than in processes of their own."""
    out = tmp_path_factory.mktemp("paper") / "study"
    for name in (f"{arm}-seed{seed}" for arm in ("baseline", "full") for seed in range(2)):
        arm, seed = name.split("-seed")
        given = [f"--model.variant={arm}", f"--seed={seed}", f"--out={out}/cells/{name}"]
        assert main(["train", *TINY, HELD, "--postprocess=none", *given]) == 0
    arms = ["--study.arms=baseline,full", "--seeds=2", "--study.shifts=textures"]
    assert main(["study", *TINY, HELD, *arms, f"--out={out}"]) == 0
    return out


@pytest.mark.slow
def test_the_table_has_names_arrows_floors_and_the_best_in_bold(study):
    head, _, *rows, _, caption = (study / "results.md").read_text().splitlines()
    assert head == "|  | MSE (norm.) ↓ | FG-ARI ↑ | mBO ↑ | mIoU ↑ |"
    assert "standard deviation over 2 seeds" in caption
    cells = {row.split(" | ")[0][2:]: row.split(" | ")[1] for row in rows}
    means = pd.read_csv(study / "seeds.csv").groupby("arm")["paper_mse"].agg(["mean", "std"])
    means.loc["mean image", "mean"] = pd.read_csv(
        study / "cells/full-seed0/evaluation/floors.csv", index_col=0
    ).loc["paper_mse", "mean image"]
    assert [name for name in cells if cells[name].startswith("**")] == [means["mean"].idxmin()]
    for name, expected in means.iterrows():
        figures = re.findall(r"\d+\.?(\d*)", cells[name])
        found = list(map(float, re.findall(r"[\d.]+", cells[name])))
        assert found == pytest.approx(expected.dropna().tolist(), abs=0.51 * 10 ** -len(figures[0]))


@pytest.mark.parametrize(("spread", "places"), [(0.0123, 3), (0.46, 2), (12.0, 0), (0.0, 1)])
def test_digits_follow_the_uncertainty(spread, places):
    assert decimals(pd.Series([spread]), pd.Series([31.4159])) == places


def write_scores():
    base = np.random.RandomState(0).rand(40)
    for name, shift in {"a_1%": 0, "b&[é]": -0.2, "c#$^~": 0}.items():
        noise = np.random.RandomState(len(name)).randn(40) / 100
        table = pd.DataFrame({"mse": 1 + base + shift + noise - noise.mean(), "psnr": base})
        table.to_csv(f"{name}.csv", index_label="index")
    return sorted(Path().glob("*.csv"))


def test_only_a_significant_difference_is_marked(cli):
    cli("compare", *write_scores(), "--table=mse", "--out=c").ok()
    rows = Path("c/results.md").read_text().splitlines()[2:5]
    assert [row.endswith("\\* |") for row in rows] == [False, True, False]
    cli("compare", *write_scores(), "--table=miou", "--out=c").refused("table", "miou")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.slow
def test_the_latex_compiles_within_its_margins(study, cli):
    cli("compare", *write_scores(), "--out=c").ok()
    body = [rf"\input{{{folder}/latex/results.tex}}" for folder in (study, "c")]
    body += [rf"\includegraphics{{{file}}}\par" for file in study.glob("figures/column_*.pdf")]
    Path("page.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        + "\n".join(body)
        + r"\end{document}"
    )
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "page.tex"], input="", capture_output=True, text=True
    )
    assert len(body) == 4 and done.returncode == 0 and "Overfull" not in done.stdout, done.stdout


@pytest.mark.slow
def test_a_shift_equals_an_evaluation_with_its_options(study, cli):
    run = study / "cells/full-seed0"
    assert "unseen_combinations" in cli("evaluate", run, "--shifts=all", "--out=e").ok().out
    more = ["--data.min_objects=5", "--data.max_objects=6", "--model.slots=5"]
    cli("evaluate", run, *more, "--out=more").ok()
    table = pd.read_csv("e/shifts.csv", index_col=["shift", "metric"])["drop"]
    before = read("e/summary.json")
    after = read("more/summary.json")
    assert table["more_objects", "mse"] == pytest.approx(after["mse"] - before["mse"])
    assert table["more_objects", "miou"] == pytest.approx(before["miou"] - after["miou"])
    colours = read("e/shifts/unseen_colours/meta.json")["config"]["data"]["colours"]
    assert len(colours) == 8 and not set(colours) & set(DataOptions().colours)
    cli("evaluate", "mvba-full", "--shifts=unseen_combinations", "--out=x").refused("data.held_out")


@pytest.mark.slow
def test_a_study_has_each_arms_drop(study):
    drops = [
        pd.read_csv(file, index_col="metric").loc["mse", "drop"]
        for file in study.glob("cells/full-*/evaluation/shifts.csv")
    ]
    row = pd.read_csv(study / "shifts.csv", index_col=["arm", "metric"]).loc["full", "mse"]
    assert row["drop"] == pytest.approx(np.mean(drops)) and row["seeds"] == 2
    assert row["ci_high"] - row["drop"] == pytest.approx(12.706 * np.ptp(drops) / 2, rel=1e-3)


def test_held_out_combinations_are_drawn_only_when_asked():
    def looks(**options):
        scenes = SceneDataModule(
            DataOptions(held_out=["red circle", "blue square"], **options)
        ).scenes("test")
        return {(item.colour, item.shape) for at in range(150) for item in scenes[at].objects}

    unseen = {((255, 0, 0), "circle"), ((0, 0, 255), "square")}
    assert looks(draw_held_out=True) == unseen and len(looks() - unseen) == len(looks()) == 22
