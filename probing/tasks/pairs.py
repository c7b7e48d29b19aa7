"""Several objects: can a probe tell whether two images hold the same ones?"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from datamodules.pairs import CONTROLS
from datamodules.sample import Pairs
from datamodules.synthetic.stimuli import Images
from probing.measures.behaviour import pair_scores
from probing.measures.parallel import side_by_side
from probing.measures.verdicts import NEEDS_NO_BINDING, p_above
from probing.options import ProbeOptions
from probing.plotting.curves import Panel, baselines_text, by_depth, curve, models
from probing.plotting.words import against, spaced, tested_models, where
from probing.result import Row, Units
from probing.tasks.base import Logged, PooledTask, Progress

_BAND = "auc_low", "auc_high"
_GOOD_AUC = 0.9
_NUMBERS = dict(enumerate(["two", "three", "four", "five", "six"], 2))


@dataclass
class PairTask(PooledTask):
    images: Images
    objects: int | None  # None for a user's pairs
    variants: dict[str, tuple[Pairs, Pairs]]  # to train on, and to test on
    table = "pairs"

    def rows(
        self, name: str, features: Mapping[str, Any], options: ProbeOptions, progress: Progress
    ) -> list[Row]:
        def scores_of(variant: str) -> dict[str, Row]:
            train, test = self.variants[variant]
            settings = options.pair_rank, options.pair_steps, options.seed
            return pair_scores(features, train, test, *settings)

        rows = []
        results = side_by_side(scores_of, list(self.variants))
        for done, (scores, variant) in enumerate(zip(results, self.variants, strict=True), 1):
            _, test = self.variants[variant]
            about = {"backbone": name, "variant": variant, "objects": self.objects}
            about |= {"control": variant in CONTROLS, "test_pairs": len(test.a)}
            if variant not in CONTROLS:
                count = f", {self.objects} objects" if self.objects else ""
                about["task"] = f"pairs, {variant}{count}"
            for number, (layer, score) in enumerate(scores.items(), 1):
                row = {"layer": layer, "depth": number / len(scores), **about, **score}
                rows.append(row | self._against_a_bag(variant, score["units"]))
            progress(f"{name}: pair probes", done, len(self.variants))
        return rows

    def _against_a_bag(self, variant: str, units: Units) -> Row:
        """The two images of a drawn pair hold the same features, so a bag of them has 0.5."""
        if variant in CONTROLS:
            return NEEDS_NO_BINDING
        if self.objects is None:  # a user's pairs may differ in their features
            return {"unbound": math.nan, "p": math.nan}
        return {"unbound": 0.5, "p": p_above(np.concatenate(units) - 0.5)}

    @staticmethod
    def answers(table: pd.DataFrame) -> Iterator[str]:
        needs_binding = table[~table["control"].astype(bool)]
        for name, rows in tested_models(needs_binding):
            of_variant = needs_binding[needs_binding["variant"] == rows["variant"].iloc[0]]
            for _, alike in of_variant.groupby("objects", dropna=False):
                yield f"{name} {_answer(alike[alike['backbone'] == name], alike)}"

    @staticmethod
    def panels(table: pd.DataFrame) -> list[Panel]:
        """Each variant at the fewest objects, and the last layer against their number."""
        fewest = table[table["objects"].isna() | (table["objects"] == table["objects"].min())]
        drawn: list[Panel] = [
            partial(_draw_variant, rows) for _, rows in fewest.groupby("variant", sort=False)
        ]
        if table["objects"].nunique() > 1:
            drawn.append(partial(_draw_counts, table))
        return drawn

    @staticmethod
    def findings(table: pd.DataFrame) -> Iterator[str]:
        needs_binding = table[~table["control"].astype(bool)]
        for name, rows in models(needs_binding):
            variant = rows["variant"].iloc[0]
            of_variant = needs_binding[needs_binding["variant"] == variant]
            for _, alike in of_variant.groupby("objects", dropna=False):
                yield f"{name}: {_on_pairs(alike[alike['backbone'] == name], alike)}"

    @staticmethod
    def logged(table: pd.DataFrame) -> Logged:
        has_several_counts = table["objects"].nunique() > 1
        for row in table.itertuples():
            count = f"_{row.objects}" if has_several_counts else ""
            yield row.backbone, f"{row.layer}/auc_{row.variant}{count}", row.auc


def _draw_variant(rows: pd.DataFrame, axis: Any) -> None:
    first = rows.iloc[0]
    title = f"AUC, {first['variant']}{' (control)' if first['control'] else ''}"
    by_depth(rows, "auc", title, _BAND)(axis)
    axis.set_ylim(min(0.45, rows["auc"].min() - 0.02), 1.02)


def _draw_counts(table: pd.DataFrame, axis: Any) -> None:
    variant = table["variant"].iloc[0]
    for name, rows in models(table[(table["variant"] == variant) & (table["depth"] == 1)]):
        curve(axis, rows, "objects", "auc", name, _BAND)
    axis.set(title=f"AUC, {variant}, last layer", xlabel="objects")
    axis.set_xticks(table["objects"].dropna().unique())


def _answer(rows: pd.DataFrame, with_twins: pd.DataFrame) -> str:
    best = rows.loc[rows["auc"].fillna(0).idxmax()]
    if pd.isna(best["objects"]):
        return (
            f"tells your pairs apart with an AUC of up to {best['auc']:.2f}, at "
            f"{spaced(best['layer'])}. That shows binding only if their features are the same."
        )

    objects = f"{_NUMBERS[int(best['objects'])]} objects"
    is_good = rows["binds"] & (rows["auc"] >= _GOOD_AUC)
    if is_good.any():
        first = rows[is_good].iloc[0]
        score = f"AUC {first['auc']:.2f}, {against(first, with_twins, 'auc')}"
        return f"keeps {objects} apart {where(rows['layer'], is_good)} ({score})."
    verb = "only partly keeps" if rows["binds"].any() else "is not shown to keep"
    score = f"AUC {best['auc']:.2f} at {spaced(best['layer'])}, {against(best, with_twins, 'auc')}"
    return f"{verb} {objects} apart (at best {score})."


def _on_pairs(rows: pd.DataFrame, with_baselines: pd.DataFrame) -> str:
    last = rows.iloc[-1]
    count = last["objects"]
    pairs = "your pairs" if pd.isna(count) else f"{last['variant']} pairs of {count} objects"
    text = f"on {pairs}, the last layer has AUC {last['auc']:.2f}"
    text += f"{baselines_text(with_baselines, 'auc')}."
    if last["auc"] >= 0.99:
        text += " That is the ceiling, so more objects would tell more."
    return text
