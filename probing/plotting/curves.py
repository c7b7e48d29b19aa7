"""Draws a column of a table. Models with different layers share an axis of relative depth."""

import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from probing.backbones.baselines import BASELINES
from probing.plotting.panels import literal, panels

Panel = Callable[[Any], None]
"""Draws into one axis."""
_BASELINE_STYLES: dict[str, Any] = dict(
    zip(BASELINES, ("--", ":", "-.", "-", (0, (6, 2, 1, 2, 1, 2))), strict=True)
)
_AXIS_LABELS = {
    "share": "share of the bits",
    "rank_matched": "score",
    "tail_energy": "share of the energy",
    "conjunction_share": "share",
    "delta_accuracy": "difference in accuracy",
    "mlp_delta_accuracy": "difference in accuracy",
    "delta_log_loss": "difference in log-loss",
    "rt_correlation": "Spearman's correlation",
}
WITHOUT_BINDING = "without binding"
COLUMN_INCHES = 3.3
_MOST_TICKS = 17
# The room that a legend takes, at most.
_LETTER_INCHES = 0.1
_HANDLE_INCHES = 0.8
_LINE_INCHES = 0.22


def models(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yields each backbone that is not a baseline, with its rows."""
    yield from table[~table["backbone"].isin(BASELINES)].groupby("backbone", sort=False)


def baselines_text(table: pd.DataFrame, column: str) -> str:
    """Returns text such as " (baselines: pixels 0.54)", to follow a model's score in a sentence."""
    rows = table[table["backbone"].isin(BASELINES)].dropna(subset=column)
    listed = ", ".join(f"{row['backbone']} {row[column]:z.2f}" for _, row in rows.iterrows())
    return f" (baselines: {listed})" if listed else ""


def figure_of(drawn: Sequence[Panel], is_narrow: bool = False) -> Figure:
    """Draws the panels above one legend. A narrow figure has one column, as wide as a paper's."""
    if is_narrow:
        figure, axes = panels(len(drawn), columns=1, size=(COLUMN_INCHES, 2.7))
    else:
        width = 7.4 if len(drawn) == 1 else 3.7  # the legend needs the room of two panels
        figure, axes = panels(len(drawn), columns=4 if len(drawn) == 4 else 3, size=(width, 3.2))
    handles = {}
    for axis, draw in zip(axes, drawn, strict=True):
        draw(axis)
        for handle, label in zip(*axis.get_legend_handles_labels(), strict=True):
            handles[label] = handle
    add_legend(figure, handles)
    return figure


def add_legend(figure: Figure, handles: dict[str, Any]) -> None:
    """Adds a legend below the panels, in as many columns as fit.

    The figure grows by the legend's height.
    """
    if not handles:
        return
    width, height = figure.get_size_inches()
    most_letters = int((width - _HANDLE_INCHES) / _LETTER_INCHES)
    labels = [textwrap.fill(label, most_letters, drop_whitespace=False) for label in handles]
    widest = max(len(line) for label in labels for line in label.splitlines())
    columns = max(1, min(len(labels), int(width / (widest * _LETTER_INCHES + _HANDLE_INCHES))))
    lines = math.ceil(len(labels) / columns) * max(label.count("\n") + 1 for label in labels)
    figure.set_size_inches(width, height + _LINE_INCHES * (lines - 1))
    figure.legend(
        handles.values(), labels, loc="outside lower center", ncols=columns, frameon=False
    )


def curve(
    axis: Any, rows: pd.DataFrame, x: str, y: str, label: str, band: Sequence[str] = ()
) -> None:
    """Draws one line, and a band between two columns.

    A label has one colour in the whole figure.
    """
    label = literal(label)
    labels = [line.get_label() for other in axis.figure.axes for line in other.lines]
    grey = (*BASELINES, WITHOUT_BINDING)
    coloured = [x for x in dict.fromkeys(labels) if x not in grey and x[0] != "_"] + [label]
    turn, number = divmod(coloured.index(label), 10)  # there are ten colours
    colour = f"C{number}"
    axis.plot(rows[x], rows[y], marker=".x+"[turn % 3], color=colour, label=label)
    if band:
        low, high = (rows[column].astype(float) for column in band)
        axis.fill_between(rows[x], low, high, color=colour, alpha=0.2, linewidth=0)


def baseline_style(name: str) -> dict[str, Any]:
    """Returns how a baseline's line is drawn in every figure."""
    return {"color": "0.45", "linestyle": _BASELINE_STYLES[name], "linewidth": 1}


def chance_line(axis: Any, value: float) -> None:
    """Draws the level of a model without binding."""
    axis.axhline(value, color="0.1", linestyle=":", label=WITHOUT_BINDING)


def name_layers(axis: Any, rows: pd.DataFrame) -> None:
    """Puts the names of one model's layers on the axis of depth."""
    rows = rows.drop_duplicates("layer")
    rows = rows[:: 1 + len(rows) // _MOST_TICKS]
    axis.set_xticks(rows["depth"], map(literal, rows["layer"]), rotation=60, ha="right", size=8)
    axis.set_xlabel("layer")


def by_depth(table: pd.DataFrame, column: str, title: str, band: Sequence[str] = ()) -> Panel:
    """Draws a line for each model, and a level for each baseline."""

    def draw(axis: Any) -> None:
        rows_by_model = dict(models(table))
        for name, rows in rows_by_model.items():
            curve(axis, rows, "depth", column, name, band)
        for name in BASELINES:
            for value in table.loc[table["backbone"] == name, column].dropna()[:1]:
                axis.axhline(value, label=name, **baseline_style(name))
        axis.set(title=title, xlabel="relative depth", ylabel=_AXIS_LABELS.get(column, "AUC"))
        if len({tuple(rows["layer"]) for rows in rows_by_model.values()}) == 1:
            name_layers(axis, next(iter(rows_by_model.values())))

    return draw


def unbound_line(axis: Any, rows: pd.DataFrame, x: str) -> None:
    """Draws what a model without binding scores, where the test needs binding."""
    rival = rows[rows["p"].notna()].groupby(x)["unbound"].max()
    if len(rival):
        axis.plot(rival, color="0.1", linestyle=":", marker="_", label=WITHOUT_BINDING)


def by_objects(table: pd.DataFrame, title: str) -> Panel:
    """Draws each model's accuracy against the number of objects."""

    def draw(axis: Any) -> None:
        for name, rows in models(table):
            curve(axis, rows, "objects", "accuracy", name, ("ci_low", "ci_high"))
        unbound_line(axis, table, "objects")
        axis.set_ylabel("accuracy")
        axis.set(title=title, xlabel="objects", xticks=table["objects"].unique(), ylim=(0, 1.02))

    return draw


def bars(axis: Any, table: pd.DataFrame, by: str, score: str, dash: str, dash_label: str) -> None:
    """Draws a bar for each model and value of `by`, with its interval and a dash for its rival."""
    groups = list(table[by].unique())
    rows_by_model = dict(models(table))
    width = 0.8 / len(rows_by_model)
    for number, (name, rows) in enumerate(rows_by_model.items()):
        x = rows[by].map(groups.index) - 0.4 + (number + 0.5) * width
        axis.bar(x, rows[score], width, color=f"C{number}", label=literal(name))
        axis.vlines(x, rows["ci_low"], rows["ci_high"], color="0.1", linewidth=1)
        axis.hlines(rows[dash], x - width / 2, x + width / 2, color="0.1", label=dash_label)
    axis.set(xlabel=by, ylabel=score)
    axis.set_xticks(range(len(groups)), map(literal, groups), rotation=40, ha="right", size=8)
