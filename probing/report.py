"""Figures and sentences, from a result's tables alone."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import pandas as pd
from matplotlib.figure import Figure

from datamodules.utils.errors import require
from probing.plotting.curves import figure_of, models
from probing.result import Result
from probing.tasks import task_classes


def plot(results: Mapping[str, Result]) -> Figure:
    """The main panels of every task that was run, for results by name."""
    require(isinstance(results, Mapping) and results, "plot takes {name: result}")
    drawn = []
    for task in task_classes():
        tables = [_named(getattr(result, task.table), name) for name, result in results.items()]
        if tables := [table for table in tables if len(table)]:
            drawn += task.panels(pd.concat(tables, ignore_index=True))
    require(drawn, "plot: these results have no rows")
    return figure_of(drawn)


def _named(table: pd.DataFrame, name: str) -> pd.DataFrame:
    if table.empty:
        return table
    own = [model for model, _ in models(table)]
    labels = {model: f"{name}: {model}" if len(own) > 1 else name for model in own}
    return table.assign(backbone=table["backbone"].replace(labels))


def answers(result: Result) -> list[str]:
    """Whether each model binds, by each task. The test of one object says least, and comes last."""
    first, *others = task_classes()
    tables = [(task, getattr(result, task.table)) for task in (*others, first)]
    return [text for task, table in tables if len(table) for text in task.answers(table)]


def findings(result: Result) -> list[str]:
    """How the models rank, and what else each task found."""
    sentences = list(_on_ranking(result))
    for task in reversed(task_classes()):
        if len(table := getattr(result, task.table)):
            sentences += task.findings(table)
    return sentences


def _on_ranking(result: Result) -> Iterator[str]:
    if result.differences.empty:
        return
    for task, tests in result.differences.groupby("task", sort=False):
        rows = list(result.ranking[result.ranking["task"] == task].itertuples())
        significant = tests.loc[tests["p_holm"] <= 0.05, ["a", "b"]].to_numpy()
        apart = {frozenset(pair) for pair in significant}
        clauses = []
        for better, worse in pairwise(rows):
            is_ahead = {better.backbone, worse.backbone} in apart
            verb = "beats" if is_ahead else "is not shown to differ from"
            clauses.append(f"{verb} {worse.backbone} ({worse.score:.2f})")
        yield f"On {task}, {rows[0].backbone} ({rows[0].score:.2f}) {', which '.join(clauses)}."
