"""The training loss of a `mvba study --config paper`, finished or not, beside the published one."""

import argparse
import sys
from pathlib import Path

import pandas as pd

from mvba.study.published import EPOCH, loss_by_epoch
from probing.plotting.panels import panels

# By epoch, from the MVBA authors' release.
PUBLISHED = {
    "baseline": {10: 1.22, 20: 1.21, 30: 1.19, 50: 1.19},
    "full": {10: 1.03, 20: 0.685, 30: 0.463, 50: 0.322},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path, help="its folder; paper_curve.png is written there")
    study = parser.parse_args().study
    figure, (axis,) = panels(1, size=(7, 3.2))
    columns = {}
    for number, (arm, published) in enumerate(PUBLISHED.items()):
        runs = sorted(file.parent for file in study.glob(f"cells/{arm}-seed*/metrics.csv"))
        if not runs:
            sys.exit(f"{study}: no run of {arm} is there; run mvba study --config paper")
        for run in runs:
            columns[run.name] = loss_by_epoch(run)
            axis.plot(columns[run.name], ".-", color=f"C{number}", label=run.name)
        label = f"{arm}, published"
        columns[label] = pd.Series(published)
        axis.plot(columns[label], "s:", color=f"C{number}", fillstyle="none", label=label)
    axis.set(xlabel=f"epoch of {EPOCH} steps", ylabel="training loss", xlim=0, ylim=0)
    axis.legend(frameon=False)
    figure.savefig(study / "paper_curve.png", dpi=100)
    table = pd.DataFrame(columns).rename_axis("epoch")
    print(table.to_string(na_rep="", float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
