"""Runs the cells of the study `paper_claims` that docs/results has no row for, and records each.

    python -m benchmarks.paper_claims runs/paper_claims

The study takes some twenty hours of one core, and run folders are not kept in git. So what the
docs need of a cell is written as soon as it ends: its scores, its learning curve, and for the first
seed its picture of one scene. Several of these commands can share the study's folder.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock

from datamodules.utils.files import read_json
from mvba.config.files import read_settings
from mvba.config.reading import build
from mvba.report.pictures import contact_sheet, overview
from mvba.storage.folder import RunFolder, is_locked
from mvba.study.design import Cell, expand
from mvba.study.folder import StudyFolder
from mvba.study.options import StudyConfig

_RESULTS = Path(__file__).parents[1] / "docs" / "results"
_SCORES = ["paper_mse", "paper_psnr", "paper_ssim", "paper_l1", "fg_ari", "mbo"]
_CURVES = ["train/loss", "val/paper_mse", "val/fg_ari"]
_SCENE = ["image", "truth", "reconstruction", "segments"]


def has_row(cell: Cell, results: Path) -> bool:
    file = results / "paper_claims.csv"
    rows = pd.read_csv(file)[["arm", "seed"]].to_numpy().tolist() if file.exists() else []
    return [cell.arm, cell.config.seed] in rows


def record(cell: Cell, run: RunFolder, results: Path) -> None:
    """Adds a finished cell to the files in `results`. Its row of scores is written last."""
    about = {"arm": cell.arm, "seed": cell.config.seed}
    if cell.config.seed == 0:
        with np.load(run.evaluation / "examples.npz") as arrays:
            pictures = overview(dict(arrays), 0)
        sheet = contact_sheet([[pictures[name] for name in _SCENE]])
        sheet.save(results / f"paper_claims_{cell.arm}.png", optimize=True)

    curve = pd.read_csv(run.metrics).dropna(subset="val/paper_mse")[["step", *_CURVES]]
    _append(results / "paper_claims_curves.csv", curve.assign(**about)[[*about, *curve]])
    summary = read_json(run.evaluation / "summary.json")
    _append(results / "paper_claims.csv", pd.DataFrame([about | {x: summary[x] for x in _SCORES}]))


def _append(file: Path, rows: pd.DataFrame) -> None:
    rows.to_csv(file, mode="a", header=not file.exists(), index=False, float_format="%.6g")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("study", type=Path, help="the study's folder")
    parser.add_argument("--results", type=Path, default=_RESULTS, help="default: docs/results")
    parser.add_argument("--record_only", action="store_true", help="train nothing")
    given = parser.parse_args()
    folder = StudyFolder(given.study)
    cells, _ = expand(build(read_settings("paper_claims", StudyConfig), kind=StudyConfig))
    folder.number(cells)
    command = [sys.executable, "-m", "mvba", "study", "--config=paper_claims"]
    command += ["--trainer.threads=1", f"--out={folder.path}"]
    for cell in cells:
        run = folder.run(cell)
        if has_row(cell, given.results) or is_locked(run.path):
            continue
        if not (given.record_only or run.finished()):
            subprocess.run([*command, f"--cell={cell.number}"], check=False)
        with FileLock(folder.path / ".results.lock"):
            if run.finished() and not has_row(cell, given.results):
                record(cell, run, given.results)
                print(f"Recorded {cell.name}", flush=True)


if __name__ == "__main__":
    main()
