"""Figures for a paper, at the width of one column."""

from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from mvba.report.comparison_figures import (
    CURVES,
    Examples,
    Histories,
    add_legend,
    curve_keys,
    line_style,
    wrapped,
)
from mvba.report.pictures import overview
from probing.plotting.panels import panels

COLUMN = 3.25  # inches
_small = matplotlib.rc_context({"font.size": 7, "axes.titlesize": 7, "legend.fontsize": 6})


@_small
def curves_with_bands(histories: Histories) -> Figure | None:
    """Draws each arm's mean over its seeds, in a band of one standard deviation."""
    keys = curve_keys(histories)
    if not keys:
        return None

    figure, axes = panels(len(keys), columns=1, size=(COLUMN, 1.6))
    lines = {}
    for axis, key in zip(axes, keys, strict=True):
        for number, (arm, own) in enumerate(histories.items()):
            seeds = [history[key].dropna() for history in own if key in history]
            if not seeds:
                continue

            by_step = pd.concat(seeds).groupby("step")
            mean = by_step.mean()
            spread = by_step.std().fillna(0)
            style = line_style(number)
            marker = "." if len(mean) < 10 else None
            (lines[arm],) = axis.plot(mean, lw=1, marker=marker, ms=3, **style)
            axis.fill_between(
                mean.index, mean - spread, mean + spread, color=style["color"], alpha=0.2, lw=0
            )
        axis.set(ylabel=CURVES[key], yscale="log" if "mse" in key else "linear")
        axis.tick_params(which="both", labelsize=6)
    axes[-1].set_xlabel("step")
    add_legend(figure, lines, "outside upper center")
    return figure


@_small
def scene_grid(examples: Examples) -> Figure:
    """Draws the first test scenes: a row for the input, and for each arm's first seed."""
    rows: list[tuple[str, list[tuple[Any, Any]]]] = []
    for arm, (arrays, *_) in examples.items():
        shown = [overview(arrays, row) for row in np.flatnonzero(arrays["index"] < 3).tolist()]
        inputs = "input, truth", [(each["image"], each.get("truth")) for each in shown]
        rows += [inputs] * (inputs not in rows)
        rows.append((arm, [(each.get("reconstruction"), each["segments"]) for each in shown]))

    side = 0.4
    left = COLUMN - 6 * side
    height = side * len(rows)
    figure = Figure((COLUMN, height))
    for y, (name, scenes) in enumerate(rows[::-1]):
        is_short = len(wrapped(name, 14).splitlines()) <= 3
        label, size = (wrapped(name, 14), 7) if is_short else (wrapped(name, 24), 4)
        middle = (y + 0.5) * side / height
        figure.text((left - 0.04) / COLUMN, middle, label, ha="right", va="center", size=size)
        for x, image in enumerate(image for pair in scenes for image in pair):
            place = (
                (left + x * side) / COLUMN,
                y * side / height,
                0.96 * side / COLUMN,
                0.96 * side / height,
            )
            (axis := figure.add_axes(place)).set_axis_off()
            if image is not None:
                axis.imshow(image.convert("RGB"), interpolation="none")
    return figure
