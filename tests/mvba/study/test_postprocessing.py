"""Every arm of a study or a comparison is on the same terms, and the results say which."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from scipy import stats

from mvba.cli import main
from mvba.report import comparison_figures, paper_figures
from tests.support import FIXTURES, TINY, InProcess, read

COARSE = f"{FIXTURES / 'published_habits.py'}:Coarse"


def write_study(path, **study):
    arms = {"full": None, "mine": {"model.architecture": COARSE}}
    Path(path).write_text(json.dumps({"study": {"seeds": 2, "arms": arms} | study}))
    return f"--config={path}"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("terms")
    config = write_study(folder / "design.yaml")
    with patch("mvba.study.launch.Popen", InProcess):
        assert main(["study", *TINY, config, f"--out={folder / 's'}"]) == 0
    return folder / "s"


def seeds(folder):
    return pd.read_csv(Path(folder, "seeds.csv"), index_col=["arm", "seed"])


@pytest.mark.slow
def test_a_study_has_no_post_processing_until_all_arms_get_it(cli, finished):
    shutil.copytree(finished, "s")
    raw = seeds("s")
    assert set(raw["postprocess"]) == {"none"} and "raw_mbo" not in raw
    cli("evaluate", "s/cells/full-seed0", "--postprocess=none", "--out=e").ok()
    assert raw.loc[("full", 0), "mbo"] == pytest.approx(read("e/summary.json")["mbo"])
    assert "Post-processing, for every arm: none" in Path("s/results.md").read_text()
    assert "arm: mine" in Path("s/cells/mine-seed1/config.yaml").read_text()

    assert " starts;" not in cli("study", "--out=s", "--postprocess=colours").ok().out
    refined = seeds("s")
    assert refined["raw_mbo"].tolist() == pytest.approx(raw["mbo"].tolist())
    assert (refined["mbo"] != raw["mbo"]).all()
    for name in ("results.md", "latex/results.tex", "latex/table1.tex", "report.html"):
        assert "for every arm: colours" in Path("s", name).read_text()
    rows = [line.split(" | ") for line in Path("s/results.md").read_text().splitlines()]
    assert [row[0] for row in rows[2:6]] == ["| full", "| full, raw", "| mine", "| mine, raw"]
    shown = float(rows[3][rows[0].index("mBO ↑")].split()[0])
    assert shown == pytest.approx(raw.loc["full", "mbo"].mean(), abs=0.01)


def test_effects_are_in_points_too(finished):
    rows = pd.read_csv(finished / "comparisons.csv").query("unit == 'seed'").set_index("metric")
    scores = 100 * seeds(finished)["mbo"]
    interval = stats.ttest_rel(scores["mine"], scores["full"]).confidence_interval()
    expected = [(scores["mine"] - scores["full"]).mean(), *interval]
    found = rows.loc["mbo", ["improvement_points", "points_low", "points_high"]]
    assert found.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    "study",
    [
        {"arms": {"full": {"postprocess": "edges"}, "baseline": None}},
        {"arms": {"full": {"postprocess.restarts": 1}, "baseline": None}},
        {"axes": {"postprocess.smoothing": [0, 4]}},
    ],
)
@pytest.mark.slow
def test_no_arm_gets_terms_of_its_own(cli, study):
    cli("study", write_study("s.yaml", **study), "--dry_run").refused("the same for all arms")


def test_an_arms_config_file_brings_no_post_processing(cli):
    from mvba.config.reading import build
    from mvba.study.design import expand
    from mvba.study.options import StudyConfig

    arms = {"fine": {"config": "photos_fine"}, "full": None}
    cells, _ = expand(build({"study.arms": arms}, kind=StudyConfig))
    assert not any(cell.config.postprocess.steps(is_video=True) for cell in cells)


def test_restarts_are_refused_unless_every_arm_can_have_them(cli):
    given = [*TINY, write_study("s.yaml"), "--postprocess.restarts=1", "--out=s"]
    cli("study", *given).refused("arm mine", "postprocess.restarts")


@pytest.mark.slow
def test_compare_takes_raw_scores_or_those_that_all_inputs_share(cli, finished):
    trained = Path("refined")
    cli("train", *TINY, "--postprocess=colours", "--postprocess.restarts=1", "--out", trained).ok()
    mine = finished / "cells/mine-seed0"
    cli("compare", trained, mine, "--out=c").ok()
    ours = read(trained / "evaluation/summary.json")
    assert seeds("c").loc[("full", 0), "mbo"] == pytest.approx(ours["raw_mbo"]) != ours["mbo"]
    baselines = pd.read_csv("c/baselines.csv", index_col="method")["mbo"].dropna()
    floors = [trained / "evaluation/floors_raw.csv", mine / "evaluation/floors.csv"]
    expected = pd.concat([pd.read_csv(file, index_col=0) for file in floors]).loc["mbo"].max()
    assert baselines.to_dict() == pytest.approx(expected[baselines.index].to_dict())
    assert all(name in Path("c/results.md").read_text() for name in baselines.index)

    cli("compare", trained, mine, "--postprocess=colours", "--out=c").refused("differs", "restarts")
    same = ["--postprocess=colours", "--postprocess.restarts=0", "--allow_imports"]
    cli("evaluate", trained, *same, "--out=a").ok()
    cli("evaluate", mine, *same, "--out=b").ok()
    cli("compare", "a", "b", "--postprocess=edges", "--out=c").refused("--postprocess edges")
    cli("compare", "a", "b", "--postprocess=colours", "--out=c").ok()
    assert seeds("c").loc[("full", 0), "mbo"] == pytest.approx(read("a/summary.json")["mbo"])


@pytest.mark.parametrize(
    "draw", [comparison_figures.learning_curves, paper_figures.curves_with_bands]
)
@pytest.mark.slow
def test_a_figure_shows_every_arm_whole_and_in_its_own_style(draw):
    history = pd.DataFrame({"val/fg_ari": [0.1, 0.2]}, pd.Index([1, 2], name="step"))
    arms = [f"a_rather_long_name_of_an_arm,optimizer.lr=0.00{n},model.slots=7" for n in range(14)]
    figure = draw({arm: [history] for arm in arms})
    FigureCanvasAgg(figure).draw()
    (legend,) = figure.legends
    box = legend.get_window_extent()
    assert figure.bbox.contains(box.x0, box.y0) and figure.bbox.contains(box.x1, box.y1)
    assert not box.overlaps(figure.axes[0].get_window_extent())
    assert len({(line.get_color(), line.get_linestyle()) for line in legend.get_lines()}) == 14
