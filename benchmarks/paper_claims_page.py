"""Makes the tables and the figures of `paper_claims` in the docs from docs/results."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.doc_tables import DOCS, markdown_table, replace_table
from mvba.config.files import read_settings
from mvba.config.reading import build
from mvba.study.ablation import VARIANTS
from mvba.study.analysis import analyse
from mvba.study.answers import planned_rows
from mvba.study.design import expand
from mvba.study.options import StudyConfig
from mvba.study.postprocessing import as_scored
from mvba.study.scores import read_inputs
from mvba.study.synergy import synergy_table
from probing.plotting.panels import panels

_RESULTS = DOCS / "results"
_ARMS = [*VARIANTS, "sound_baseline", "sound_full"]
_SCORES = {"paper_mse": "MSE", "paper_psnr": "PSNR", "paper_ssim": "SSIM", "paper_l1": "L1"}


def markdown() -> str:
    """Returns a row for each arm, with our means over seeds, and the paper's in brackets."""
    ours = pd.read_csv(_RESULTS / "paper_claims.csv").sort_values("seed")
    published = pd.read_csv(_RESULTS / "paper_table1.csv", index_col="arm")
    headings = ["arm", *_SCORES.values(), "FG-ARI", "MSE of each seed"]
    rows = []
    for arm in _ARMS:
        runs = ours[ours["arm"] == arm]
        cells = []
        for score in (*_SCORES, "fg_ari"):
            cell = f"{runs[score].mean():.2f}"
            if arm in published.index and score in published:
                cell += f" ({published.loc[arm, score]:.2f})"
            cells.append(cell)
        each_seed = ", ".join(f"{mse:.2f}" for mse in runs["paper_mse"])
        rows.append([f"`{arm}`", *cells, each_seed])
    return markdown_table(headings, rows)


def verdicts(file: Path = _RESULTS / "paper_claims.csv") -> str:
    """Returns a row for each planned contrast, and one for the synergy."""
    _, plan = expand(build(read_settings("paper_claims", StudyConfig), kind=StudyConfig))
    runs = read_inputs([file], ["paper_mse"])
    analysis = analyse(runs, plan, as_scored(runs))
    rows = [
        [
            f"`{row.b}` against `{row.a}`",
            str(row.n),
            f"{row.gain:+.2f} [{row.gain_low:+.2f}, {row.gain_high:+.2f}]",
            f"{row.improvement_percent:+.0f} [{row.ci_low:+.0f}, {row.ci_high:+.0f}]",
            f"{row.p_holm:.2g}",
            row.verdict,
        ]
        for row in planned_rows(analysis).itertuples()
    ]
    synergy = synergy_table(analysis.seeds, "paper_mse", lower_is_better=True)
    assert synergy is not None
    (row,) = synergy.itertuples()
    gain = f"{row.synergy:+.2f} [{row.ci_low:+.2f}, {row.ci_high:+.2f}]"
    rows.append(["synergy", str(row.seeds), gain, "", f"{row.p:.2g}", "exploratory"])
    return markdown_table(["contrast", "seeds", "gain in MSE", "gain, %", "p", "verdict"], rows)


def learning_curves() -> Figure:
    """Draws the validation error of each run, in a panel for each seed."""
    by_seed = pd.read_csv(_RESULTS / "paper_claims_curves.csv").groupby("seed")
    figure, axes = panels(len(by_seed), size=(3.6, 3.2))
    for axis, (seed, curves) in zip(axes, by_seed, strict=True):
        for arm in _ARMS:
            run = curves[curves["arm"] == arm]
            label = arm if axis is axes[0] else None  # the legend names each arm once
            axis.plot(run["step"], run["val/paper_mse"], label=label)
        axis.set(title=f"seed {seed}", xlabel="step", ylim=(0, 1.5))
    axes[0].set_ylabel("validation MSE (standardised pixels)")
    figure.legend(loc="outside right center", frameon=False)
    return figure


def one_scene() -> Figure:
    """Draws one test scene under the first seed of each arm."""
    figure, axes = panels(len(_ARMS), columns=3, size=(3.6, 1.2))
    for axis, arm in zip(axes, _ARMS, strict=True):
        axis.imshow(Image.open(_RESULTS / f"paper_claims_{arm}.png"), interpolation="nearest")
        axis.set_title(arm, size=10)
        axis.set_axis_off()
    return figure


def main() -> None:
    table = markdown()
    replace_table(DOCS / "reproduced.md", table)
    replace_table(DOCS.parent / "README.md", table)
    replace_table(DOCS / "reproduced.md", verdicts(), "verdicts")
    learning_curves().savefig(DOCS / "paper_claims_curves.png", dpi=110)
    one_scene().savefig(DOCS / "paper_claims_scene.png", dpi=110)


if __name__ == "__main__":
    main()
