"""The folder and page of `probe`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import yaml
from matplotlib.figure import Figure
from PIL import Image

from datamodules.utils.files import write_file, write_json
from datamodules.utils.tables import write_table
from mvba.out_folder import Results
from mvba.report.page import figure_bytes, write_page
from probing.monitor import logged_values
from probing.plotting import training
from probing.plotting.curves import figure_of, models
from probing.report import answers, findings, overview
from probing.result import TABLES, Result
from probing.scorecard import scorecard
from probing.stored import save
from probing.tasks.base import Picture, Task
from probing.tasks.objects import ObjectTask

_SCORECARDS = ("scorecard.json", "scorecard_untrained.json")
_FILES = ("probe.json", "report.html", *_SCORECARDS, *(f"{x}.csv" for x in ("training", *TABLES)))
PROBE = Results("probe", _FILES)


class _Section(NamedTuple):
    """What the page shows of one task."""

    task: Task
    figure: Figure
    narrow_figure: Figure
    overview: pd.DataFrame
    samples: dict[str, list[tuple[str, Image.Image]]]
    pictures: list[Picture]


def save_probe(
    out: Path, result: Result, tasks: list[Task], settings: dict[str, Any], steps: Mapping[str, int]
) -> list[str]:
    """Writes the tables, figures and page. Returns the answers and the other findings.

    `steps` has the step of each backbone, if they are checkpoints of one run.
    """
    concepts = [name for task in tasks if isinstance(task, ObjectTask) for name in task.concepts]
    about = {"answers": answers(result), "concepts": concepts, "settings": settings}
    with PROBE.writing(out) as draft:
        save(result, draft, about)
        if settings["scorecard"]:
            for file, (model, _) in zip(_SCORECARDS, models(result.bits), strict=False):
                write_json(draft / file, scorecard(result, model))
        over_training = None
        if steps:
            history = _history(result, steps)
            write_table(draft / "training.csv", history.reset_index())
            over_training = training.over_training(history)
            _save_figure(over_training, "training", draft)
        write_page(
            draft / "report.html",
            "probe",
            answers=about["answers"],
            findings=findings(result),
            over_training=over_training,
            training_caption=training.CAPTION,
            sections=[_section(task, result, draft) for task in tasks],
            result=result,
            settings=yaml.safe_dump(settings, sort_keys=False, allow_unicode=True),
        )
    return answers(result) + findings(result) + result.notes


def _history(result: Result, steps: Mapping[str, int]) -> pd.DataFrame:
    """Returns the scores of each checkpoint, under the names that `BindingMonitor` logs."""
    rows = {step: logged_values(result, of_backbone=name) for name, step in steps.items()}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("step").sort_index()


def _section(task: Task, result: Result, out: Path) -> _Section:
    """Draws a task's figures, and saves them at a page's width and at a column's."""
    table = result.tables[task.table]
    name = task.figure_file or task.table
    panels = task.panels(table)
    figure = figure_of(panels)
    narrow_figure = figure_of(panels, is_narrow=True)
    _save_figure(figure, name, out)
    _save_figure(narrow_figure, f"{name}_column", out)
    pictures = task.pictures(result)
    for picture in pictures:
        _save_figure(picture.figure, picture.file, out)
    samples = {
        heading: [(caption, Image.fromarray(image)) for caption, image in shown]
        for heading, shown in task.samples().items()
    }
    return _Section(task, figure, narrow_figure, overview(task, table), samples, pictures)


def _save_figure(figure: Figure | None, name: str, out: Path) -> None:
    if figure and name:
        write_file(out / "figures" / f"{name}.pdf", figure_bytes(figure, "pdf"))
