"""Tables of what a model loses under each shift."""

from collections.abc import Mapping

import pandas as pd

from mvba.metrics import LOWER_IS_BETTER

COLUMNS = ["shift", "slots", "metric", "base", "shifted", "drop"]
_MAIN_METRICS = [
    "paper_mse",
    "feature_mse",
    "fg_ari",
    "miou",
    "count_accuracy",
    "conjunction_error",
]


def drop_rows(
    shift: str, slots: int, before: Mapping[str, float], after: Mapping[str, float]
) -> list[tuple[object, ...]]:
    """Returns a row for each metric that both summaries have. A positive drop is a loss."""
    rows: list[tuple[object, ...]] = []
    for metric in after:
        if None not in (before.get(metric), after[metric]):
            rise = after[metric] - before[metric]
            drop = rise if metric in LOWER_IS_BETTER else -rise
            rows.append((shift, slots, metric, before[metric], after[metric], drop))
    return rows


def main_drops(table: pd.DataFrame) -> pd.DataFrame:
    """Returns a row for each shift, with the main metrics as columns."""
    wide = table.pivot_table("drop", ["shift", "slots"], "metric", sort=False)
    return wide.filter(_MAIN_METRICS).rename_axis(columns=None).reset_index()
