"""Figures for a paper, at the width of one column."""

from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from mvba.report.comparison_figures import Folders
from mvba.report.pictures import overview
from probing.plotting.panels import literal, panels

COLUMN = 3.25  # inches
_CURVES = {"train/error": "training error", "val/fg_ari": "validation FG-ARI"}
_small = matplotlib.rc_context({"font.size": 7, "axes.titlesize": 7, "legend.fontsize": 6})


@_small
def curves_with_bands(folders: Folders) -> Figure | None:
    """Each arm's mean over its seeds, in a band of one standard deviation."""
    histories = {
        arm: pd.concat([pd.read_csv(folder / "history.csv") for folder in own]).groupby("step")
        for arm, own in folders.items()
    }
    if not (keys := [key for key in _CURVES if any(key in h.obj for h in histories.values())]):
        return None
    figure, axes = panels(len(keys), columns=1, size=(COLUMN, 1.75))
    lines = {}
    for axis, key in zip(axes, keys, strict=True):
        for number, (arm, history) in enumerate(histories.items()):
            if key in history.obj:
                mean = history[key].mean().dropna()
                spread = history[key].std()[mean.index].fillna(0)
                colour = f"C{number}"
                marker = "." if len(mean) < 10 else None
                (lines[literal(arm)],) = axis.plot(mean, color=colour, lw=1, marker=marker, ms=3)
                axis.fill_between(
                    mean.index, mean - spread, mean + spread, color=colour, alpha=0.2, lw=0
                )
        axis.set(ylabel=_CURVES[key], yscale="log" if "error" in key else "linear")
        axis.tick_params(which="both", labelsize=6)
    axes[-1].set_xlabel("step")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=3, frameon=False)
    return figure


@_small
def scene_grid(folders: Folders) -> Figure:
    """The first test scenes: a row for the input, and for each arm's first seed."""
    rows: list[tuple[str, list[tuple[Any, Any]]]] = []
    for arm, (folder, *_) in folders.items():
        with np.load(folder / "examples.npz") as file:
            shown = [overview(file, row) for row in np.flatnonzero(file["index"] < 3).tolist()]
        inputs = "input, truth", [(each["image"], each.get("truth")) for each in shown]
        rows += [inputs] * (inputs not in rows)
        rows.append((arm, [(each.get("reconstruction"), each["segments"]) for each in shown]))
    side = 0.4
    left = COLUMN - 6 * 0.4
    figure = Figure((COLUMN, height := side * len(rows)))
    for y, (name, scenes) in enumerate(rows[::-1]):
        label = literal(name.replace(",", ",\n") if len(name) > 16 else name)
        figure.text(
            (left - 0.04) / COLUMN, (y + 0.5) * side / height, label, ha="right", va="center"
        )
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
