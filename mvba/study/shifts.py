"""Each arm's drop under each shift, over its seeds."""

from collections.abc import Sequence

import pandas as pd
from scipy import stats

from datamodules.options import DataOptions
from mvba.config.shifts import shifted
from mvba.folder import RunFolder


def scored_shifts(
    run: RunFolder, names: Sequence[str], data: DataOptions, device: str
) -> pd.DataFrame:
    """Reads them from the run's evaluation, where they are scored first if need be."""
    due = set(shifted(names, data, "study.shifts"))
    file = run.evaluation / "shifts.csv"
    if not (file.exists() and due <= set(pd.read_csv(file)["shift"])):
        from mvba.evaluation.evaluator import Evaluator  # torch is slow to import
        from mvba.evaluation.sources import open_model

        opened = open_model(run.path, {}, allow_imports=True)  # the study itself named its classes
        Evaluator(opened, device).score_shifts(names, run.evaluation)
    table = pd.read_csv(file)
    return table[table["shift"].isin(due)]


def by_arm(runs: Sequence[tuple[str, pd.DataFrame]]) -> pd.DataFrame:
    """Means over seeds, with the drop's 95% t interval."""
    table = pd.concat([own.assign(arm=arm) for arm, own in runs])
    groups = table.groupby(["arm", "shift", "metric"], sort=False)
    means = groups[["base", "shifted", "drop"]].mean().assign(seeds=groups.size())
    half_width = groups["drop"].sem() * stats.t.ppf(0.975, means["seeds"] - 1)
    return means.assign(
        ci_low=means["drop"] - half_width, ci_high=means["drop"] + half_width
    ).reset_index()
