"""Figures and sentences, from a result's tables alone."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import pandas as pd
from matplotlib.figure import Figure

from datamodules.utils.errors import require
from probing.plotting.curves import figure_of, models
from probing.result import Result
from probing.tasks import task_classes
from probing.tasks.base import Task


def plot(results: Mapping[str, Result]) -> Figure:
    """Draws the main panels of every task that was run.

    Args:
        results: What `probe` or `load` returned, by the names to show.
    """
    require(isinstance(results, Mapping) and results, "plot takes {name: result}")
    drawn = []
    for task in task_classes().values():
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
    """Returns a sentence on each model and task, which says whether the model binds."""
    return [text for task, table in _tables(result) for text in task.answers(table)]


def findings(result: Result) -> list[str]:
    """Returns sentences on how the models rank, and on what else each task found."""
    further = [text for task, table in _tables(result) for text in task.findings(table)]
    return [*_on_ranking(result), *further]


def _tables(result: Result) -> Iterator[tuple[type[Task], pd.DataFrame]]:
    for task in task_classes().values():
        if task.table in result.tables:
            yield task, result.tables[task.table]


def overview(task: Task, table: pd.DataFrame) -> pd.DataFrame:
    """Returns a narrow table with one layer for each model and test, and headings in words.

    That layer is the one chosen on validation, or else the one with the smallest p.
    """
    score, low, high = task.score
    shown = table[table["p"].notna()]
    if shown.empty:
        shown = table.dropna(subset=score)
    if "chosen" in shown:
        shown = shown[shown["chosen"]]
    keys = ["backbone", *task.conditions]
    best = shown.sort_values(["p", score], ascending=[True, False]).drop_duplicates(keys)
    best = best.sort_index()

    def with_interval(row: pd.Series) -> str:
        interval = f" [{row[low]:z.2f}, {row[high]:z.2f}]" if pd.notna(row.get(low)) else ""
        return f"{row[score]:z.2f}{interval}"

    columns = {"model": best["backbone"]}
    columns |= {name: best[name] for name in task.conditions if best[name].nunique() > 1}
    if "layer" in best:
        columns["layer"] = best["layer"].where(best["layer"] != best["backbone"], "")
    columns[task.score_name] = [with_interval(row) for _, row in best.iterrows()]
    columns["without binding"] = best["unbound"].round(2)
    verdict = {"bound": "not additive", "has_pointer": "has a pointer"}.get(task.verdict, "binds")
    return pd.DataFrame(columns | {verdict: best[task.verdict]})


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
