"""The folder and page of `probe`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from PIL import Image

from datamodules.utils.files import write_file, write_json
from datamodules.utils.tables import write_table
from mvba.out_folder import Results
from mvba.report.page import figure_bytes, write_page
from probing.monitor import logged_values
from probing.plotting import training
from probing.plotting.curves import figure_of
from probing.report import answers, findings
from probing.result import FURTHER_TABLES, Result
from probing.tasks import Tasks
from probing.tasks.objects import ObjectTask, angle_maps, column_panels
from probing.tasks.pairs import PairTask

PROBE_VERSION = 1
_VERDICTS = ["backbone", "layer", "bound", "paper_rule", "conjunction_share", "rank_matched"]
_VERDICTS += ["delta_accuracy", "p_holm", "joint_accuracy", "near_chance", "at_ceiling"]
_TABLES = ("layers", "pairs", "angles", "training", *FURTHER_TABLES)
PROBE = Results("probe", ("probe.json", "report.html", *(f"{name}.csv" for name in _TABLES)))


def save_probe(
    out: Path, result: Result, tasks: Tasks, settings: dict[str, Any], steps: Mapping[str, int]
) -> list[str]:
    """Writes the tables, figures and page. Returns the answers and the other findings.

    `steps` has the step of each backbone, if they are checkpoints of one run.
    """
    with PROBE.writing(out) as draft:
        _write_probe(draft, result, tasks, settings, steps)
    return answers(result) + findings(result) + result.notes


def _history(result: Result, steps: Mapping[str, int]) -> pd.DataFrame:
    """The scores of each checkpoint, under the names that `BindingMonitor` logs."""
    rows = {step: logged_values(result, of_backbone=name) for name, step in steps.items()}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("step").sort_index()


def _write_probe(
    out: Path, result: Result, tasks: Tasks, settings: dict[str, Any], steps: Mapping[str, int]
) -> None:
    about = {
        "answers": answers(result),
        "concepts": tasks.concepts,
        "notes": result.notes,
        "settings": settings,
    }
    write_json(out / "probe.json", {"format_version": PROBE_VERSION, **about})
    for name in ("layers", "pairs", "angles"):
        write_table(out / f"{name}.csv", getattr(result, name))
    for name in FURTHER_TABLES:
        if len(table := getattr(result, name)):
            write_table(out / f"{name}.csv", table)
    charts = {"angles": angle_maps(result.angles)}
    if steps:
        history = _history(result, steps)
        write_table(out / "training.csv", history.reset_index())
        charts["training"] = training.over_training(history)
    if len(result.layers):
        gaps = ["delta_accuracy", "mlp_delta_accuracy", "delta_log_loss"]
        if not settings["mlp"]:
            gaps.remove("mlp_delta_accuracy")
        charts["geometry"] = figure_of(ObjectTask.panels(result.layers))
        charts["function"] = figure_of(column_panels(result.layers, gaps))
    if len(result.pairs):
        charts["behaviour"] = figure_of(PairTask.panels(result.pairs))
    for task in tasks.further:
        charts[task.table] = figure_of(task.panels(result.further[task.table]))
    for name, figure in charts.items():
        if figure:
            write_file(out / "figures" / f"{name}.pdf", figure_bytes(figure, "pdf"))
    write_page(
        out / "report.html",
        "probe",
        answers=answers(result),
        findings=findings(result),
        training_caption=training.CAPTION,
        concepts=tasks.concepts,
        charts=charts,
        further=tasks.further,
        result=result,
        verdicts=result.layers.filter(_VERDICTS).round(4),
        pairs=result.pairs.drop(columns="depth"),
        singles=_single_samples(tasks),
        samples=_pair_samples(tasks),
        settings=yaml.safe_dump(settings, sort_keys=False, allow_unicode=True),
    )


def _single_samples(tasks: Tasks) -> list[Image.Image]:
    if not tasks.singles:
        return []
    images = tasks.singles.images
    design = tasks.singles.design
    rows = design.rows[0, :: 1 + design.rows.shape[1] // 7][:10]
    return [Image.fromarray(images[row]) for row in rows.tolist()]


def _pair_samples(tasks: Tasks) -> dict[str, list[tuple[Any, ...]]]:
    """Two same and two different test pairs of each variant, at the most objects."""
    samples = {}
    for task in tasks.pairs:
        for variant, (_, test) in task.variants.items():
            samples[variant] = [
                (label, *(Image.fromarray(task.images[side[row]]) for side in (test.a, test.b)))
                for value, label in ((1, "same"), (0, "different"))
                for row in np.flatnonzero(test.same == value)[[0, -1]]
            ]
    return samples
