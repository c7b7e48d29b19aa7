"""Chooses each arm's best candidate of `study.search`, by its validation scores alone."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from datamodules.utils.errors import require
from datamodules.utils.files import read_json
from mvba.study.design import Cell
from mvba.study.folder import StudyFolder
from mvba.study.options import PRIMARY_METRICS, Plan


class Search(NamedTuple):
    """Holds what a search has tried and chosen so far."""

    table: pd.DataFrame  # a row for each arm and candidate, as in search.csv
    winners: list[Cell]  # every seed of each arm's choice, set to be scored on the test split
    undecided: list[Cell]  # the cells of the arms that have no choice yet
    notes: list[str]


def choose(folder: StudyFolder, cells: Sequence[Cell], plan: Plan) -> Search:
    """Chooses by the mean of the primary metric over the seeds. Of two equal ones, the first wins.

    A candidate that diverged in any seed loses. An arm has no choice until all its other cells
    have finished, so that no test score exists while the choice is open.
    """
    statuses = [folder.status(cell)[0] for cell in cells]
    summaries = [
        read_json(folder.run(cell).evaluation_on("val") / "summary.json") if x == "finished" else {}
        for cell, x in zip(cells, statuses, strict=True)
    ]
    metric = _metric(plan, list(filter(None, summaries)))
    runs = pd.DataFrame(
        {
            "cell": cells,
            "arm": [cell.arm for cell in cells],
            "title": [cell.title for cell in cells],
            "status": statuses,
            "score": pd.Series([summary.get(metric) for summary in summaries], dtype=float),
        }
    )

    rows = []
    winners: list[Cell] = []
    undecided = []
    notes = []
    for arm, of_arm in runs.groupby("arm", sort=False):
        best = _best_title(of_arm, metric in plan.lower_is_better)
        for title, seeds in of_arm.groupby("title", sort=False):
            own_cells = list(seeds["cell"])
            rows.append(
                {"arm": arm}
                | {key: _as_text(value) for key, value in own_cells[0].candidate.items()}
                | {f"val_{metric}": seeds["score"].mean(), "val_std": seeds["score"].std()}
                | {"seeds": seeds["score"].count(), "diverged": sum(seeds["status"] == "diverged")}
                | {"chosen": title == best}
            )
            if best is None:
                undecided += own_cells
            elif title == best:
                winners += map(_on_test_split, own_cells)
            elif any(folder.run(cell).finished("test") for cell in own_cells):
                notes.append(f"{title} was an earlier choice, so it has test scores too.")
    return Search(pd.DataFrame(rows), winners, undecided, notes)


def _metric(plan: Plan, summaries: list[dict[str, Any]]) -> str:
    wanted = [plan.metric] if plan.metric else list(PRIMARY_METRICS)
    shared = [name for name in wanted if all(name in summary for summary in summaries)]
    require(shared, f"study.metric: not every candidate has a validation score of {wanted[0]}")
    return shared[0]


def _best_title(runs: pd.DataFrame, lower_is_better: bool) -> str | None:
    if not runs["status"].isin(["finished", "diverged"]).all():
        return None
    by_title = runs.groupby("title", sort=False)["score"]
    means = by_title.mean()[by_title.count() == by_title.size()]
    if means.empty:
        return None
    return str(means.idxmin() if lower_is_better else means.idxmax())


def _on_test_split(cell: Cell) -> Cell:
    trainer = replace(cell.config.trainer, evaluate_on="test")
    return replace(cell, config=replace(cell.config, trainer=trainer))


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
