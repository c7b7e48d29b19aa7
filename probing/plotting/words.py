"""Phrases for the sentences of a report."""

import re
from collections.abc import Iterator, Sequence

import pandas as pd

from probing.backbones.baselines import LOCAL
from probing.plotting.curves import models

UNTRAINED = " (untrained)"
COSINE = " (cosine)"


def tested_models(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yields the models that were asked for, without their untrained twins and other readings."""
    return ((name, rows) for name, rows in models(table) if not name.endswith((UNTRAINED, COSINE)))


def spaced(layer: str) -> str:
    """Writes a layer's name for a sentence: 'block4' is 'block 4', and '4' is 'layer 4'."""
    return f"layer {layer}" if layer.isdecimal() else re.sub(r"^([a-z]+)(\d+)$", r"\1 \2", layer)


def listed(items: Sequence[object]) -> str:
    """Joins items as in '2, 4 and 6'."""
    *first, last = map(str, items)
    return f"{', '.join(first)} and {last}" if first else last


def where(layers: pd.Series, holds: pd.Series) -> str:
    """Names the layers where something holds,
    as in 'from block 4 on' or 'at block 4 and block 9'.
    """
    places = [place for place, is_so in enumerate(holds) if is_so]
    names = [spaced(layers.iloc[place]) for place in places]
    if len(places) < 3 or places[-1] - places[0] >= len(places):
        return f"at {listed(names)}"
    is_to_the_end = places[-1] == len(layers) - 1
    return f"from {names[0]} on" if is_to_the_end else f"from {names[0]} to {names[-1]}"


def against(row: pd.Series, table: pd.DataFrame, column: str) -> str:
    """Returns text such as 'against 0.50 without binding and 0.51 untrained'."""
    text = f"against {row['unbound']:z.2f} without binding"
    is_twin = (table["backbone"] == row["backbone"] + UNTRAINED) & (table["layer"] == row["layer"])
    return (
        f"{text} and {table.loc[is_twin, column].iloc[0]:z.2f} untrained" if is_twin.any() else text
    )


def beside_local(row: pd.Series, table: pd.DataFrame, score: Sequence[str]) -> str:
    """Returns a further sentence if the baseline `local` does as well as this row, or else "".

    `score` names the columns of the score and of its interval.
    """
    column, low, _ = score
    local = table[(table["backbone"] == LOCAL) & table["binds"]]
    if local.empty or local[column].max() < row[low]:
        return ""
    return (
        f" A count of 2 × 2 pixel blocks does as well ({local[column].max():.2f}), so these "
        "stimuli do not show that it has objects. Try --stimuli cored."
    )


def by_count(rows: pd.DataFrame, does: str, does_not: str) -> str:
    """Returns the rest of a sentence on a score at several numbers of objects,
    after its subject.
    """
    passed = rows[rows["binds"]]
    failed = rows[~rows["binds"]]
    shown = (passed if len(passed) else failed).iloc[0]
    score = f"{shown['accuracy']:.0%} right with {shown['objects']}"
    score += f", against {shown['unbound']:.0%} without binding"
    if passed.empty:
        return f"{does_not} among {listed(failed['objects'])} objects ({score})."
    limit = f" That is not shown with {listed(failed['objects'])}." if len(failed) else ""
    return f"{does} among {listed(passed['objects'])} objects ({score}).{limit}"


def layer_to_quote(rows: pd.DataFrame) -> pd.Series:
    """Returns the layer that was chosen on validation.

    If only others bind, it is the last of those.
    """
    chosen = rows[rows["chosen"]].iloc[0]
    if chosen["binds"] or not rows["binds"].any():
        return chosen
    return rows[rows["binds"]].iloc[-1]
