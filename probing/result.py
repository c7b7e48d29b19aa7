"""The tables of a probing run."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

PAIR_COLUMNS = ["backbone", "layer", "variant", "auc", "accuracy", "auc_low", "auc_high"]
PAIR_COLUMNS += ["objects", "control", "depth", "test_pairs"]
LAYER_COLUMNS = ["backbone", "layer", "score", "rank_matched", "tail_energy", "delta_accuracy"]
LAYER_COLUMNS += ["conjunction_share", "bound", "depth"]
Row = dict[str, Any]


@dataclass
class Result:
    """Layers are in order of depth; the floors are backbones named `pixels` and `histogram`."""

    layers: pd.DataFrame
    pairs: pd.DataFrame
    angles: pd.DataFrame  # backbone, layer, number, radians
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, layers: list[Row], pairs: list[Row], notes: Iterable[str] = ()) -> "Result":
        angles = [
            (row["backbone"], row["layer"], number, angle)
            for row in layers
            for number, angle in enumerate(row["angles"], 1)
        ]
        return cls(
            pd.DataFrame(layers).drop(columns="angles")
            if layers
            else pd.DataFrame(columns=LAYER_COLUMNS),
            pd.DataFrame(pairs, columns=PAIR_COLUMNS),
            pd.DataFrame(angles, columns=["backbone", "layer", "number", "radians"]),
            list(notes),
        )
