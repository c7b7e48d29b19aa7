"""From per-image scores to the tables of a comparison."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from datamodules.utils.errors import require
from mvba.metrics import is_share
from mvba.study import statistics
from mvba.study.ablation import paper_group
from mvba.study.evaluations import baselines_of, best_baselines
from mvba.study.limits import limits
from mvba.study.options import PRIMARY_METRICS, Plan
from mvba.study.postprocessing import SharedPostprocessing
from mvba.study.scores import RunScores
from mvba.study.statistics import Row
from probing.measures.holm import holm

_COLUMNS = ["unit", "metric", "a", "b", "n", "t", "p", "p_holm", "cohen_d", "improvement_percent"]
_COLUMNS += ["ci_low", "ci_high", "mean_a", "mean_b", "mean_diff", "planned", "note"]
_POINTS = {"improvement_points": "gain", "points_low": "gain_low", "points_high": "gain_high"}


@dataclass
class Analysis:
    """Holds the tables and notes of a comparison."""

    metric: str
    margin: float
    lower_is_better: Collection[str]
    arms: dict[str, list[RunScores]]  # in the order of the plan, each by seed
    comparisons: pd.DataFrame
    summary: pd.DataFrame  # arm, metric, spread_over, n, mean, std
    seeds: pd.DataFrame  # arm, seed, then each metric's mean
    baselines: pd.DataFrame  # method x metric
    postprocessing: SharedPostprocessing
    notes: list[str] = field(default_factory=list)
    table: list[str] | None = None  # the metrics of the table for a paper
    shifts: pd.DataFrame | None = None
    search: pd.DataFrame | None = None  # a row for each arm and candidate


def analyse(
    inputs: Sequence[RunScores], plan: Plan, postprocessing: SharedPostprocessing
) -> Analysis:
    """Compares the arms by seed and by image, as the plan says."""
    arms = {
        arm: sorted((s for s in inputs if s.arm == arm), key=lambda s: s.seed or 0)
        for arm in plan.arms
    }
    arms = {arm: runs for arm, runs in arms.items() if runs}
    metrics = list(dict.fromkeys(name for scores in inputs for name in scores.table))
    shared = [name for name in metrics if all(name in scores.table for scores in inputs)] or metrics
    metric = plan.metric or next(name for name in (*PRIMARY_METRICS, *shared) if name in shared)
    for option, name in [("metric", metric), *(("table", name) for name in plan.table or [])]:
        require(name in metrics, f"{option}: no scores of {name}; there are {', '.join(metrics)}")
    seeds = pd.DataFrame(
        [
            {"arm": s.arm, "seed": s.seed, **_finite(s.table).mean()}
            for runs in arms.values()
            for s in runs
        ]
    )
    # Each pair once: as planned, or else with the earlier arm as a.
    pairs = [
        pair[::-1] if pair[::-1] in plan.contrasts else pair
        for pair in itertools.combinations(arms, 2)
        if arms[pair[0]][0].test_set == arms[pair[1]][0].test_set
        or not (arms[pair[0]][0].meta and arms[pair[1]][0].meta)
    ]
    rows = []
    for name in [metric, *(name for name in metrics if name != metric)]:
        rows += _seed_rows(seeds, name, pairs, plan, primary=name == metric)
    _flag_limits(rows, arms, plan)
    for name in metrics:
        rows += _image_rows(arms, name, pairs, plan)
    comparisons = pd.DataFrame(rows)
    comparisons = comparisons.reindex(columns=list(dict.fromkeys([*_COLUMNS, *comparisons])))
    comparisons = _with_points(comparisons)
    notes = [*postprocessing.notes, *_notes(inputs, arms, plan, comparisons)]
    summary = _summary(arms, seeds)
    first_seeds = [runs[0] for runs in arms.values()]
    return Analysis(
        metric,
        plan.margin,
        plan.lower_is_better,
        arms,
        comparisons,
        summary,
        seeds,
        best_baselines(first_seeds, metric, plan.lower_is_better),
        postprocessing,
        notes,
        plan.table,
    )


def _with_points(comparisons: pd.DataFrame) -> pd.DataFrame:
    """Adds the gains in points.

    A point is a hundredth of a score that is at most 1, and other scores have none.
    """
    gains = comparisons.reindex(columns=list(_POINTS.values())).astype(float)
    has_points = comparisons["metric"].map(is_share).astype(bool)
    points = {name: (100 * gains[gain]).where(has_points) for name, gain in _POINTS.items()}
    return comparisons.assign(**points)


def _finite(table: pd.DataFrame) -> pd.DataFrame:
    return table.replace([np.inf, -np.inf], np.nan)


def _seed_rows(
    seeds: pd.DataFrame, metric: str, pairs: list[tuple[str, str]], plan: Plan, primary: bool
) -> list[Row]:
    """Tests each pair of arms over seeds.

    Holm's family is the planned contrasts, run or not; or else this metric's other pairs.
    """
    table = seeds.dropna(subset="seed").pivot(index="seed", columns="arm", values=metric)
    usable = [p for p in pairs if {*p} <= {*table} and len(table[list(p)].dropna()) > 1]
    planned = [pair for pair in plan.contrasts if primary and pair in usable]
    others = [pair for pair in usable if pair not in planned]
    rows = []
    lower_is_better = metric in plan.lower_is_better
    for chosen, family_size in ((planned, len(plan.contrasts)), (others, len(others))):
        family = []
        for a, b in chosen:
            means_a = table[a].to_numpy(float)
            means_b = table[b].to_numpy(float)
            row = statistics.by_seed(means_a, means_b, lower_is_better, plan.margin, family_size)
            row |= {"unit": "seed", "metric": metric, "a": a, "b": b, "planned": chosen is planned}
            family.append(row)
        not_run = [1.0] * (family_size - len(family))
        adjusted = holm([row["p"] for row in family] + not_run)
        for row, p in zip(family, adjusted, strict=False):
            row["p_holm"] = p
            row["verdict"] = statistics.verdict(row)
            del row["equivalent"]
        rows += family
    return rows


def _flag_limits(rows: list[Row], arms: dict[str, list[RunScores]], plan: Plan) -> None:
    baselines = {arm: baselines_of(runs[0]) for arm, runs in arms.items()}
    for row in rows:
        metric = row["metric"]
        means = (row["mean_a"], row["mean_b"])
        scores = [x for arm in (row["a"], row["b"]) for x in baselines[arm].get(metric, [])]
        flags = limits(metric, *means, scores, metric in plan.lower_is_better, plan.margin)
        row["limit"] = " and ".join(flags)


def _image_rows(
    arms: dict[str, list[RunScores]], metric: str, pairs: list[tuple[str, str]], plan: Plan
) -> list[Row]:
    """Tests one checkpoint against one over images: those of the lowest seed that both arms have,
    if any.
    """
    rows = []
    order = list(arms)
    for a, b in (sorted(pair, key=order.index) for pair in pairs):
        matched = [(x, y) for x in arms[a] for y in arms[b] if x.seed == y.seed]
        first, second = matched[0] if matched else (arms[a][0], arms[b][0])
        has_images = first.key is not None and second.key is not None
        if has_images and metric in first.table and metric in second.table:
            x, y = (column.to_numpy() for column in first.table[metric].align(second.table[metric]))
            row = statistics.by_image(x, y, metric in plan.lower_is_better)
            row |= {"unit": "image", "metric": metric, "a": a, "b": b, "planned": False}
            rows.append(row | {"group": paper_group(a, b)})
    return [row | {"p_holm": p} for row, p in zip(rows, holm([r["p"] for r in rows]), strict=True)]


def spread_over(runs: Sequence[RunScores]) -> str:
    """Returns "images" for an arm that is one run with a score for each image, and else "seeds"."""
    return "images" if len(runs) == 1 and runs[0].key is not None else "seeds"


def _summary(arms: dict[str, list[RunScores]], seeds: pd.DataFrame) -> pd.DataFrame:
    """Returns each arm's means.

    The spread is over images (ddof 0) or over seeds (ddof 1). A single value has none.
    """
    rows = []
    for arm, runs in arms.items():
        over = spread_over(runs)
        if over == "seeds":
            table = seeds[seeds["arm"] == arm].drop(columns=["arm", "seed"])
            ddof = 1
        else:
            table = _finite(runs[0].table)
            ddof = 0
        for metric, values in table.dropna(axis=1, how="all").items():
            spread = values.std(ddof=ddof) if values.count() > 1 else np.nan
            rows.append((arm, metric, over, values.count(), values.mean(), spread))
    return pd.DataFrame(rows, columns=["arm", "metric", "spread_over", "n", "mean", "std"])


def _notes(
    inputs: Sequence[RunScores],
    arms: dict[str, list[RunScores]],
    plan: Plan,
    comparisons: pd.DataFrame,
) -> list[str]:
    notes = list(plan.notes)
    if len({scores.test_set for scores in inputs} - {None}) > 1:
        notes.append("Arms that were scored on different test sets are not compared.")
    linkers = {arm: runs[0].meta.get("tracking") for arm, runs in arms.items()}
    if linked := [arm for arm, method in linkers.items() if method == "memory"]:
        notes.append(f"The frames of {', '.join(linked)} are linked by the `memory` linker.")
    if any(len(runs) > 1 for runs in arms.values()):
        done = {(row.a, row.b) for row in comparisons.itertuples() if row.planned}
        notes += [
            f"The planned contrast {a}:{b} cannot be tested: it needs two seeds that both arms "
            "have finished, on one test set and with the primary metric."
            for a, b in plan.contrasts
            if (a, b) not in done
        ]
    for arm, runs in arms.items():
        for name in runs[0].meta.get("code", {}):
            if len({run.meta.get("code", {}).get(name) for run in runs} - {None}) > 1:
                notes.append(f"The seeds of {arm} ran different versions of {name}.")
    for scores in inputs:
        counts = {"infinite": np.isinf(scores.table).sum()}
        if not scores.meta:  # in our own tables an empty cell means that a metric does not apply
            counts["empty"] = scores.table.isna().sum()
        for kind, by_metric in counts.items():
            notes += [
                f"{scores.source}: {count:,} {kind} values of {name} are left out."
                for name, count in by_metric[by_metric > 0].items()
            ]
    if files := list(dict.fromkeys(str(scores.source) for scores in inputs if not scores.meta)):
        notes.append(
            f"Nothing in {', '.join(files[:3])} says which test set was scored, so the scores are "
            "taken to be of the same images. Only evaluation folders are checked for that."
        )
    if keys := sorted({scores.key for scores in inputs if scores.key} - {"index"}):
        notes.append(f"Rows are paired by {' and '.join(keys)}.")
    if unread := sorted({name for scores in inputs for name in scores.unread}):
        notes.append(
            f"Not compared: {', '.join(unread)}. Name a metric of your own with --lower_is_better "
            "or --higher_is_better."
        )
    return notes
