"""The tables of a probing run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

PAIR_COLUMNS = ["backbone", "layer", "variant", "auc", "accuracy", "auc_low", "auc_high"]
PAIR_COLUMNS += ["objects", "control", "depth", "test_pairs"]
LAYER_COLUMNS = ["backbone", "layer", "score", "rank_matched", "tail_energy", "delta_accuracy"]
LAYER_COLUMNS += ["conjunction_share", "bound", "depth"]
FURTHER_TABLES = ("ladder", "patches", "captions", "ranking", "differences")
Row = dict[str, Any]


class Units(NamedTuple):
    """A score for each independent unit, such as an image; NaN where it does not apply."""

    validation: NDArray[np.floating]  # chooses the layer
    test: NDArray[np.floating]


@dataclass
class Result:
    """Layers are in order of depth. Floors are backbones with names of their own, as `pixels`.

    The table of a task that was not run is empty.
    """

    layers: pd.DataFrame
    pairs: pd.DataFrame
    angles: pd.DataFrame  # backbone, layer, number, radians
    notes: list[str] = field(default_factory=list)
    ladder: pd.DataFrame = field(default_factory=pd.DataFrame)
    patches: pd.DataFrame = field(default_factory=pd.DataFrame)
    captions: pd.DataFrame = field(default_factory=pd.DataFrame)
    ranking: pd.DataFrame = field(default_factory=pd.DataFrame)
    differences: pd.DataFrame = field(default_factory=pd.DataFrame)
    maps: dict[tuple[str, str], NDArray[np.floating]] = field(default_factory=dict)
    """For each backbone and layer: the chance that each patch shares one chosen patch's object."""

    @classmethod
    def of(cls, rows: Mapping[str, list[Row]], notes: Iterable[str] = ()) -> "Result":
        def table(name: str) -> pd.DataFrame:
            unlisted = ["angles", "units", "map", *["task"] * (name in FURTHER_TABLES[:3])]
            return pd.DataFrame(rows.get(name, [])).drop(columns=unlisted, errors="ignore")

        angles = [
            (row["backbone"], row["layer"], number, angle)
            for row in rows.get("layers", [])
            for number, angle in enumerate(row["angles"], 1)
        ]
        return cls(
            table("layers") if rows.get("layers") else pd.DataFrame(columns=LAYER_COLUMNS),
            pd.DataFrame(rows.get("pairs", []), columns=PAIR_COLUMNS),
            pd.DataFrame(angles, columns=["backbone", "layer", "number", "radians"]),
            list(notes),
            **{name: table(name) for name in FURTHER_TABLES},
            maps={
                (r["backbone"], r["layer"]): r["map"] for r in rows.get("patches", []) if "map" in r
            },
        )
