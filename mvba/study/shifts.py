"""Each arm's drop under each shift, over its seeds."""

from collections.abc import Sequence

import pandas as pd
from scipy import stats

from datamodules.options import DataOptions
from mvba.config.shifts import shifted
from mvba.run.folder import RunFolder


def scored_shifts(
    run: RunFolder, names: Sequence[str], data: DataOptions, device: str
) -> pd.DataFrame:
    """From the run's evaluation, where they are scored first if need be."""
    due, file = set(shifted(names, data, "study.shifts")), run.evaluation / "shifts.csv"
    if not (file.exists() and due <= set(pd.read_csv(file)["shift"])):
        from mvba.run.rescoring import Rescoring  # torch is slow to import
        from mvba.run.shifts import score_shifts

        score_shifts(
            Rescoring(run.path, device, allow_imports=True), names, {}, None, run.evaluation
        )
    table = pd.read_csv(file)
    return table[table["shift"].isin(due)]


def by_arm(runs: Sequence[tuple[str, pd.DataFrame]]) -> pd.DataFrame:
    """Means over seeds, with the drop's 95% t interval."""
    table = pd.concat([own.assign(arm=arm) for arm, own in runs])
    groups = table.groupby(["arm", "shift", "metric"], sort=False)
    found = groups[["base", "shifted", "drop"]].mean().assign(seeds=groups.size())
    half = groups["drop"].sem() * stats.t.ppf(0.975, found["seeds"] - 1)
    return found.assign(ci_low=found["drop"] - half, ci_high=found["drop"] + half).reset_index()
