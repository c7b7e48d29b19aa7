"""The figures of a comparison."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL.Image import Image

from mvba.report.pictures import overview
from probing.plotting.panels import literal, panels

Folders = Mapping[str, Sequence[Path]]
"""Each arm's evaluation folders, by seed."""


def draw_intervals(axis: Axes, rows: pd.DataFrame, margin: float, colours: Sequence[str]) -> None:
    """Row i's improvement and interval at height i, over the band that is too small to matter."""
    axis.axvspan(-margin, margin, color="0.92")
    axis.axvline(0, color="0.3", linewidth=1)
    for y, (row, colour) in enumerate(zip(rows.itertuples(), colours, strict=True)):
        axis.plot([row.ci_low, row.ci_high], [y, y], color=colour, linewidth=2)
        axis.plot(row.improvement_percent, y, "s", color=colour)


def forest(rows: pd.DataFrame, gains: Sequence[Sequence[float]], margin: float) -> Figure:
    """Each contrast's improvement with its interval, over the dots of single seeds."""
    figure, (axis,) = panels(1, size=(8, 1.3 + 0.5 * len(rows)))
    draw_intervals(axis, rows, margin, ["C0"] * len(rows))
    for y, dots in enumerate(gains):
        axis.plot(dots, [y + 0.2] * len(dots), ".", color="C1", alpha=0.7)
    labels = [literal(f"{row.b} against {row.a}") for row in rows.itertuples()]
    axis.set_yticks(range(len(rows)), labels)
    axis.set_ylim(len(rows) - 0.4, -0.6)
    axis.set_xlabel(literal(f"improvement in {rows['metric'].iloc[0]}, % (95% interval)"))
    return figure


def one_scene(folders: Folders) -> Figure:
    """The paper's figure 1b: the first test scene under each arm's first seed, with masks."""
    columns: list[tuple[str, Image | None, Image | None]] = []
    for arm, (folder, *_) in folders.items():
        with np.load(folder / "examples.npz") as file:
            shown = overview(file, 0)
        if not columns or shown["image"] != columns[0][1]:
            columns.append(("input", shown["image"], shown.get("truth")))
        columns.append((arm, shown.get("reconstruction"), shown["segments"]))
    width = min(len(columns), 8)
    height = 2 * -(-len(columns) // width)
    figure = Figure((1.4 * width, 1.5 * height), layout="constrained")
    for index, (title, *images) in enumerate(columns):
        for level, image in enumerate(images):
            axis = figure.add_subplot(
                height, width, (index // width * 2 + level) * width + index % width + 1
            )
            axis.set_axis_off()
            axis.set_title("" if level else literal(title.replace(",", "\n")), size=9)
            if image is not None:
                axis.imshow(image.convert("RGB"), interpolation="none")
    return figure


def learning_curves(folders: Folders) -> Figure | None:
    """A thin line for each seed."""
    histories = {
        arm: [pd.read_csv(folder / "history.csv", index_col="step") for folder in own]
        for arm, own in folders.items()
    }
    present = {key for own in histories.values() for history in own for key in history}
    if not (keys := [key for key in ("train/error", "val/loss", "val/fg_ari") if key in present]):
        return None
    figure, axes = panels(len(keys), size=(3.7, 3.3))
    lines = {}
    for axis, key in zip(axes, keys, strict=True):
        for number, (arm, own) in enumerate(histories.items()):
            for values in (history[key].dropna() for history in own if key in history):
                marker = "." if len(values) < 10 else None
                lines[literal(arm)] = axis.plot(values, color=f"C{number}", lw=0.9, marker=marker)[
                    0
                ]
        axis.set(title=key, xlabel="step", yscale="linear" if "ari" in key else "log")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    return figure


def alpha_distribution(folders: Folders) -> Figure | None:
    """Over the test set's slots in use and all seeds, for the arms that learn α."""
    alphas: dict[str, dict[tuple[int, str], list[np.ndarray]]] = {}
    for number, (arm, own) in enumerate(folders.items()):
        for folder in own:
            with np.load(folder / "examples.npz") as file:
                for stream in ("where", "what"):
                    if (values := file.get(f"all_alpha_{stream}")) is not None and (
                        values != 1
                    ).any():
                        alphas.setdefault(stream, {}).setdefault((number, arm), []).append(values)
    if not alphas:
        return None
    figure, axes = panels(len(alphas), size=(4.6, 2.8))
    for axis, (stream, arms) in zip(axes, alphas.items(), strict=True):
        lowest = min(1, *(values.min() for parts in arms.values() for values in parts))
        for (number, arm), parts in arms.items():
            style = {"histtype": "step", "density": True, "color": f"C{number}"}
            axis.hist(np.concatenate(parts), 50, range=(lowest, 3), label=literal(arm), **style)
        axis.set(title=f"α of {stream.upper()}", yticks=[])
        axis.legend(frameon=False)
    return figure


def beside_published(published: pd.DataFrame, ours: pd.DataFrame) -> Figure:
    """A panel for each variant: the published loss by epoch, and a line for each of our seeds."""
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
