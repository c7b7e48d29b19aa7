"""Says in plain sentences, and in one narrow table, what a comparison found."""

from typing import Any

import pandas as pd

from mvba.report.score_names import heading
from mvba.study.analysis import Analysis
from mvba.study.statistics import ALPHA


def planned_rows(analysis: Analysis) -> pd.DataFrame:
    """Returns the comparisons by seed that were named beforehand."""
    rows = analysis.comparisons
    return rows[(rows["unit"] == "seed") & rows["planned"].astype(bool)]


def answers(analysis: Analysis) -> list[str]:
    """Returns a paragraph for each planned contrast, or else one on the arms' scores."""
    planned = planned_rows(analysis)
    if len(planned):
        return [
            _verdict(row, analysis) + _holm_note(row) + _limit(row, analysis)
            for row in planned.itertuples()
        ]

    means = _main_scores(analysis).set_index("arm")["mean"]
    means = means.sort_values(ascending=analysis.metric in analysis.lower_is_better)
    scores = ", ".join(f"{mean:.3g} for {arm}" for arm, mean in means.items())
    text = f"{heading(analysis.metric)} is {scores}."
    if len(means) > 1:
        text += " No planned contrast has two seeds in both arms, so this gives no verdict."
    return [text]


def score_table(analysis: Analysis) -> pd.DataFrame:
    """Returns the main score of each arm, and of the baselines that need no training."""
    name = f"{heading(analysis.metric)}, mean ± SD"
    rows = [
        {"arm": x.arm, name: with_spread(x, ".3g", ".2g"), "over": sample_size(x)}
        for x in _main_scores(analysis).itertuples()
    ]
    for method, score in _baselines(analysis).items():
        rows.append({"arm": method, name: f"{score:.3g}", "over": "no training"})
    return pd.DataFrame(rows)


def with_spread(row: Any, mean_format: str, spread_format: str) -> str:
    """Returns the mean in a row of the summary, with its standard deviation if it has one."""
    mean = format(row.mean, mean_format)
    return mean if pd.isna(row.std) else f"{mean} ± {row.std:{spread_format}}"


def sample_size(row: Any) -> str:
    """Returns what a row of the summary averages over, such as "3 seeds" or "1 seed"."""
    unit = row.spread_over.removesuffix("s") if row.n == 1 else row.spread_over
    return f"{row.n:,} {unit}"


def _main_scores(analysis: Analysis) -> pd.DataFrame:
    return analysis.summary[analysis.summary["metric"] == analysis.metric]


def _baselines(analysis: Analysis) -> pd.Series:
    """Returns their main scores, the best first."""
    scores = analysis.baselines.get(analysis.metric, pd.Series(dtype=float)).dropna()
    return scores.sort_values(ascending=analysis.metric in analysis.lower_is_better)


def _verdict(row: Any, analysis: Analysis) -> str:
    margin = f"{analysis.margin:g}%"
    claims = {
        "better": f"{row.b} is better than {row.a}",
        "worse": f"{row.b} is worse than {row.a}",
        "better, but within the margin": f"{row.b} is better than {row.a}, but by under {margin}",
        "worse, but within the margin": f"{row.b} is worse than {row.a}, but by under {margin}",
        "equivalent": f"{row.b} and {row.a} are equivalent, to within {margin}",
        "inconclusive": f"These seeds cannot tell whether {row.b} is better than {row.a}",
    }
    return (
        f"{claims[row.verdict]}. Over {row.n} seeds, {heading(row.metric)} is {row.mean_b:.3g} "
        f"for {row.b} and {row.mean_a:.3g} for {row.a}, "
        f"a gain of {row.improvement_percent:z.1f}% "
        f"(95% interval {row.ci_low:z.1f} to {row.ci_high:z.1f})."
    )


def _holm_note(row: Any) -> str:
    """Returns a further sentence if a difference is significant only before Holm's correction."""
    if row.p <= ALPHA < row.p_holm:
        return (
            f" The interval leaves out zero, but p is {row.p_holm:.2g} after Holm's correction "
            "over the planned contrasts."
        )
    return ""


def _limit(row: Any, analysis: Analysis) -> str:
    """Returns further sentences if the score had no room to show a difference."""
    if "floor" in row.limit:
        baselines = _baselines(analysis)
        rival = "a baseline that needs no training"
        if len(baselines):
            rival = f"{baselines.index[0]}, which scores {baselines.iloc[0]:.3g} with no training"
        return f" Neither is clearly better than {rival}, so this comparison says little."
    if "ceiling" in row.limit:
        return " The scores are nearly perfect, so a harder test might show a difference."
    return ""
