"""Sets a study's scores and loss curves beside those of the MVBA paper."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from datamodules.utils.errors import require
from datamodules.utils.tables import read_table, write_table
from mvba.console import say
from mvba.out_folder import PUBLISHED
from mvba.study.ablation import VARIANTS
from mvba.study.scores import RunScores, read_scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure

EPOCH = 500  # steps, in the paper: 8,000 scenes in batches of 16
_METRICS = ("mse", "psnr", "ssim", "l1")  # their names for our paper_*


class PaperResults(NamedTuple):
    """Holds the scores and loss curves that the MVBA authors published."""

    scores: pd.DataFrame  # variant x metric
    losses: pd.DataFrame  # epoch x variant


class Beside(NamedTuple):
    """Holds the table and the figure that set our results beside the published ones."""

    table: pd.DataFrame
    curves: "Figure"
    note: str


def read_published(folder: Path) -> PaperResults:
    """Reads published_scores/VARIANT.csv and published_training_loss.csv."""
    files = {name: folder / "published_scores" / f"{name}.csv" for name in VARIANTS}
    losses = folder / "published_training_loss.csv"
    for file in [*files.values(), losses]:
        require(file.is_file(), f"--published: {file} is missing")
    scores = {name: read_scores(file, _METRICS).table.mean() for name, file in files.items()}
    table = read_table(losses, ["epoch"])
    epochs = pd.Index(table.whole_numbers(table.need("epoch")), name="epoch")
    columns = {name: table.numbers(table.need(name)) for name in VARIANTS}
    return PaperResults(pd.DataFrame(scores).T.add_prefix("paper_"), pd.DataFrame(columns, epochs))


def loss_by_epoch(run: Path) -> pd.Series:
    """Returns the mean loss of each whole epoch.

    A row of metrics.csv is the mean since the row before.
    """
    rows = pd.read_csv(run / "metrics.csv").dropna(subset="train/loss")
    steps = rows["step"].diff().fillna(rows["step"])
    epoch = ((rows["step"] - 1) // EPOCH + 1).rename("epoch")
    whole = steps.groupby(epoch).sum() == EPOCH
    return (rows["train/loss"] * steps).groupby(epoch).sum()[whole] / EPOCH


def save_beside(
    out: Path, paper: PaperResults, finished: Sequence[RunScores], runs: Sequence[tuple[str, Path]]
) -> Beside:
    """Writes published.csv and published_loss.csv. The losses are of unfinished `runs` too."""
    from mvba.report.comparison_figures import beside_published  # matplotlib is slow to import

    rows = []
    for arm, theirs in paper.scores.iterrows():
        means = pd.DataFrame([run.table.mean() for run in finished if run.arm == arm])
        for metric in theirs.index.intersection(means.columns):
            ours = means[metric]
            rows.append((arm, metric, theirs[metric], ours.mean(), ours.std(), len(ours)))
    table = pd.DataFrame(rows, columns=["arm", "metric", "published", "ours", "std", "seeds"])
    points = [
        (arm, run.name, epoch, loss, paper.losses[arm].get(epoch))
        for arm, run in runs
        if arm in VARIANTS and (run / "metrics.csv").is_file()
        for epoch, loss in loss_by_epoch(run).items()
    ]
    losses = pd.DataFrame(points, columns=["arm", "run", "epoch", "ours", "published"])
    with PUBLISHED.writing(out) as draft:
        write_table(draft / "published.csv", table)
        write_table(draft / "published_loss.csv", losses)
    for shown in (losses.groupby("run").tail(1), table[table["metric"] == "paper_mse"]):
        if len(shown):
            say(shown.to_string(index=False, float_format="{:.4f}".format))
    note = "The published figures are of one seed, after 25,000 steps on the authors' images."
    if not all(run.meta["data"].startswith("SimpleObjects") for run in finished):
        note += " Ours are on other images; --data.root takes theirs."
    if other := {run.meta["step"] for run in finished} - {50 * EPOCH}:
        note += f" Ours are after {min(other):,} steps."
    return Beside(table, beside_published(paper.losses, losses), note)
