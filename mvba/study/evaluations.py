"""What a comparison takes from an evaluation's folder beside its scores, post-processed alike."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mvba.config.options import config_from
from mvba.metrics import LINKED_BY, RAW
from mvba.study.postprocessing import steps_of, without_postprocessing
from mvba.study.scores import RunScores


def baselines_of(scores: RunScores) -> pd.DataFrame:
    """Returns what each baseline scores on the evaluation's test set, with a column for each
    metric.
    """

    def read(name: str) -> pd.DataFrame:
        if scores.folder is None or not (scores.folder / name).is_file():
            return pd.DataFrame()
        table = pd.read_csv(scores.folder / name, index_col=0).drop(columns="model").T
        # Linking a model's own segments in another way is no rival that needs no training.
        table = table.drop(table.filter(like=LINKED_BY, axis=0).index)
        # The mean image draws no object, so it never draws one in another's colour.
        return table.drop(columns="conjunction_error", errors="ignore")

    if scores.takes_raw:
        return read("floors_raw.csv")

    baselines = read("floors.csv")
    if not steps_of(scores):
        return baselines
    return baselines.join(read("floors_raw.csv").add_prefix(RAW))


def best_baselines(
    runs: Sequence[RunScores], metric: str, lower_is_better: Collection[str]
) -> pd.DataFrame:
    """Returns every baseline that any arm had beside it.

    Arms may differ in their slots and backbone, and so may their baselines. Of those that share a
    name, the best is kept.
    """
    if len({scores.test_set for scores in runs} - {None}) != 1:
        return pd.DataFrame()

    table = pd.concat([baselines_of(scores) for scores in runs])
    names = table.index.unique()
    ranking = [name for name in dict.fromkeys([metric, "fg_ari"]) if name in table]
    if ranking:
        is_rising = [name in lower_is_better for name in ranking]
        table = table.sort_values(ranking, ascending=is_rising, kind="stable")
    return table[~table.index.duplicated()].reindex(names).dropna(axis=1, how="all")


def history_of(scores: RunScores) -> pd.DataFrame:
    """Returns the logged rows, by step.

    Validation scores that had other post-processing are left out.
    """
    assert scores.folder is not None
    history = pd.read_csv(scores.folder / "history.csv", index_col="step")
    trained = scores.meta["trained"]["config"]
    steps_in_training = config_from(trained).postprocess.steps(is_video=False)
    steps_compared = []
    if not scores.takes_raw:
        steps_compared = config_from(scores.meta["config"]).postprocess.steps(is_video=False)
    if steps_in_training == steps_compared:
        return history

    is_kept = [not name.startswith("val/") or name.startswith(f"val/{RAW}") for name in history]
    history = history.loc[:, is_kept]
    if steps_compared:
        return history
    return without_postprocessing(history, "val/")


def examples_of(scores: RunScores) -> dict[str, Any]:
    """Returns the arrays of the pictures."""
    assert scores.folder is not None
    with np.load(scores.folder / "examples.npz") as file:
        arrays = dict(file)
    if scores.takes_raw:
        arrays |= {name.removeprefix(RAW): arrays[name] for name in arrays if name.startswith(RAW)}
    return arrays
