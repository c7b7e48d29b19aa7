"""The figures of a comparison."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL.Image import Image

from mvba.report.pictures import ALL_VALUES, Arrays, overview
from mvba.report.score_names import heading
from probing.plotting.panels import literal, panels

Histories = Mapping[str, Sequence[pd.DataFrame]]
"""Each arm's logged rows, by seed."""

Examples = Mapping[str, Sequence[Arrays]]
"""Each arm's pictures of test scenes, by seed."""

# A loss is each model's own, so only these scores mean the same in every arm.
CURVES = {
    "val/mse": "validation MSE",
    "val/feature_mse": "validation feature MSE",
    "val/fg_ari": "validation FG-ARI",
    "val/video_fg_ari": "validation video FG-ARI",
}
_DASHES = ("-", "--", ":", "-.")


def line_style(number: int) -> dict[str, Any]:
    """Returns an arm's colour and dashes.

    There are ten colours, so further arms differ by dashes.
    """
    return {"color": f"C{number}", "linestyle": _DASHES[number // 10 % len(_DASHES)]}


def wrapped(name: str, width: int) -> str:
    """Returns an arm's name, in lines that fit."""
    parts = name.replace(",", ",\n").splitlines() if len(name) > width else [name]
    return literal("\n".join(line for part in parts for line in textwrap.wrap(part, width)))


def add_legend(
    figure: Figure, lines: Mapping[str, Any], place: Any = "outside lower center"
) -> None:
    """Makes the figure as much higher as its legend needs, so that no arm is cut off."""
    width, height = figure.get_size_inches()
    size = rcParams["font.size"]
    letters_across = int(72 * width / (0.65 * size))
    longest = min(max(map(len, lines)), letters_across - 8)
    columns = max(1, min(4, letters_across // (longest + 8)))
    labels = [wrapped(arm, longest) for arm in lines]
    legend = figure.legend(lines.values(), labels, loc=place, ncols=columns, frameon=False)
    figure.set_size_inches(width, height + legend.get_window_extent().height / figure.dpi)


def curve_keys(histories: Histories) -> list[str]:
    """Returns the scores for which any run has a learning curve."""
    return [key for key in CURVES if any(key in run for own in histories.values() for run in own)]


def draw_intervals(axis: Axes, rows: pd.DataFrame, margin: float, colours: Sequence[str]) -> None:
    """Draws row i's improvement and interval at height i, over the band that is too small to
    matter.
    """
    axis.axvspan(-margin, margin, color="0.92")
    axis.axvline(0, color="0.3", linewidth=1)
    for y, (row, colour) in enumerate(zip(rows.itertuples(), colours, strict=True)):
        axis.plot([row.ci_low, row.ci_high], [y, y], color=colour, linewidth=2)
        axis.plot(row.improvement_percent, y, "s", color=colour)


def forest(rows: pd.DataFrame, gains: Sequence[Sequence[float]], margin: float) -> Figure:
    """Draws each contrast's improvement with its interval, over the dots of single seeds."""
    labels = [wrapped(f"{row.b} against {row.a}", 28) for row in rows.itertuples()]
    row_height = 0.3 + 0.2 * max(len(label.splitlines()) for label in labels)
    figure, (axis,) = panels(1, size=(6, 1.3 + row_height * len(rows)))
    draw_intervals(axis, rows, margin, ["C0"] * len(rows))
    for y, dots in enumerate(gains):
        axis.plot(dots, [y + 0.2] * len(dots), ".", color="C1", alpha=0.7)
    axis.set_yticks(range(len(rows)), labels)
    axis.set_ylim(len(rows) - 0.4, -0.6)
    axis.set_xlabel(literal(f"gain in {heading(rows['metric'].iloc[0])}, % (95% interval)"))
    return figure


def one_scene(examples: Examples) -> Figure:
    """Draws the paper's figure 1b: the first test scene under each arm's first seed, with masks."""
    columns: list[tuple[str, Image | None, Image | None]] = []
    for arm, (arrays, *_) in examples.items():
        shown = overview(arrays, 0)
        if not columns or shown["image"] != columns[0][1]:
            columns.append(("input", shown["image"], shown.get("truth")))
        columns.append((arm, shown.get("reconstruction"), shown["segments"]))
    width = min(len(columns), 8)
    height = 2 * -(-len(columns) // width)
    title_lines = max(len(wrapped(title, 18).splitlines()) for title, *_ in columns)
    figure = Figure((1.4 * width, (1.4 + 0.1 * title_lines) * height), layout="constrained")
    for index, (title, *images) in enumerate(columns):
        for level, image in enumerate(images):
            axis = figure.add_subplot(
                height, width, (index // width * 2 + level) * width + index % width + 1
            )
            axis.set_axis_off()
            axis.set_title("" if level else wrapped(title, 18), size=9)
            if image is not None:
                axis.imshow(image.convert("RGB"), interpolation="none")
    return figure


def learning_curves(histories: Histories) -> Figure | None:
    """Draws the learning curves, with a thin line for each seed."""
    keys = curve_keys(histories)
    if not keys:
        return None

    figure, axes = panels(len(keys), size=(3.7, 3))
    lines = {}
    for axis, key in zip(axes, keys, strict=True):
        for number, (arm, own) in enumerate(histories.items()):
            for values in (history[key].dropna() for history in own if key in history):
                marker = "." if len(values) < 10 else None
                (lines[arm],) = axis.plot(values, lw=0.9, marker=marker, **line_style(number))
        axis.set(ylabel=CURVES[key], xlabel="step", yscale="log" if "mse" in key else "linear")
    add_legend(figure, lines)
    return figure


def slot_values(examples: Examples) -> Figure | None:
    """Draws how each value that differs among slots is spread, over the test set and all seeds."""
    by_name: dict[str, dict[str, Any]] = defaultdict(dict)
    for arm, own in examples.items():
        for key in (key for key in own[0] if key.startswith(ALL_VALUES)):
            values = np.concatenate([arrays[key] for arrays in own if key in arrays])
            if len(np.unique(values)) > 1:
                by_name[key.removeprefix(ALL_VALUES)][arm] = values
    if not by_name:
        return None

    figure, axes = panels(len(by_name), size=(4.6, 2.6))
    lines = {}
    for axis, (name, arms) in zip(axes, by_name.items(), strict=True):
        edges = np.histogram_bin_edges(np.concatenate(list(arms.values())).astype(float), 50)
        for arm, values in arms.items():
            density, _ = np.histogram(values, edges, density=True)
            lines[arm] = axis.stairs(density, edges, **line_style(list(examples).index(arm)))
        axis.set(xlabel=literal(name), ylabel="density", yticks=[])
    add_legend(figure, lines)
    return figure


def beside_published(published: pd.DataFrame, ours: pd.DataFrame) -> Figure:
    """Draws a panel for each variant: the published loss by epoch, and a line for each of our
    seeds.
    """
    figure, axes = panels(published.shape[1], columns=4, size=(2.8, 2.3))
    for axis, (arm, theirs) in zip(axes, published.items(), strict=True):
        axis.plot(theirs, ":", color="0.2", label="published")
        for number, (_, run) in enumerate(ours[ours["arm"] == arm].groupby("run")):
            label = None if number else "ours"
            axis.plot(run["epoch"], run["ours"], ".-", color="C0", lw=0.9, ms=3, label=label)
        axis.set(title=arm, xlabel="epoch", ylim=0)
    axes[0].set_ylabel("training loss")
    axes[0].legend(frameon=False)
    return figure
