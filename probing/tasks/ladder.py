"""The pair task made harder: more objects, in combinations that the probe never trained on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from datamodules.pairs import PairDataModule
from datamodules.synthetic.stimuli import Canvas
from probing.measures.units import best_on_validation, interval_columns, mean_with_interval
from probing.measures.verdicts import p_above
from probing.options import Files, ProbeOptions
from probing.plotting.curves import Panel, by_depth, models
from probing.plotting.words import against, spaced, tested_models
from probing.result import Row, Units
from probing.tasks.base import FurtherTask, Logged, Progress, Subject
from probing.tasks.pairs import PairTask

RUNGS = (2, 3, 4, 6)
GOAL = 0.9
_MOST_BAGS = 45


def capacity(aucs: Sequence[float]) -> float:
    """The number of objects at which AUC falls below the goal, between rungs by a straight line.

    One object counts as an AUC of 1. Infinite if it never falls.
    """
    for (fewer, above), (more, below) in pairwise([(1, 1.0), *zip(RUNGS, aucs, strict=True)]):
        if below < GOAL:
            return fewer + (more - fewer) * (above - GOAL) / (above - below)
    return np.inf


class LadderTask(FurtherTask):
    table = "ladder"
    title = "The ladder: how many objects are kept apart?"
    caption = (
        "The pair probe's mean AUC over 2, 3, 4 and 6 objects, on unseen combinations. Higher is "
        "better: 1 is perfect, and a bag of features has 0.5."
    )

    def __init__(self, canvas: Canvas, options: ProbeOptions, files: Files) -> None:
        self.rungs = []
        for count in RUNGS:
            data = PairDataModule(
                objects=count,
                bags=min(options.bags, _MOST_BAGS),
                layouts=4,
                split="combinations",
                room_for=max(RUNGS),
                canvas=canvas,
            )
            pairs = data.pairs("original", "train"), data.pairs("original", "test")
            self.rungs.append(PairTask(data.images, count, {"original": pairs}))

    def measure(self, subject: Subject) -> list[Row]:
        return _summarised([row for rung in self.rungs for row in rung.measure(subject)])

    def baselines(self, options: ProbeOptions, progress: Progress) -> list[Row]:
        rows = [row for rung in self.rungs for row in rung.baselines(options, progress)]
        return _summarised(rows)

    def further_scores(self, rows: list[Row]) -> list[Row]:
        return [
            {"task": "ladder, capacity", "backbone": row["backbone"], "layer": row["layer"]}
            | {"score": row["capacity"], "ci_low": row["capacity_low"]}
            | {"ci_high": row["capacity_high"]}
            for row in rows
            if row["chosen"]
        ]

    @staticmethod
    def panels(table: pd.DataFrame) -> list[Panel]:
        return [by_depth(table, "auc", "ladder: mean AUC", ("auc_low", "auc_high"))]

    @staticmethod
    def answers(table: pd.DataFrame) -> Iterator[str]:
        for name, rows in tested_models(table):
            best = rows[rows["chosen"]].iloc[0]
            verb = "tells" if best["binds"] else "is not shown to tell"
            yield (
                f"{name} {verb} which features go together among 2 to 6 objects, in combinations "
                f"that are new (AUC {best['auc']:.2f} at {spaced(best['layer'])}, "
                f"{against(best, table, 'auc')})."
            )

    @staticmethod
    def findings(table: pd.DataFrame) -> Iterator[str]:
        for name, rows in models(table):
            best = rows[rows["chosen"]].iloc[0]
            if np.isinf(best["capacity"]):
                fall = f"stays at {GOAL} or more up to {max(RUNGS)}"
            else:
                fall = f"falls below {GOAL} at {best['capacity']:.1f}"
            high = best["capacity_high"]
            upper_end = f"over {max(RUNGS)}" if np.isinf(high) else f"{high:.1f}"
            yield (
                f"{name}: on unseen combinations, the AUC of {best['layer']} {fall} objects "
                f"(interval {min(best['capacity_low'], max(RUNGS)):.1f} to {upper_end})."
            )

    @staticmethod
    def logged(table: pd.DataFrame) -> Logged:
        for row in table.itertuples():
            yield row.backbone, f"{row.layer}/ladder_auc", row.auc


def _summarised(rung_rows: list[Row]) -> list[Row]:
    """A row for each layer. AUC is within each test bag; a third of those choose the layer."""
    rungs_by_layer = defaultdict(list)
    for row in rung_rows:
        rungs_by_layer[row["backbone"], row["layer"]].append(row)
    rows_by_model = defaultdict(list)
    for (name, layer), rungs in rungs_by_layer.items():
        rows_by_model[name].append({"backbone": name, "layer": layer} | _over_rungs(rungs))
    return [
        row | {"chosen": row is best_on_validation(rows)}
        for rows in rows_by_model.values()
        for row in rows
    ]


def _over_rungs(rungs: list[Row]) -> Row:
    """The capacity's interval runs between the capacities of the ends of the rungs' intervals."""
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
        "p": p_above(units.test - 0.5),
        "task": "ladder",
        "units": units,
    }
