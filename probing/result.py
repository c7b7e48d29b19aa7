"""The tables of a probing run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from probing.options import FURTHER_TASKS

PAIR_COLUMNS = ["backbone", "layer", "variant", "auc", "accuracy", "auc_low", "auc_high"]
PAIR_COLUMNS += ["objects", "control", "depth", "test_pairs", "unbound", "p", "p_holm", "binds"]
LAYER_COLUMNS = ["backbone", "layer", "score", "rank_matched", "tail_energy", "delta_accuracy"]
LAYER_COLUMNS += ["conjunction_share", "bound", "depth"]
FURTHER_TABLES = (*FURTHER_TASKS, "ranking", "differences")
Row = dict[str, Any]


class Units(NamedTuple):
    """A score for each independent unit, such as an image; NaN where it does not apply."""

    validation: NDArray[np.floating]  # chooses the layer
    test: NDArray[np.floating]


@dataclass
class Result:
    """Layers are in order of depth. Baselines are backbones with names of their own, as `pixels`.

    Each further table is an attribute too, as in `result.patches`. The table of a task that was
    not run is empty.
    """

    layers: pd.DataFrame
    pairs: pd.DataFrame
    angles: pd.DataFrame  # backbone, layer, number, radians
    notes: list[str] = field(default_factory=list)
    further: dict[str, pd.DataFrame] = field(default_factory=dict)
    maps: dict[tuple[str, str], NDArray[np.floating]] = field(default_factory=dict)
    """For each backbone and layer: the chance that each patch shares one chosen patch's object."""

    def __getattr__(self, name: str) -> pd.DataFrame:
        if name not in FURTHER_TABLES:
            raise AttributeError(f"a probing result has no {name!r}")
        return self.further.get(name, pd.DataFrame())

    @classmethod
    def of(cls, rows: Mapping[str, list[Row]], notes: Iterable[str] = ()) -> "Result":
        def table(name: str) -> pd.DataFrame:
            unlisted = ["angles", "units", "rt_units", "rt_on_test", "map"]
            if name in FURTHER_TASKS:
                unlisted.append("task")
            return pd.DataFrame(rows[name]).drop(columns=unlisted, errors="ignore")

        angles = [
            (row["backbone"], row["layer"], number, angle)
            for row in rows.get("layers", [])
            for number, angle in enumerate(row["angles"], 1)
        ]
        mapped = [row for row in rows.get("patches", []) if "map" in row]
        return cls(
            layers=table("layers") if rows.get("layers") else pd.DataFrame(columns=LAYER_COLUMNS),
            pairs=pd.DataFrame(rows.get("pairs", []), columns=PAIR_COLUMNS),
            angles=pd.DataFrame(angles, columns=["backbone", "layer", "number", "radians"]),
            notes=list(notes),
            further={name: table(name) for name in FURTHER_TABLES if rows.get(name)},
            maps={(row["backbone"], row["layer"]): row["map"] for row in mapped},
        )
