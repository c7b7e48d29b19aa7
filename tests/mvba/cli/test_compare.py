import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_rel

from mvba.report.latex import escaped
from tests.support import TINY, read


def write(name, seed, **columns):
    values = 1 + np.random.RandomState(seed).rand(30)
    table = pd.DataFrame({"index": range(30), "mse": values, **columns})
    table.to_csv(f"{name}.csv", index=False)
    return table


@pytest.mark.slow
def test_the_published_tables(cli, shared_data):
    cli("compare", *sorted((shared_data / "published_scores").glob("*.csv")), "--out", "c").ok()
    ours = pd.read_csv("c/comparisons.csv")
    theirs = read(shared_data / "published_tests.json")
    assert len(ours) == 84
    for row in ours.itertuples():
        paper = theirs[row.metric][f"{row.a}_vs_{row.b}"]
        expected = paper["t_statistic"], paper["cohen_d"], paper["improvement_percent"]
        assert (row.t, row.cohen_d, row.improvement_percent) == pytest.approx(expected, rel=1e-5)
        assert row.p == pytest.approx(paper["p_value"], rel=1e-3, abs=1e-300)
        width = paper["ci_upper"] - paper["ci_lower"]
        assert (row.ci_low, row.ci_high) == pytest.approx(
            (paper["ci_lower"], paper["ci_upper"]), abs=0.15 * width
        )
    groups = ours[ours["metric"] == "mse"]["group"].value_counts().to_dict()
    assert groups == {
        "architecture only": 6,
        "enhancement effect": 3,
        "enhanced models": 6,
        "cross-type": 6,
    }
    page = Path("c/report.html").read_text()
    for text in (
        "1.1736 ± 0.4620",
        "0.3353 ± 0.1791",
        "0.7141 ± 0.2923",
        "checkpoints and not methods",
    ):
        assert text in page


def test_rows_pair_by_index_and_names_keep_their_order(cli):
    write("zeta", 0).sample(frac=1, random_state=0).to_csv(
        "alpha.csv", index=False, sep=";", decimal=","
    )
    write("full", 1), write("baseline", 2)
    cli("compare", "full.csv", "zeta.csv", "baseline.csv", "alpha.csv", "--out", "c").ok()
    assert pd.read_csv("c/summary.csv")["arm"].tolist() == ["baseline", "zeta", "full", "alpha"]
    row = pd.read_csv("c/comparisons.csv").set_index(["a", "b"]).loc["zeta", "alpha"]
    assert (row.note, row.p) == ("identical scores", 1)


@pytest.mark.rendered
@pytest.mark.slow
def test_users_names_stay_text(cli):
    write("=a_$x$", 0, own=range(30)), write("<i>b&", 1, own=range(1, 31))
    assert "Not compared: own" in cli("compare", "=a_$x$.csv", "<i>b&.csv", "--out", "c").ok().out
    assert "<i>b&" not in Path("c/report.html").read_text()
    assert r"=a\_\$x\$" in Path("c/latex/table1.tex").read_text()
    assert pd.read_csv("c/comparisons.csv")["a"][0] == "'=a_$x$"
    cli("compare", "=a_$x$.csv", "<i>b&.csv", "--out", "c", "--higher_is_better=own").ok()
    assert pd.read_csv("c/comparisons.csv")["improvement_percent"][1] == pytest.approx(100 / 14.5)


@pytest.mark.slow
def test_what_cannot_be_paired_is_refused_by_name(cli, trained):
    write("a", 0)[1:].to_csv("short.csv", index=False)
    write("a", 0).drop(columns="index").to_csv("bare.csv", index=False)
    write("twice", 0, index=[0, *range(29)])
    cli("compare", "a.csv", "short.csv", "--out", "c").refused(
        "a.csv", "short.csv", "different images"
    )
    cli("compare", "a.csv", "bare.csv", "--out", "c").refused("bare.csv", "index")
    cli("compare", "a.csv", "twice.csv", "--out", "c").refused("twice.csv, line 3", "twice")
    cli("train", *TINY, "--data.seed=1", "--out", "other").ok()
    cli("compare", trained, "other", "--out", "c").refused(trained, "other", "different test sets")
    Path("other/evaluation/meta.json").unlink()
    cli("compare", trained, "other", "--out", "c").refused("other", "not finished")
    assert not Path("c").exists()


@pytest.mark.slow
def test_a_run_meets_a_csv_only_through_a_mapping(cli, trained):
    ours = pd.read_csv(trained / "evaluation/per_image.csv", dtype=str)
    ours[["index", "paper_mse", "l1"]].rename(columns={"paper_mse": "mse"}).to_csv(
        "theirs.csv", index=False
    )
    cli("compare", trained, "theirs.csv", "--out", "c").refused("theirs.csv", "--columns")
    cli("compare", trained, "theirs.csv", "--out", "c", "--columns=mse=paper_mse").ok()
    assert pd.read_csv("c/comparisons.csv")[["metric", "note"]].values.tolist() == [
        ["paper_mse", "identical scores"]
    ]


@pytest.mark.slow
def test_a_copy_of_a_run_is_not_another_seed(cli, trained):
    shutil.copytree(trained, "copy")
    cli("compare", trained, "copy", "--out", "c").ok()
    assert set(pd.read_csv("c/comparisons.csv")["unit"]) == {"image"}


@pytest.mark.parametrize("ids", [range(100, 130), [f"{n}.png" for n in range(30)]])
@pytest.mark.parametrize("numbered", [lambda x: x, pd.DataFrame.reset_index])
def test_rows_pair_by_their_id_and_not_by_pandas_numbers(ids, numbered, cli):
    table = write("a", 0, image_id=ids).drop(columns="index")
    numbered(table).to_csv("a.csv")
    numbered(table.sample(frac=1, random_state=0).reset_index(drop=True)).to_csv("b.csv")
    assert "paired by image_id" in cli("compare", "a.csv", "b.csv", "--out", "c").ok().out
    assert pd.read_csv("c/comparisons.csv")["note"].tolist() == ["identical scores"]


def test_an_arms_name_may_differ_in_letter_case(cli):
    rows = ["mine,0,0.9", "MINE,1,0.8", "full,0,0.5", "full,1,0.6"]
    Path("results.csv").write_text("\n".join(["arm,seed,fg_ari", *rows]))
    cli("compare", "results.csv", "--metric=fg_ari", "--out=out").ok()
    assert pd.read_csv("out/seeds.csv")["arm"].value_counts().to_dict() == {"mine": 2, "full": 2}


def test_one_seeds_mean_has_no_spread(cli):
    rows = ["mine,0,0.9", "full,0,0.5", "full,1,0.6", "plain,0,0.3", "plain,1,0.4"]
    Path("results.csv").write_text("\n".join(["arm,seed,fg_ari", *rows]))
    said = cli("compare", "results.csv", "--metric=fg_ari", "--out=out").ok().out
    mine = pd.read_csv("out/summary.csv", index_col="arm").loc["mine"]
    assert (mine["spread_over"], mine["n"]) == ("seeds", 1)
    assert np.isnan(mine["std"])

    table = Path("out/results.md").read_text(encoding="utf-8")
    assert "| mine | **0.900** |" in table
    assert "| full | 0.550 ± 0.071 |" in table
    assert "over 2 seeds. A score without ± is of one seed." in table
    assert "images" not in table
    for text in said, Path("out/report.html").read_text(encoding="utf-8"):
        assert "1 seed" in text
        assert "0.9000 ±" not in text
        assert "0.9 ±" not in text


def results_by_arm_and_seed(with_images):
    draws = np.random.RandomState(0)
    levels = {"theirs": 0.7, "mine": 0.8}
    rows = [
        {"arm": arm, "seed": seed, "index": index, "fg_ari": level + 0.05 * draws.randn()}
        for arm, level in levels.items()
        for seed in (3, 1, 2, 4)
        for index in range(6 if with_images else 1)
    ]
    table = pd.DataFrame(rows).sample(frac=1, random_state=0)
    return table if with_images else table.drop(columns="index")


@pytest.mark.parametrize("with_images", [True, False])
def test_a_csv_with_arms_and_seeds_gets_the_statistics_by_seed(with_images, cli):
    table = results_by_arm_and_seed(with_images)
    table.to_csv("results.csv", index=False)
    said = cli("compare", "results.csv", "--contrasts=theirs:mine", "--out=c").ok().out
    assert "which test set" in said
    means = table.pivot_table("fg_ari", "seed", "arm")
    rows = pd.read_csv("c/comparisons.csv")
    (row,) = rows[rows["unit"] == "seed"].itertuples()
    assert row.n == 4 and row.p == pytest.approx(ttest_rel(means["theirs"], means["mine"]).pvalue)
    assert (rows["unit"] == "image").any() == with_images

    pd.concat([table, table[:1]]).to_csv("results.csv", index=False)
    cli("compare", "results.csv", "--out=c").refused("results.csv", "twice")


@pytest.mark.slow
def test_a_csv_meets_a_run_on_a_metric_that_means_one_thing(cli, trained):
    pd.DataFrame({"index": range(7), "fg_ari": 0.5, "mse": 1}).to_csv("theirs.csv", index=False)
    cli("compare", trained, "theirs.csv", "--out=c").refused("--columns")
    cli("compare", trained, "theirs.csv", "--metric=fg_ari", "--out=c").ok()
    assert set(pd.read_csv("c/comparisons.csv")["metric"]) == {"fg_ari"}


def test_latex_spells_out_the_signs_that_pdflatex_lacks():
    assert escaped("k≥5 λ≈1 Ω é 猫") == r"k$\geq$5 $\lambda$$\approx$1 $\Omega$ é U+732B"


def write_fg_ari(file, scores_by_arm):
    rows = [
        {"arm": arm, "seed": seed, "fg_ari": score}
        for arm, scores in scores_by_arm.items()
        for seed, score in enumerate(scores)
    ]
    pd.DataFrame(rows).to_csv(file, index=False)


def test_a_verdict_says_when_only_holms_correction_withholds_it(cli):
    scores = {"theirs": [0.5, 0.5, 0.5], "mine": [0.57, 0.6, 0.63], "copy": [0.4, 0.6, 0.5]}
    write_fg_ari("results.csv", scores)
    p = ttest_rel(scores["mine"], scores["theirs"]).pvalue
    p_holm = 2 * p  # it is the smaller p of two planned contrasts
    assert p < 0.05 < p_holm

    cli("compare", "results.csv", "--contrasts=theirs:mine,theirs:copy", "--out=both").ok()
    page = Path("both/report.html").read_text()
    assert page.count("The interval leaves out zero") == 1
    assert f"but p is {p_holm:.2g} after" in page

    cli("compare", "results.csv", "--contrasts=theirs:mine", "--out=one").ok()
    assert "The interval leaves out zero" not in Path("one/report.html").read_text()


def test_a_report_opens_with_its_verdict_and_has_one_appendix(cli):
    scores = {"theirs": [0.50, 0.52, 0.49], "mine": [0.70, 0.73, 0.68], "copy": [0.4, 0.6, 0.5]}
    write_fg_ari("results.csv", scores)
    cli("compare", "results.csv", "--contrasts=theirs:mine,theirs:copy", "--out=c").ok()
    page = Path("c/report.html").read_text()
    opening = page.partition("</h1>")[2].partition('<p class="note">')[0]
    assert "mine is better than theirs. Over 3 seeds, FG-ARI is 0.703 for mine" in opening
    assert "These seeds cannot tell whether copy is better than theirs" in opening
    assert page.count("<details") == 1
