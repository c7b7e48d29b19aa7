"""Makes the table and the figure of docs/scorecard.md from the files in docs/results/scorecards."""

import json
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.doc_tables import DOCS, markdown_table, replace_table
from probing.plotting.panels import literal, panels
from probing.plotting.words import spaced

_STIMULI = ("cored", "tethered")
_READOUTS = ("linear", "quadratic", "attention")
_BASELINES = {"local": "2 × 2 blocks (`local`)", "pixels": "raw pixels"}


def read_cards(folder: Path = DOCS / "results" / "scorecards") -> list[dict[str, Any]]:
    """Reads the scorecards, which must all have one version."""
    cards = [json.loads(file.read_bytes()) for file in sorted(folder.glob("*.json"))]
    if len({card["version"] for card in cards}) != 1:
        raise SystemExit(f"{folder}: the scorecards must all have one version")
    return cards


def scores_of(cards: list[dict[str, Any]]) -> pd.DataFrame:
    """Returns a row for each model, stimuli and readout: the best models first, baselines last."""
    table = pd.DataFrame([{"model": x["model"], **score} for x in cards for score in x["scores"]])
    means = table[table["chosen"]].groupby("model")["share"].mean()
    table = table.sort_values("model", key=lambda names: -names.map(means), kind="stable")
    baselines = [
        {"model": title, **score}
        for name, title in _BASELINES.items()
        for score in cards[0]["baselines"][name]
    ]
    return pd.concat([table, pd.DataFrame(baselines)], ignore_index=True)


def markdown(cards: list[dict[str, Any]]) -> str:
    """Returns the table of each model's chosen scores in percent, and the cards' notes."""
    table_rows = []
    scores = scores_of(cards)
    for model, rows in scores[scores["chosen"]].groupby("model", sort=False):
        cells = [_cell(rows[rows["stimuli"] == name].iloc[0]) for name in _STIMULI]
        table_rows.append([model, *cells])
    table = markdown_table(["model", *_STIMULI], table_rows)
    notes = [f"- **{card['model']}**: {card['note']}" for card in cards if card["note"]]
    return "\n".join([table, "", *notes]).rstrip()


def _cell(row: pd.Series) -> str:
    share, low, high = 100 * row[["share", "ci_low", "ci_high"]]
    text = f"{share:z.0f} [{low:z.0f}, {high:z.0f}]"
    if not row["binds"]:
        return f"{text}, not shown"
    return f"{text}, {row['readout']} on {spaced(row['layer'])}"


def figure_of(cards: list[dict[str, Any]]) -> Figure:
    """Draws each model's three readouts, with their intervals."""
    scores = scores_of(cards)
    names = list(scores["model"].unique())
    figure, axes = panels(len(_STIMULI), size=(4.6, 1.2 + 0.34 * len(names)))
    for axis, stimuli in zip(axes, _STIMULI, strict=True):
        for number, readout in enumerate(_READOUTS):
            rows = scores[(scores["stimuli"] == stimuli) & (scores["readout"] == readout)]
            heights = rows["model"].map(names.index) + 0.24 * (number - 1)
            axis.hlines(heights, 100 * rows["ci_low"], 100 * rows["ci_high"], f"C{number}")
            axis.plot(100 * rows["share"], heights, "os^"[number], markersize=4, label=readout)
        labels = [literal(name.replace("`", "")) if axis is axes[0] else "" for name in names]
        axis.set_yticks(range(len(names)), labels)
        axis.set(title=stimuli, xlabel="bits recovered, % (95% interval)", xlim=(-10, 103))
        axis.invert_yaxis()
    axes[-1].legend(title="readout", loc="lower right", frameon=False)
    return figure


def main() -> None:
    cards = read_cards()
    replace_table(DOCS / "scorecard.md", markdown(cards))
    figure_of(cards).savefig(DOCS / "scorecard.png", dpi=110)


if __name__ == "__main__":
    main()
