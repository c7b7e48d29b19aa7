"""Binding over training: each score against the step, with a line for each layer."""

from collections import defaultdict
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from probing.plotting.curves import chance_line, curve, figure_of
from probing.plotting.panels import literal

PREFIX = "binding/"
CAPTION = (
    "Each line is a layer, from before the first step on. Higher is better. An untrained model may "
    "be far above the dotted line already, so what training adds is the rise from step 0."
)
# The paper's measures of geometry are logged too, and say too little to be drawn.
_UNDRAWN = ("rank_matched", "tail_energy", "delta_accuracy")
_MOST_PANELS = 12


def over_training(history: pd.DataFrame) -> Figure | None:
    """Draws the binding scores over training.

    `history` has a row for each step, in its index, and columns such as binding/LAYER/NAME.
    """
    lines: dict[str, dict[str, pd.Series]] = defaultdict(dict)
    for key in (key for key in history if key.startswith(PREFIX)):
        layer, _, name = key.removeprefix(PREFIX).rpartition("/")
        if name not in _UNDRAWN:
            lines[name][layer] = history[key].dropna()
    panels = [partial(_draw, name, by_layer) for name, by_layer in lines.items()]
    return figure_of(panels[:_MOST_PANELS]) if panels else None


def _draw(name: str, by_layer: dict[str, pd.Series], axis: Any) -> None:
    for layer, values in by_layer.items():
        curve(axis, pd.DataFrame({"step": values.index, "value": values}), "step", "value", layer)
    if name.startswith(("auc_original", "auc_swapped", "ladder")):
        chance_line(axis, 0.5)
    elif name == "conjunction_share":
        chance_line(axis, 0)
    axis.set(title=literal(name.replace("auc_", "pairs: AUC, ").replace("_", " ")), xlabel="step")
    axis.locator_params("x", integer=True)
