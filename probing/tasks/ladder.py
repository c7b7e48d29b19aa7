"""The pair task made harder: more objects, in combinations that the probe never trained on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from datamodules.pairs import PairDataModule
from datamodules.utils.errors import require
from probing.backbones.baselines import BASELINES
from probing.measures.units import best_on_validation, interval_columns, mean_with_interval
from probing.measures.verdicts import above
from probing.options import Files, ProbeOptions
from probing.plotting.curves import Panel, by_depth
from probing.plotting.words import against, beside_local, layer_to_quote, spaced, tested_models
from probing.result import Row, Units
from probing.tasks.base import Logged, Progress, Subject, Task
from probing.tasks.pairs import PairSet, unless_filled

RUNGS = (2, 3, 4, 6)
GOAL = 0.9
_MOST_BAGS = 45


def capacity(aucs: Sequence[float]) -> float:
    """Returns the number of objects at which AUC falls below the goal, between rungs by a straight
    line.

    One object counts as an AUC of 1. Infinite if it never falls.
    """
    for (fewer, higher), (more, lower) in pairwise([(1, 1.0), *zip(RUNGS, aucs, strict=True)]):
        if lower < GOAL:
            return fewer + (more - fewer) * (higher - GOAL) / (higher - lower)
    return np.inf


class LadderTask(Task):
    """Runs the pair probe on 2, 3, 4 and 6 objects, in combinations that it never trained on."""

    table = "ladder"
    title = "The ladder: how many objects are kept apart?"
    caption = (
        "The pair probe's mean AUC over 2, 3, 4 and 6 objects, on unseen combinations. Higher is "
        "better: 1 is perfect, and a bag of features has 0.5."
    )
    score = ("auc", "auc_low", "auc_high")
    score_name = "AUC"
    conditions = ("stimuli",)
    ranks_by_readout = True

    def __init__(self, options: ProbeOptions, files: Files) -> None:
        super().__init__(options, files)
        asked = options.stimuli or ["filled"]
        require(asked != ["tethered"], "stimuli: tethered has two objects, and so no ladder")
        if "tethered" in asked:
            self.notes.append("The ladder leaves out tethered, which has just two objects.")
        self.rungs = [self._rung(x, count) for x in asked if x != "tethered" for count in RUNGS]

    def _rung(self, stimuli: str, count: int) -> PairSet:
        data = PairDataModule(
            objects=count,
            bags=min(self.options.bags, _MOST_BAGS),
            layouts=4,
            split="combinations",
            room_for=max(RUNGS),
            canvas=self.canvas,
            stimuli=stimuli,
        )
        pairs = data.pairs("original", "train"), data.pairs("original", "test")
        return PairSet(data.images, stimuli, count, {"original": pairs})

    def measure(self, subject: Subject) -> list[Row]:
        return _summarised([row for rung in self.rungs for row in rung.measure(subject)])

    def baselines(self, options: ProbeOptions, progress: Progress) -> list[Row]:
        rows = [row for rung in self.rungs for row in rung.baselines(options, progress)]
        return _summarised(rows)

    def further_scores(self, rows: list[Row]) -> list[Row]:
        return [
            {"task": f"{row['task']}, capacity", "backbone": row["backbone"], "layer": row["layer"]}
            | {"score": row["capacity"], "ci_low": row["capacity_low"]}
            | {"ci_high": row["capacity_high"]}
            for row in rows
            if row["chosen"]
        ]

    @staticmethod
    def panels(table: pd.DataFrame) -> list[Panel]:
        return [
            by_depth(rows, "auc", f"ladder, {stimuli}: mean AUC", ("auc_low", "auc_high"))
            for stimuli, rows in table.groupby("stimuli", sort=False)
        ]

    @staticmethod
    def answers(table: pd.DataFrame) -> Iterator[str]:
        for stimuli, alike in table.groupby("stimuli", sort=False):
            for name, rows in tested_models(alike):
                best = layer_to_quote(rows)
                verb = "tells" if best["binds"] else "is not shown to tell"
                yield (
                    f"{name} {verb} which features go together among 2 to 6 {stimuli} objects, in "
                    f"combinations that are new (AUC {best['auc']:.2f} at {spaced(best['layer'])}, "
                    f"{against(best, alike, 'auc')}).{beside_local(best, alike, LadderTask.score)}"
                )

    @staticmethod
    def findings(table: pd.DataFrame) -> Iterator[str]:
        for _, best in table[table["chosen"] & ~table["backbone"].isin(BASELINES)].iterrows():
            if np.isinf(best["capacity"]):
                fall = f"stays at {GOAL} or more up to {max(RUNGS)}"
            else:
                fall = f"falls below {GOAL} at {best['capacity']:.1f}"
            high = best["capacity_high"]
            upper_end = f"over {max(RUNGS)}" if np.isinf(high) else f"{high:.1f}"
            yield (
                f"{best['backbone']}: on unseen combinations, the AUC of {best['layer']} {fall} "
                f"{best['stimuli']} objects "
                f"(interval {min(best['capacity_low'], max(RUNGS)):.1f} to {upper_end})."
            )

    @staticmethod
    def logged(table: pd.DataFrame) -> Logged:
        for row in table.itertuples():
            yield row.backbone, f"{row.layer}/ladder_auc{unless_filled(row.stimuli, '_')}", row.auc


def _summarised(rung_rows: list[Row]) -> list[Row]:
    """Returns a row for each layer.

    AUC is within each test bag, and a third of those choose the layer.
    """
    rungs_by_layer = defaultdict(list)
    for row in rung_rows:
        rungs_by_layer[row["backbone"], row["stimuli"], row["layer"]].append(row)
    rows_by_model = defaultdict(list)
    for (name, stimuli, layer), rungs in rungs_by_layer.items():
        about = {"backbone": name, "layer": layer, "stimuli": stimuli}
        about["task"] = f"ladder{unless_filled(stimuli, ', ')}"
        rows_by_model[name, stimuli].append(about | _over_rungs(rungs))
    return [
        row | {"chosen": row is best_on_validation(rows)}
        for rows in rows_by_model.values()
        for row in rows
    ]


def _over_rungs(rungs: list[Row]) -> Row:
    """Summarises one layer over all numbers of objects.

    The capacity's interval runs between the capacities of the ends of the rungs' intervals.
    """
    units = Units(
        validation=np.concatenate([rung["units"].validation for rung in rungs]),
        test=np.concatenate([rung["units"].test for rung in rungs]),
    )
    aucs, lows, highs = zip(
        *(mean_with_interval(rung["units"].test) for rung in rungs), strict=True
    )
    return {
        "capacity": capacity(aucs),
        **interval_columns(units.test, "auc", "auc_low", "auc_high"),
        **{f"auc_{count}": auc for count, auc in zip(RUNGS, aucs, strict=True)},
        "depth": rungs[0]["depth"],
        "capacity_low": capacity(np.nan_to_num(lows, nan=0.0).tolist()),
        "capacity_high": capacity(np.nan_to_num(highs, nan=1.0).tolist()),
        "unbound": 0.5,
        **above(units.test - 0.5),
        "units": units,
    }
