"""The figures in the README and the findings are those of the files in docs/results."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks import paper_claims_page, scorecards
from tests.support import ROOT

RESULTS = ROOT / "docs" / "results"
# A number with decimals, but not a version such as 2.14.1.
FIGURE = r"(?<![\w.])[-+]?\d+\.\d+(?![.\d]*\.\d)"
SETTINGS = ("α of 1.6", "α down to 0.25")  # numbers that were chosen, and not measured


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8").replace("−", "-")


def sections():
    _, *found = re.split(r"^## ", text_of("docs/findings.md"), flags=re.MULTILINE)
    return [*found, re.search(r"(?s)## (Results.*?)\n## ", text_of("README.md"))[1]]


def paired(first, second):
    """The mean of first - second, and its 95% interval."""
    return np.array(
        [(first - second).mean(), *stats.ttest_rel(first, second).confidence_interval()]
    )


def power_law_gains():
    runs = pd.read_csv(RESULTS / "power_law.csv", index_col=["study", "arm", "seed"]).sort_index()
    planned = {
        "power_law": ["full_fixed", "feature", "spatial"],
        "controls": ["constant", "below_one", "gain", "wide"],
        "power_law_textured": ["full_fixed"],
        "power_law_plain": ["full_fixed"],
    }
    for study, arms in planned.items():
        for arm in arms:
            other, full = (runs.loc[study, name]["paper_mse"] for name in (arm, "full"))
            yield 100 * paired(other, full) / other.mean()


def figures_from(name):
    """The numbers in a file, or for a file of single runs the statistics that the docs quote."""
    table = pd.read_csv(RESULTS / name)
    if name == "power_law.csv":
        return np.concatenate(list(power_law_gains()))
    if name == "power_law_probes.csv":
        by_arm = table.pivot(index="seed", columns="arm", values="shape_linear_mask")
        return paired(by_arm["full"], by_arm["full_fixed"])
    if name == "slot_rivals.csv":
        by_arm = table.pivot(index="seed", columns="arm", values="fg_ari")
        return [*by_arm.mean(), *100 * paired(by_arm["slot_attention"], by_arm["full"])]
    if name == "slots_or_synchrony.csv":
        by_arm = table.pivot(index=["scenes", "seed"], columns="arm", values="fg_ari")
        gap = paired(by_arm["full"]["outlines"], by_arm["synchrony"]["outlines"])
        return [*by_arm.groupby("scenes").mean().stack(), *100 * gap]
    return table.select_dtypes("number").stack().dropna()


@pytest.mark.parametrize("section", sections(), ids=lambda text: text.partition("\n")[0])
def test_each_figure_is_in_a_file_that_its_section_links_to(section):
    files = re.findall(r"results/(\w+\.csv)", section)
    known = np.concatenate([figures_from(name) for name in files])
    for setting in SETTINGS:
        section = section.replace(setting, "")
    section = section.replace(paper_claims_page.markdown(), "")  # it has a test of its own
    figures = re.findall(FIGURE, re.sub(r"`[^`]*`", "", section))
    for figure in figures:
        half_a_digit = 0.5 * 10 ** -len(figure.partition(".")[2])
        assert np.abs(known - float(figure)).min() <= half_a_digit + 1e-9, figure


@pytest.mark.parametrize(
    ("page", "heading", "name"),
    [
        ("findings", "| option |", "objects.csv"),
        ("findings", "| method | raw |", "photographs.csv"),
        ("findings", "| model and score |", "video.csv"),
        ("findings", "| model | `patches`", "patches_and_dots.csv"),
        ("findings", "| task and planted models |", "verdicts.csv"),
        ("data", "| images | other images dropped |", "leaks.csv"),
    ],
)
def test_a_table_has_the_rows_of_its_file(page, heading, name):
    text = text_of(f"docs/{page}.md")
    _, _, *lines = text[text.index(heading) :].partition("\n\n")[0].splitlines()
    rows = pd.read_csv(RESULTS / name).select_dtypes("number")
    rows = rows.drop(columns=["seeds", "seconds a seed"], errors="ignore")
    assert len(lines) >= 3
    for line, (_, row) in zip(lines, rows[: len(lines)].iterrows(), strict=True):
        shown = re.findall(r"\d[\d.]*", line.split(" | ", 1)[1])
        assert list(map(float, shown)) == row.dropna().tolist(), line


def test_the_power_laws_table_has_the_gains_in_order():
    shown = re.findall(r"\| ([-+][\d.]+ \[.*?\]) \|", text_of("docs/findings.md"))
    assert shown == ["{:+.1f} [{:+.1f}, {:+.1f}]".format(*gain) for gain in power_law_gains()]


@pytest.mark.parametrize("page", ["README.md", "docs/reproduced.md"])
def test_the_table_of_the_seven_variants_is_that_of_the_recorded_cells(page):
    assert paper_claims_page.markdown() in text_of(page)


def test_the_verdicts_in_the_docs_are_those_of_the_recorded_cells():
    assert paper_claims_page.verdicts() in text_of("docs/reproduced.md")


def test_the_prose_on_the_seven_variants_follows_from_all_27_cells():
    cells = pd.read_csv(RESULTS / "paper_claims.csv")
    mse = cells.pivot(index="seed", columns="arm", values="paper_mse")
    assert mse.shape == (3, 9)
    assert mse.notna().all(axis=None)
    assert set(mse.idxmin(axis="columns")) == {"sound_baseline"}

    def gain_in_percent(before, after):
        return 100 * paired(mse[before], mse[after]) / mse[before].mean()

    readme = text_of("README.md").replace("\n", " ")
    reproduced = text_of("docs/reproduced.md").replace("\n", " ")

    gain_of_full, _, _ = gain_in_percent("baseline", "full")
    gain_of_weighted_mean, _, _ = gain_in_percent("baseline", "sound_baseline")
    for text in (readme, reproduced):
        assert f"a {gain_of_full:.0f}% lower error" in text
        assert f"by {gain_of_weighted_mean:.0f}%" in text

    gain, low, high = gain_in_percent("full_fixed", "full")
    assert f"is {gain:.0f}%, and its interval, from {low:+.0f}% to {high:+.0f}%" in reproduced


def test_the_verdicts_on_the_seven_variants_are_paired_t_tests(tmp_path):
    arms = ["baseline", "spatial", "feature", "full", "full_fixed", "sound_baseline", "sound_full"]
    levels = [1.2, 0.6, 0.5, 0.3, 0.3, 0.1, 0.1]
    noise = 0.01 * np.random.RandomState(0).randn(3, len(arms))
    mse = pd.DataFrame(levels + noise, columns=arms).rename_axis(index="seed", columns="arm")
    mse.stack().rename("paper_mse").to_csv(tmp_path / "cells.csv")

    _, _, *lines = paper_claims_page.verdicts(tmp_path / "cells.csv").splitlines()
    rows = {line.split(" | ")[0].strip("| "): line for line in lines}
    if_additive = mse["spatial"] + mse["feature"] - mse["baseline"]
    expected = {"synergy": (paired(if_additive, mse["full"]), "exploratory")}
    for a, b, verdict in [
        ("baseline", "full", "better"),
        ("sound_baseline", "full", "worse"),
        ("sound_baseline", "sound_full", "inconclusive"),
        ("full_fixed", "full", "inconclusive"),
    ]:
        expected[f"`{b}` against `{a}`"] = paired(mse[a], mse[b]), verdict
    assert rows.keys() == expected.keys()
    for name, (gain, verdict) in expected.items():
        assert "| {:+.2f} [{:+.2f}, {:+.2f}] |".format(*gain) in rows[name]
        assert rows[name].endswith(f"| {verdict} |")


def test_the_scorecards_table_is_that_of_its_files():
    assert scorecards.markdown(scorecards.read_cards()) in text_of("docs/scorecard.md")


def test_every_file_has_its_commit_and_command():
    listed = re.findall(r"^\| (`.*?`) \|", text_of("docs/results/README.md"), re.MULTILINE)
    files = {x.name for x in RESULTS.iterdir() if x.suffix not in (".png", ".md")}
    assert set(re.findall(r"`(.*?)`", " ".join(listed))) == files
