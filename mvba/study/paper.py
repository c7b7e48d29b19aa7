"""What a comparison puts into its table for a paper."""

import pandas as pd

from mvba.metrics import RAW
from mvba.report.paper_table import PaperTable
from mvba.report.score_names import heading
from mvba.study.analysis import Analysis, spread_over
from mvba.study.statistics import ALPHA

_RAW_ROW = ", raw"

# The table has the first of these groups that was scored.
_MAIN = (
    ["video_fg_ari", "video_mbo"],
    ["fg_ari", "mbo", "miou"],
    ["paper_psnr", "paper_ssim"],
    ["psnr", "ssim", "l1"],
)


def paper_table(analysis: Analysis) -> PaperTable:
    """Chooses the scores, the stars and the caption of the table for a paper."""
    summary = analysis.summary
    arms = list(analysis.arms)
    means, spreads = (
        summary.pivot(index="arm", columns="metric", values=x).reindex(arms)
        for x in ("mean", "std")
    )
    groups = [[metric for metric in group if metric in means] for group in _MAIN]
    main = next(filter(None, groups), [])
    metrics = analysis.table or list(dict.fromkeys([analysis.metric, *main]))
    is_refined = bool(analysis.postprocessing.steps)
    baselines = analysis.baselines.rename(index={arm: f"{arm} (no training)" for arm in arms})
    if is_refined:
        means = _with_raw_rows(means, metrics).pipe(_without_repeats)
        spreads = _with_raw_rows(spreads, metrics).loc[means.index]
        baselines = _with_raw_rows(baselines, metrics).pipe(_without_repeats)
    means = means.reindex(columns=metrics)
    spreads = spreads.reindex(columns=metrics)
    baselines = baselines.reindex(columns=metrics).dropna(how="all")

    by_image = [arm for arm, runs in analysis.arms.items() if spread_over(runs) == "images"]
    unit = "image" if by_image else "seed"
    tests = analysis.comparisons
    tests = tests[(tests["unit"] == unit) & (tests["p_holm"] <= ALPHA)]
    marked = set()
    for a, b, metric in tests[["a", "b", "metric"]].to_numpy():
        if arms[0] not in (a, b):
            continue

        other = a if b == arms[0] else b
        marked.add((other, metric))
        if metric.startswith(RAW):
            marked.add((other + _RAW_ROW, metric.removeprefix(RAW)))

    caption = _meaning_of_spreads(analysis, by_image)
    caption += f" Bold is the best. A star marks a difference from {arms[0]} (paired t-test over "
    caption += f"{unit}s, Holm-corrected p at most {ALPHA})."
    if len(baselines) > 1:
        caption += f" The last {len(baselines)} rows need no training."
    elif len(baselines) == 1:
        caption += " The last row needs no training."
    if any("norm." in heading(metric) for metric in metrics):
        caption += " (norm.) is on standardised pixels."
    if len({run.test_set for runs in analysis.arms.values() for run in runs} - {None}) > 1:
        caption += " The rows are of different test sets, as their names or configs say."
    caption += f" {analysis.postprocessing.sentence()}"
    if is_refined:
        caption += " The raw rows are without it."
    means = pd.concat([means, baselines]) if len(baselines) else means
    return PaperTable(means, spreads, marked, analysis.lower_is_better, caption)


def _meaning_of_spreads(analysis: Analysis, by_image: list[str]) -> str:
    """Says what the standard deviations are over, given the arms whose spread is over images."""
    counts = {arm: len(runs) for arm, runs in analysis.arms.items()}
    by_seed = [arm for arm in counts if counts[arm] > 1]
    if by_seed and by_image:
        over = f"seeds for {', '.join(by_seed)}, and else over test images"
    elif by_seed:
        fewest = min(counts[arm] for arm in by_seed)
        most = max(counts[arm] for arm in by_seed)
        over = f"{most} seeds" if fewest == most else f"{fewest} to {most} seeds"
    else:
        over = "test images, for one checkpoint each"

    text = f"Mean ± standard deviation over {over}."
    if len(by_seed) + len(by_image) < len(counts):
        text += " A score without ± is of one seed."
    return text


def _with_raw_rows(table: pd.DataFrame, metrics: list[str]) -> pd.DataFrame:
    """Adds below each row one with its raw scores."""
    rows: dict[str, pd.Series] = {}
    for name, scores in table.iterrows():
        refined = scores.reindex(metrics)
        raw = scores.reindex([RAW + metric for metric in metrics]).set_axis(metrics)
        rows |= {name: refined, f"{name}{_RAW_ROW}": raw.fillna(refined)}
    return pd.DataFrame.from_dict(rows, orient="index", columns=metrics)


def _without_repeats(means: pd.DataFrame) -> pd.DataFrame:
    """Leaves out the raw rows of methods that post-processing did not change."""
    raw_rows = means.index[1::2]
    pairs = zip(means.index[::2], raw_rows, strict=True)
    return means.drop([raw for name, raw in pairs if means.loc[raw].equals(means.loc[name])])
