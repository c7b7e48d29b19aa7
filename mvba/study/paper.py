"""What a comparison puts into its table for a paper."""

import pandas as pd

from mvba.metrics import RAW
from mvba.report.paper_table import PaperTable, heading
from mvba.study.analysis import Analysis
from mvba.study.statistics import ALPHA

# The table has the first of these groups that was scored.
_MAIN = (
    ["video_fg_ari", "video_mbo"],
    ["fg_ari", "mbo", "miou", "count_accuracy"],
    ["paper_psnr", "paper_ssim"],
    ["psnr", "ssim", "l1"],
)


def paper_table(analysis: Analysis) -> PaperTable:
    summary = analysis.summary
    arms = list(analysis.arms)
    means, spreads = (
        summary.pivot(index="arm", columns="metric", values=x).reindex(arms)
        for x in ("mean", "std")
    )
    groups = [[metric for metric in group if metric in means] for group in _MAIN]
    main = next(filter(None, groups), [])
    metrics = analysis.table or list(dict.fromkeys([analysis.metric, *main]))
    if analysis.terms.steps:
        metrics = _with_raw(metrics, means)
    means = means.reindex(columns=metrics)
    spreads = spreads.reindex(columns=metrics)
    baselines = analysis.baselines.reindex(columns=metrics).dropna(how="all")
    baselines = baselines.rename(index={arm: f"{arm} (no training)" for arm in arms})

    counts = {arm: len(own) for arm, own in analysis.arms.items()}
    unit = "seed" if min(counts.values()) > 1 else "image"
    tests = analysis.comparisons
    tests = tests[(tests["unit"] == unit) & (tests["p_holm"] <= ALPHA)]
    marked = {
        (a if b == arms[0] else b, m)
        for a, b, m in tests[["a", "b", "metric"]].to_numpy()
        if arms[0] in (a, b)
    }
    if unit == "seed":
        number = " to ".join(map(str, sorted({min(counts.values()), max(counts.values())})))
        caption = f"Mean ± standard deviation over {number} seeds."
    elif max(counts.values()) == 1:
        caption = "Mean ± standard deviation over test images, for one checkpoint each."
    else:
        several = ", ".join(arm for arm in arms if counts[arm] > 1)
        caption = f"Mean ± standard deviation over seeds for {several}, and else over test images."
    caption += f" Bold is the best. A star marks a difference from {arms[0]} (paired t-test over "
    caption += f"{unit}s, Holm-corrected p at most {ALPHA})."
    if len(baselines) > 1:
        caption += f" The last {len(baselines)} rows need no training."
    elif len(baselines) == 1:
        caption += " The last row needs no training."
    if any("norm." in heading(metric) for metric in metrics):
        caption += " (norm.) is on standardised pixels."
    caption += f" {analysis.terms.sentence()}"
    if any(metric.startswith(RAW) for metric in metrics):
        caption += " (raw) is without it."
    means = pd.concat([means, baselines]) if len(baselines) else means
    return PaperTable(means, spreads, marked, analysis.lower_is_better, caption)


def _with_raw(metrics: list[str], means: pd.DataFrame) -> list[str]:
    """Sets the raw score beside each one that post-processing changed."""
    columns = []
    for metric in metrics:
        is_changed = RAW + metric in means and not means[RAW + metric].equals(means[metric])
        columns += [metric, RAW + metric] if is_changed else [metric]
    return list(dict.fromkeys(columns))
