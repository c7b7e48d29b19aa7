"""A few plain sentences on what the tables say."""

import math
from collections.abc import Iterator
from itertools import pairwise

import pandas as pd

from probing.backbones.floors import FLOORS
from probing.report.figures import models
from probing.result import Result


def findings(result: Result) -> list[str]:
    """For each backbone: what the pair probe, then the one-object measures, found."""
    sentences = [*_ranking(result), *_on_further_tasks(result)]
    needs_binding = result.pairs[~result.pairs["control"].astype(bool)]
    for name, rows in models(needs_binding):
        sentences += [f"{name}: {text}" for text in _on_pairs(rows, needs_binding)]
    for name, rows in models(result.layers):
        sentences += [f"{name}: {text}" for text in _on_layers(rows, result.layers)]
    if len(result.layers) and (dropped := result.layers["dropped"].iloc[0]):
        total = dropped + result.layers["images"].iloc[0]
        sentences.append(f"Balancing the labels cost {dropped:,} of {total:,} images.")
    return sentences + result.notes


def _ranking(result: Result) -> Iterator[str]:
    for task, tests in (
        result.differences.groupby("task", sort=False) if len(result.differences) else ()
    ):
        rows = list(result.ranking[result.ranking["task"] == task].itertuples())
        apart = {
            frozenset(pair) for pair in tests.loc[tests["p_holm"] <= 0.05, ["a", "b"]].to_numpy()
        }
        text = f"On {task}, {rows[0].backbone} ({rows[0].score:.2f})"
        for before, row in pairwise(rows):
            is_ahead = {before.backbone, row.backbone} in apart
            text += ", which" * (before is not rows[0])
            verb = "beats" if is_ahead else "is not shown to differ from"
            text += f" {verb} {row.backbone} ({row.score:.2f})"
        yield f"{text}."


def _on_further_tasks(result: Result) -> Iterator[str]:
    for name, rows in models(result.ladder) if len(result.ladder) else ():
        best = rows[rows["chosen"]].iloc[0]
        fall = (
            f"falls below 0.9 at {best['capacity']:.1f}"
            if best["capacity"] < math.inf
            else "stays at 0.9 or more up to 6"
        )
        yield f"{name}: on unseen combinations, the AUC of {best['layer']} {fall} objects."
    for name, rows in models(result.patches) if len(result.patches) else ():
        best = rows[rows["chosen"]].iloc[0]
        floors = result.patches[result.patches["grid"] == best["grid"]]
        yield (
            f"{name}: two patches of {best['layer']} are told to share an object with AUC "
            f"{best['auc']:.2f}{_floors(floors, 'auc')}, and {best['matched_auc']:.2f} at equal "
            "distance."
        )
    for (name, test), rows in (
        result.captions.groupby(["backbone", "test"]) if len(result.captions) else ()
    ):
        found = ", ".join(f"{row.accuracy:.2f} with {row.objects}" for row in rows.itertuples())
        yield f"{name}: on {test} captions, the accuracy is {found} objects; 0.5 is chance."


def _floors(table: pd.DataFrame, column: str) -> str:
    rows = table[table["backbone"].isin(FLOORS)].dropna(subset=column)
    found = ", ".join(f"{row['backbone']} {row[column]:z.2f}" for _, row in rows.iterrows())
    return f" (floors: {found})" if found else ""


def _on_pairs(own: pd.DataFrame, table: pd.DataFrame) -> Iterator[str]:
    variant = own["variant"].iloc[0]
    for count, rows in own[own["variant"] == variant].groupby("objects", dropna=False):
        alike = table[(table["variant"] == variant) & table["objects"].isin(rows["objects"])]
        last, good = rows.iloc[-1], rows[rows["auc"] >= 0.9]
        what = "your pairs" if pd.isna(count) else f"{variant} pairs of {count} objects"
        yield (
            f"on {what}, the last layer has AUC {last['auc']:.2f}{_floors(alike, 'auc')}; "
            + (
                f"it first reaches 0.9 at {good['layer'].iloc[0]}."
                if len(good)
                else "none has 0.9."
            )
            + " That is the ceiling, so more objects would tell more." * bool(last["auc"] >= 0.99)
        )


def _on_layers(own: pd.DataFrame, table: pd.DataFrame) -> Iterator[str]:
    count, shares = len(own), own.dropna(subset="conjunction_share")
    if len(shares):
        top = shares.loc[shares["conjunction_share"].idxmax()]
        yield (
            f"the conjunction share is highest at {top['layer']}: {top['conjunction_share']:.3f}, "
            f"95% interval {top['share_low']:.3f} to {top['share_high']:.3f}"
            f"{_floors(table, 'conjunction_share')}."
        )
    yield (
        f"{own['bound'].sum()} of {count} layers are bound (not additive); the paper's rule says "
        f"{own['paper_rule'].sum()}."
        + f" In {own['at_ceiling'].sum()} both probes are at the ceiling, so ΔAcc cannot show it."
        * bool(own["at_ceiling"].any())
    )
    if len(weak := own.loc[own["near_chance"], "layer"]):
        yield f"the probes are near chance in {', '.join(weak)}, so their geometry means little."
