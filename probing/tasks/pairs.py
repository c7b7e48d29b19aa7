"""Several objects: can a probe tell whether two images hold the same ones?"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from datamodules.pairs import CONTROLS
from datamodules.sample import Pairs
from datamodules.synthetic.stimuli import Images
from probing.measures.behaviour import pair_scores
from probing.measures.parallel import side_by_side
from probing.options import ProbeOptions
from probing.plotting.curves import Panel, baselines_text, by_depth, curve, models
from probing.result import Row
from probing.tasks.base import Logged, PooledTask, Progress

_BAND = "auc_low", "auc_high"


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
                rows.append({"layer": layer, "depth": number / len(scores), **about, **score})
            progress(f"{name}: pair probes", done, len(self.variants))
        return rows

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


def _on_pairs(rows: pd.DataFrame, with_baselines: pd.DataFrame) -> str:
    last = rows.iloc[-1]
    count = last["objects"]
    pairs = "your pairs" if pd.isna(count) else f"{last['variant']} pairs of {count} objects"
    text = f"on {pairs}, the last layer has AUC {last['auc']:.2f}"
    text += baselines_text(with_baselines, "auc")
    good = rows.loc[rows["auc"] >= 0.9, "layer"]
    text += f"; it first reaches 0.9 at {good.iloc[0]}." if len(good) else "; none has 0.9."
    if last["auc"] >= 0.99:
        text += " That is the ceiling, so more objects would tell more."
    return text
