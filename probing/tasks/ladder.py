"""The pair task made harder: more objects, in combinations that the probe never trained on."""

from itertools import pairwise

import numpy as np

from datamodules.pairs import PairDataModule
from datamodules.synthetic.stimuli import Canvas
from probing.measures.units import best_on_validation, mean_with_interval
from probing.options import ProbeOptions
from probing.result import Row, Units
from probing.tasks.base import Progress, Subject, Task
from probing.tasks.pairs import PairTask

RUNGS, GOAL = (2, 3, 4, 6), 0.9


def capacity(aucs: list[float]) -> float:
    """The number of objects at which AUC falls below the goal, between rungs by a straight line.

    One object counts as an AUC of 1. Infinite if it never falls.
    """
    for (fewer, above), (more, below) in pairwise([(1, 1.0), *zip(RUNGS, aucs, strict=True)]):
        if below < GOAL:
            return fewer + (more - fewer) * (above - GOAL) / (above - below)
    return np.inf


class LadderTask(Task):
    table = "ladder"

    def __init__(self, canvas: Canvas, options: ProbeOptions) -> None:
        self.rungs, bags = [], min(options.bags, 45)
        for count in RUNGS:
            sizes = {"objects": count, "bags": bags, "layouts": 4, "room_for": max(RUNGS)}
            data = PairDataModule(split="combinations", canvas=canvas, **sizes)  # type: ignore[arg-type]
            pairs = data.pairs("original", "train"), data.pairs("original", "test")
            self.rungs.append(PairTask(data.images, count, {"original": pairs}))

    def measure(self, subject: Subject) -> list[Row]:
        return _summarised([row for rung in self.rungs for row in rung.measure(subject)])

    def floors(self, options: ProbeOptions, progress: Progress) -> list[Row]:
        return _summarised([row for rung in self.rungs for row in rung.floors(options, progress)])


def _summarised(rows: list[Row]) -> list[Row]:
    """A row for each layer. AUC is within each test bag; a third of those choose the layer."""
    found: dict[str, list[Row]] = {}
    for name, layer in dict.fromkeys((row["backbone"], row["layer"]) for row in rows):
        own = [row for row in rows if (row["backbone"], row["layer"]) == (name, layer)]
        units = Units(*map(np.concatenate, zip(*(row["units"] for row in own), strict=True)))
        aucs = [float(np.nanmean(row["units"].test)) for row in own]
        mean = dict(
            zip(("auc", "auc_low", "auc_high"), mean_with_interval(units.test), strict=True)
        )
        row = {"backbone": name, "layer": layer, "capacity": capacity(aucs), **mean}
        row |= {f"auc_{count}": value for count, value in zip(RUNGS, aucs, strict=True)}
        found.setdefault(name, []).append(
            row | {"depth": own[0]["depth"], "task": "ladder", "units": units}
        )
    return [
        row | {"chosen": row is best_on_validation(own)} for own in found.values() for row in own
    ]
