"""The folder and page of `compare` and `study`."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from datamodules.utils.files import write_file
from datamodules.utils.tables import write_table
from mvba.console import note, say
from mvba.metrics import RAW, is_share
from mvba.out_folder import COMPARISON
from mvba.postprocess.options import in_words
from mvba.report import comparison_figures as figures
from mvba.report import paper_figures
from mvba.report.latex import to_latex
from mvba.report.page import figure_bytes, write_page
from mvba.report.score_names import heading, meaning
from mvba.study.ablation import GROUPS
from mvba.study.analysis import Analysis
from mvba.study.answers import answers, planned_rows, sample_size, score_table, with_spread
from mvba.study.evaluations import examples_of, history_of
from mvba.study.paper import paper_table
from mvba.study.published import Beside
from mvba.study.scores import RunScores
from mvba.study.synergy import synergy_table

_POINTS = ["improvement_points", "points_low", "points_high"]
_EFFECT = [*_POINTS, "improvement_percent", "ci_low", "ci_high"]
_BY_SEED = ["a", "b", "n", *_EFFECT, "p_holm", "verdict", "detectable_percent", "seeds_needed"]
_BY_IMAGE = ["group", "a", "b", "mean_diff", "t", "p", "cohen_d", *_EFFECT, "shapiro_p", "note"]


def save_comparison(
    out: Path, analysis: Analysis, cells: pd.DataFrame | None = None, beside: Beside | None = None
) -> None:
    """Writes a comparison's tables, figures and page, and prints its answer."""
    with COMPARISON.writing(out) as draft:
        _write_comparison(draft, analysis, cells, beside)
    say(f"Report: {out / 'report.html'}")


def _write_comparison(
    out: Path, analysis: Analysis, cells: pd.DataFrame | None, beside: Beside | None
) -> None:
    rows = analysis.comparisons
    metric = analysis.metric
    by_seed = rows[rows["unit"] == "seed"]
    by_image = rows[rows["unit"] == "image"]
    planned = planned_rows(analysis)
    runs = {arm: own for arm, own in analysis.arms.items() if own[0].meta}
    charts = _charts(
        analysis, planned if len(planned) else by_image[by_image["metric"] == metric], runs
    )
    charts["published_loss"] = beside.curves if beside else None
    tables = {"comparisons": rows, "summary": analysis.summary, "seeds": analysis.seeds}
    tables |= {"cost": _cost(runs), "cells": cells, "shifts": analysis.shifts}
    tables["search"] = analysis.search
    tables["synergy"] = synergy_table(analysis.seeds, metric, metric in analysis.lower_is_better)
    if len(analysis.baselines):
        tables["baselines"] = analysis.baselines.rename_axis("method").reset_index()

    printed = {"table1": _table1(analysis), "contrasts": _shown(planned, _BY_SEED, metric)}
    for name, own in by_image.groupby("metric", sort=False):
        in_order = own.sort_values("group", key=lambda g: g.map(GROUPS.index), kind="stable")
        printed[f"by_image_{name}"] = _shown(in_order, _BY_IMAGE, name)

    for name, table in tables.items():
        if table is not None:
            write_table(
                out / f"{name}.csv",
                table.assign(postprocess=in_words(analysis.postprocessing.steps)),
            )
    for name, table in printed.items():
        if len(table):
            text = f"% {analysis.postprocessing.sentence()}\n{to_latex(table)}"
            write_file(out / "latex" / f"{name.replace('/', '_')}.tex", text)
    for_paper = paper_table(analysis)
    write_file(out / "latex/results.tex", for_paper.latex())
    write_file(out / "results.md", for_paper.markdown())
    for name, figure in charts.items():
        if figure:
            write_file(out / "figures" / f"{name}.pdf", figure_bytes(figure, "pdf"))
    write_page(
        out / "report.html",
        "comparison",
        analysis=analysis,
        answers=answers(analysis),
        score_name=heading(metric),
        meaning=meaning(metric),
        score_table=score_table(analysis),
        charts=charts,
        printed=printed,
        beside=beside,
        cost=tables["cost"],
        synergy=tables["synergy"],
        unfinished=[] if cells is None else cells[cells["status"] != "finished"],
        exploratory={
            name: _shown(own, [*_BY_SEED, "limit"], name)
            for name, own in by_seed[~by_seed["planned"].astype(bool)].groupby("metric", sort=False)
        },
    )
    scores = printed["table1"].filter(["arm", "n", metric, RAW + metric])
    say(scores.dropna(subset=metric).to_string(index=False, na_rep=""))
    for sentence in answers(analysis):
        say(sentence)
    say(analysis.postprocessing.sentence())
    if analysis.shifts is not None:
        own = analysis.shifts[analysis.shifts["metric"] == metric].drop(columns="metric")
        say(f"Under shifts:\n{own.to_string(index=False, na_rep='', float_format='{:.3g}'.format)}")
    for text in analysis.notes:
        note(text)


def _shown(rows: pd.DataFrame, columns: list[str], metric: str) -> pd.DataFrame:
    return rows.filter([name for name in columns if is_share(metric) or name not in _POINTS])


def _charts(
    analysis: Analysis, headline: pd.DataFrame, runs: dict[str, list[RunScores]]
) -> dict[str, Figure | None]:
    gains = []
    for row in headline.itertuples():
        if row.unit == "seed" and row.mean_a:
            seeds = analysis.seeds.dropna(subset="seed")
            table = seeds.pivot(index="seed", columns="arm", values=row.metric)
            sign = 1 if row.metric in analysis.lower_is_better else -1
            gains.append((100 * sign * (table[row.a] - table[row.b]) / abs(row.mean_a)).tolist())
        else:
            gains.append([])
    histories = {arm: list(map(history_of, own)) for arm, own in runs.items()}
    examples = {arm: list(map(examples_of, own)) for arm, own in runs.items()}
    return {
        "forest": figures.forest(headline, gains, analysis.margin) if len(headline) else None,
        "scene": figures.one_scene(examples) if examples else None,
        "curves": figures.learning_curves(histories),
        "column_curves": paper_figures.curves_with_bands(histories),
        "column_scenes": paper_figures.scene_grid(examples) if examples else None,
        "alpha": figures.slot_values(examples),
    }


def _table1(analysis: Analysis) -> pd.DataFrame:
    rows: dict[str, dict[str, str]] = {}
    for row in analysis.summary.itertuples():
        own = rows.setdefault(row.arm, {"arm": row.arm, "n": sample_size(row)})
        own[row.metric] = with_spread(row, ".4f", ".4f")
    scored = set(analysis.summary["metric"])
    baselines = [
        {"arm": method, "n": "no training"}
        | {name: f"{mean:.4f}" for name, mean in means.dropna().items() if name in scored}
        for method, means in analysis.baselines.iterrows()
    ]
    table = pd.DataFrame([*rows.values(), *baselines])
    metrics = [analysis.metric, *table.columns.drop(["arm", "n"])]
    beside_raw = [name for metric in metrics for name in (metric, RAW + metric)]
    return table.filter(list(dict.fromkeys(["arm", "n", *beside_raw])))


def _cost(runs: dict[str, list[RunScores]]) -> pd.DataFrame | None:
    rows = [
        {
            "arm": arm,
            "parameters": own[0].meta["parameters"],
            "steps": own[0].meta["step"],
            "mean_training_seconds": pd.Series(
                [s.meta["training_seconds"] for s in own], dtype=float
            ).mean(),
        }
        for arm, own in runs.items()
    ]
    return pd.DataFrame(rows).round().convert_dtypes() if rows else None
