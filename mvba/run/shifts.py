"""Scores a model under each shift, and tabulates what it loses."""

from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pandas as pd

from datamodules.support.files import read_json
from datamodules.support.tables import write_table
from mvba.config.options import Settings
from mvba.config.resolving import resolve
from mvba.config.shifts import shifted
from mvba.console import say
from mvba.metrics import LOWER_IS_BETTER
from mvba.run.rescoring import Rescoring


def score_shifts(
    model: Rescoring, names: Sequence[str], overrides: Settings, slots: int | None, base: Path
) -> pd.DataFrame:
    """`base` holds the evaluation without a shift. It gets shifts.csv, and shifts/NAME for each.

    More objects get as many more slots, unless the number of slots is given.
    """
    data, rows = resolve(overrides, start=model.trained).data, []
    before = read_json(base / "summary.json")
    for name, changes in shifted(names, data, "--shifts").items():
        extra = changes.get("data.max_objects", data.max_objects) - data.max_objects
        count = slots or model.trained.model.slots + extra
        say(f"Shift: {name}, with {count} slots")
        with redirect_stdout(StringIO()):
            folder = model.evaluate(overrides | changes, count, base / "shifts" / name)
        for metric, after in read_json(folder / "summary.json").items():
            if metric in before:
                drop = (after - before[metric]) * (1 if metric in LOWER_IS_BETTER else -1)
                rows.append((name, count, metric, before[metric], after, drop))
    table = pd.DataFrame(rows, columns=["shift", "slots", "metric", "base", "shifted", "drop"])
    write_table(base / "shifts.csv", table)
    return table


def drops(table: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """The main metrics as columns. A positive drop is a loss."""
    wide = table.pivot_table("drop", by, "metric", sort=False)
    main = ["paper_mse", "feature_mse", "fg_ari", "miou", "count_accuracy", "conjunction_error"]
    return wide.filter(main).rename_axis(columns=None).reset_index()
