"""Several objects: can a probe tell whether two images hold the same ones?"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from datamodules.pairs import CONTROLS, PairDataModule
from datamodules.readers.labelled import ImageFiles, read_labelled_pairs
from datamodules.sample import Pairs
from datamodules.synthetic.stimuli import Images
from datamodules.utils.errors import require
from probing.backbones.baselines import LOCAL
from probing.measures.behaviour import pair_scores
from probing.measures.parallel import side_by_side
from probing.measures.verdicts import NEEDS_NO_BINDING, above
from probing.options import Files, ProbeOptions
from probing.plotting.curves import Panel, baseline_style, baselines_text, by_depth, curve, models
from probing.plotting.words import against, beside_local, spaced, tested_models, where
from probing.result import Row, Units
from probing.tasks.base import (
    Logged,
    Progress,
    Subject,
    Task,
    features_of_baselines,
    pooled_features,
)

_BAND = "auc_low", "auc_high"
_OWN = "yours"
_NUMBERS = dict(enumerate(["two", "three", "four", "five", "six"], 2))


@dataclass
class PairSet:
    """One pool of images, and the pairs of each variant among them."""

    images: Images
    stimuli: str
    objects: int | None  # None for a user's pairs
    variants: dict[str, tuple[Pairs, Pairs]]  # to train on, and to test on

    def measure(self, subject: Subject) -> list[Row]:
        """Returns a row for each variant and each of a model's layers."""
        features = pooled_features(self.images, subject)
        return self._rows(subject.backbone.name, features, subject.options, subject.progress)

    def baselines(self, options: ProbeOptions, progress: Progress) -> list[Row]:
        """Returns a row for each variant and each baseline."""
        rows = []
        for name, values in features_of_baselines(self.images, progress).items():
            rows += self._rows(name, {name: values}, options, progress)
        return rows

    def _rows(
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
            about["stimuli"] = self.stimuli
            if variant not in CONTROLS:
                count = f", {self.objects} objects" if self.objects else ""
                about["task"] = f"pairs, {variant}{count}{unless_filled(self.stimuli, ', ')}"
            for number, (layer, score) in enumerate(scores.items(), 1):
                row = {"layer": layer, "depth": number / len(scores), **about, **score}
                rows.append(row | self._against_a_bag(variant, score["units"]))
            progress(f"{name}: pair probes", done, len(self.variants))
        return rows

    def _against_a_bag(self, variant: str, units: Units) -> Row:
        """Tests the AUC against 0.5, since both images of a synthetic pair hold one bag."""
        if variant in CONTROLS:
            return NEEDS_NO_BINDING
        if self.objects is None:  # a user's pairs may differ in their features
            return {"unbound": math.nan, "p": math.nan}
        return {"unbound": 0.5, **above(np.concatenate(units) - 0.5)}


class PairTask(Task):
    """Trains a probe to tell whether two images hold the same objects."""

    table = "pairs"
    title = "Pairs: are objects kept apart?"
    caption = (
        "The test AUC of a probe that tells whether two images hold the same objects. 1 is "
        "perfect, and a bag of features has 0.5. Bands are 95% intervals. A control needs no "
        "binding, and `local` is a count of blocks of 2 × 2 pixels, which knows no objects."
    )
    figure_file = "behaviour"
    score = ("auc", *_BAND)
    score_name = "AUC"
    conditions = ("stimuli", "variant", "objects")
    reads = "pairs"
    ranks_by_readout = True

    def __init__(self, options: ProbeOptions, files: Files) -> None:
        super().__init__(options, files)
        if files.pairs:
            folder = files.images or files.pairs.parent
            paths, splits, self.notes = read_labelled_pairs(files.pairs, folder, options.seed)
            variants = {_OWN: (splits["train"], splits["test"])}
            self.sets = [PairSet(ImageFiles(paths, options.image_size), _OWN, None, variants)]
            return
        self.sets = []
        for stimuli in options.stimuli or ["filled"]:
            counts = [x for x in options.objects if x == 2 or stimuli != "tethered"]
            require(counts, "stimuli: tethered has just two objects, so objects must include 2")
            self.sets += [self._synthetic(stimuli, count, max(counts)) for count in counts]

    def _synthetic(self, stimuli: str, count: int, room_for: int) -> PairSet:
        options = self.options
        data = PairDataModule(
            objects=count,
            features=options.pair_features,
            bags=options.bags,
            layouts=options.layouts,
            split=options.split,
            room_for=room_for,
            canvas=self.canvas,
            stimuli=stimuli,
        )
        variants = {x: (data.pairs(x, "train"), data.pairs(x, "test")) for x in options.variants}
        return PairSet(data.images, stimuli, count, variants)

    @staticmethod
    def applies(options: ProbeOptions, files: Files) -> bool:
        """Returns whether the task can run.

        The user's own labelled images take the place of all synthetic ones.
        """
        return bool(files.pairs or (options.variants and not files.labels))

    def measure(self, subject: Subject) -> list[Row]:
        return [row for pairs in self.sets for row in pairs.measure(subject)]

    def baselines(self, options: ProbeOptions, progress: Progress) -> list[Row]:
        return [row for pairs in self.sets for row in pairs.baselines(options, progress)]

    def samples(self) -> dict[str, list[tuple[str, NDArray[np.uint8]]]]:
        """Returns a same and a different test pair of each variant, at the most objects."""
        samples: dict[str, list[tuple[str, NDArray[np.uint8]]]] = {}
        for pairs in self.sets:
            for variant, (_, test) in pairs.variants.items():
                shown = samples[variant + unless_filled(pairs.stimuli, ", ")] = []
                for value, label in ((1, "same"), (0, "different")):
                    row = np.flatnonzero(test.same == value)[0]
                    shown += [(label, pairs.images[side[row]]) for side in (test.a, test.b)]
        return samples

    @staticmethod
    def answers(table: pd.DataFrame) -> Iterator[str]:
        for name, _ in tested_models(table):
            for alike in _first_tests(table):
                yield f"{name} {_answer(alike[alike['backbone'] == name], alike)}"

    @staticmethod
    def panels(table: pd.DataFrame) -> list[Panel]:
        """Plots each variant at the fewest objects, and the last layer against their number."""
        panels: list[Panel] = []
        for _, own in table.groupby("stimuli", sort=False):
            fewest = own[own["objects"].isna() | (own["objects"] == own["objects"].min())]
            panels += [partial(_draw_variant, x) for _, x in fewest.groupby("variant", sort=False)]
            if own["objects"].nunique() > 1:
                panels.append(partial(_draw_counts, own))
        return panels

    @staticmethod
    def findings(table: pd.DataFrame) -> Iterator[str]:
        for name, _ in models(table):
            for alike in _first_tests(table):
                yield f"{name}: {_on_pairs(alike[alike['backbone'] == name], alike)}"

    @staticmethod
    def logged(table: pd.DataFrame) -> Logged:
        has_several_counts = table["objects"].nunique() > 1
        for row in table.itertuples():
            suffix = f"_{row.objects}" if has_several_counts else ""
            suffix += unless_filled(row.stimuli, "_")
            yield row.backbone, f"{row.layer}/auc_{row.variant}{suffix}", row.auc


def unless_filled(stimuli: str, separator: str) -> str:
    """Returns the name of the stimuli as a suffix, or nothing for the default ones."""
    return "" if stimuli in ("filled", _OWN) else separator + stimuli


def _first_tests(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yields the rows of the first variant that needs binding, for each stimuli and count."""
    needs_binding = table[~table["control"].astype(bool)]
    of_variant = needs_binding[needs_binding["variant"].isin(needs_binding["variant"][:1])]
    for _, alike in of_variant.groupby(["stimuli", "objects"], dropna=False, sort=False):
        yield alike


def _draw_variant(rows: pd.DataFrame, axis: Any) -> None:
    first = rows.iloc[0]
    title = f"AUC, {first['variant']}{unless_filled(first['stimuli'], ', ')}"
    by_depth(rows, "auc", title + (" (control)" if first["control"] else ""), _BAND)(axis)
    axis.set_ylim(min(0.45, rows["auc"].min() - 0.02), 1.02)


def _draw_counts(table: pd.DataFrame, axis: Any) -> None:
    first = table.iloc[0]
    last_layers = table[(table["variant"] == first["variant"]) & (table["depth"] == 1)]
    for name, rows in models(last_layers):
        curve(axis, rows, "objects", "auc", name, _BAND)
    local = last_layers[last_layers["backbone"] == LOCAL]
    axis.plot(local["objects"], local["auc"], label=LOCAL, **baseline_style(LOCAL))
    title = f"{first['variant']}{unless_filled(first['stimuli'], ', ')}, last layer"
    axis.set(title=title, xlabel="objects", ylabel="AUC", xticks=table["objects"].unique())


def _answer(rows: pd.DataFrame, with_baselines: pd.DataFrame) -> str:
    binding = rows[rows["binds"]]
    shown = binding if len(binding) else rows
    best = shown.loc[shown["auc"].fillna(0).idxmax()]
    if pd.isna(best["objects"]):
        return (
            f"tells your pairs apart with an AUC of up to {best['auc']:.2f}, at "
            f"{spaced(best['layer'])}. That shows binding only if their features are the same."
        )

    objects = f"{_NUMBERS[int(best['objects'])]}{unless_filled(best['stimuli'], ' ')} objects"
    score = f"AUC up to {best['auc']:.2f} at {spaced(best['layer'])}, "
    score += against(best, with_baselines, "auc")
    if binding.empty:
        return f"is not shown to keep {objects} apart ({score})."
    local = beside_local(best, with_baselines, PairTask.score)
    return f"keeps {objects} apart {where(rows['layer'], rows['binds'])} ({score}).{local}"


def _on_pairs(rows: pd.DataFrame, with_baselines: pd.DataFrame) -> str:
    last = rows.iloc[-1]
    pairs = "your pairs"
    if not pd.isna(last["objects"]):
        pairs = f"{last['variant']} pairs of {last['objects']} {last['stimuli']} objects"
    text = f"on {pairs}, the last layer has AUC {last['auc']:.2f}"
    text += f"{baselines_text(with_baselines, 'auc')}."
    if last["auc"] >= 0.99:
        text += " That is the ceiling, so other stimuli or more objects would tell more."
    return text
