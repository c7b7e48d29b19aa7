"""Makes the table and the figures of `paper_claims` in the docs from docs/results."""

import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.doc_tables import DOCS, replace_table
from mvba.study.ablation import VARIANTS
from probing.plotting.panels import panels

_RESULTS = DOCS / "results"
_ARMS = [*VARIANTS, "sound_baseline", "sound_full"]
_SCORES = {"paper_mse": "MSE", "paper_psnr": "PSNR", "paper_ssim": "SSIM", "paper_l1": "L1"}


def markdown() -> str:
    """Returns a row for each arm, with our means over seeds, and the paper's in brackets."""
    ours = pd.read_csv(_RESULTS / "paper_claims.csv")
    published = pd.read_csv(_RESULTS / "paper_table1.csv", index_col="arm")
    lines = [f"| arm | seeds | {' | '.join(_SCORES.values())} | FG-ARI |", "|---" * 7 + "|"]
    for arm in _ARMS:
        runs = ours[ours["arm"] == arm]
        cells = []
        for score in (*_SCORES, "fg_ari"):
            cell = f"{runs[score].mean():.2f}" if len(runs) else "not run"
            if arm in published.index and score in published:
                cell += f" ({published.loc[arm, score]:.2f})"
            cells.append(cell)
        lines.append(f"| `{arm}` | {len(runs)} | {' | '.join(cells)} |")
    return "\n".join(lines)


def learning_curves() -> Figure:
    """Draws the validation error of each finished run."""
    curves = pd.read_csv(_RESULTS / "paper_claims_curves.csv")
    figure, (axis,) = panels(1, size=(6.4, 3.2))
    for number, arm in enumerate(_ARMS):
        for index, (_, run) in enumerate(curves[curves["arm"] == arm].groupby("seed")):
            label = arm if index == 0 else None  # the legend names each arm once
            axis.plot(run["step"], run["val/paper_mse"], color=f"C{number}", label=label)
    axis.set(xlabel="step", ylabel="validation MSE (standardised pixels)", ylim=0)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def one_scene() -> Figure:
    """Draws one test scene under the first seed of each arm that has finished it."""
    files = {arm: _RESULTS / f"paper_claims_{arm}.png" for arm in _ARMS}
    files = {arm: file for arm, file in files.items() if file.exists()}
    figure, axes = panels(len(files), columns=2, size=(3.6, 1.2))
    for axis, (arm, file) in zip(axes, files.items(), strict=True):
        axis.imshow(Image.open(file), interpolation="nearest")
        axis.set_title(arm, size=10)
        axis.set_axis_off()
    return figure


def main() -> None:
    table = markdown()
    replace_table(DOCS / "reproduced.md", table)
    replace_table(DOCS.parent / "README.md", table)
    learning_curves().savefig(DOCS / "paper_claims_curves.png", dpi=110)
    one_scene().savefig(DOCS / "paper_claims_scene.png", dpi=110)


if __name__ == "__main__":
    main()
