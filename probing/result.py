"""The tables of a probing run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from probing.options import TASKS

TABLES = (*("layers" if x == "objects" else x for x in TASKS), "angles", "ranking", "differences")
"""Each task's table has the task's name, except that `objects` has `layers`."""

# These tables always have these columns first, also when they have no rows.
_FIRST_COLUMNS = {
    "pairs": "backbone layer variant auc accuracy auc_low auc_high objects control depth "
    "test_pairs unbound p p_holm binds",
    "angles": "backbone layer number radians",
}
_EMPTY_LAYERS = "backbone layer score rank_matched tail_energy delta_accuracy conjunction_share "
_EMPTY_LAYERS += "bound depth"
_UNLISTED = ["angles", "units", "rt_units", "rt_on_test", "map", "standard_error"]
Row = dict[str, Any]


class Units(NamedTuple):
    """A score for each independent unit, such as an image; NaN where it does not apply."""

    validation: NDArray[np.floating]  # chooses the layer
    test: NDArray[np.floating]


@dataclass
class Result:
    """The tables of a probing run, as DataFrames. Each is an attribute, as in `result.bits`.

    Layers are in order of depth. Baselines are backbones with names of their own, such as `local`.
    The table of a task that was not run is empty.

    Args:
        tables: Those that have rows, by their names.
        notes: What a reader should know of how the models were read.
        maps: For each backbone and layer, the probability that each patch shares the object of
            one chosen patch. They are not stored.
    """

    tables: dict[str, pd.DataFrame]
    notes: list[str] = field(default_factory=list)
    maps: dict[tuple[str, str], NDArray[np.floating]] = field(default_factory=dict)

    def __getattr__(self, name: str) -> pd.DataFrame:
        if name not in TABLES:
            raise AttributeError(f"a probing result has no {name!r}")
        columns = (_FIRST_COLUMNS | {"layers": _EMPTY_LAYERS}).get(name, "").split()
        return self.tables.get(name, pd.DataFrame(columns=columns))

    @classmethod
    def of(cls, rows: Mapping[str, list[Row]], notes: Iterable[str] = ()) -> "Result":
        """Makes the tables from each one's rows."""
        angles = [
            {"backbone": row["backbone"], "layer": row["layer"], "number": number, "radians": x}
            for row in rows.get("layers", [])
            for number, x in enumerate(row["angles"], 1)
        ]
        tables = {x: _table(x, own) for x, own in {**rows, "angles": angles}.items() if own}
        mapped = [row for row in rows.get("patches", []) if "map" in row]
        return cls(tables, list(notes), {(x["backbone"], x["layer"]): x["map"] for x in mapped})


def _table(name: str, rows: list[Row]) -> pd.DataFrame:
    unlisted = _UNLISTED if name in ("ranking", "differences") else [*_UNLISTED, "task"]
    table = pd.DataFrame(rows).drop(columns=unlisted, errors="ignore")
    return table[list(dict.fromkeys([*_FIRST_COLUMNS.get(name, "").split(), *table]))]
