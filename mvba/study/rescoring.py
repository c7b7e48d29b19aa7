"""Scores a finished cell again where the study asks for other terms or shifts than it has."""

from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from mvba.config.options import Config, config_from, settings_of
from mvba.config.shifts import shifted
from mvba.console import say
from mvba.storage.folder import RunFolder, read_evaluation_meta

if TYPE_CHECKING:
    from mvba.evaluation.evaluator import Evaluator


def evaluation_for(run: RunFolder, config: Config) -> Path:
    """The folder of an evaluation of this run's last step, with the post-processing of `config`."""
    step = read_evaluation_meta(run.evaluation)["step"]
    beside = run.path / "evaluation-study"
    for folder in (run.evaluation, beside):
        if (folder / "meta.json").exists():
            meta = read_evaluation_meta(folder)
            if meta["step"] == step and _has_same_terms(config_from(meta["config"]), config):
                return folder

    say(f"Scoring {run.path} again, with the study's post-processing")
    with redirect_stdout(StringIO()):
        return _evaluator(run, config).evaluate(beside)


def shifts_for(run: RunFolder, config: Config, names: Sequence[str]) -> pd.DataFrame:
    """Reads them from that evaluation, where they are scored first if need be."""
    due = set(shifted(names, config.data, "study.shifts"))
    folder = evaluation_for(run, config)
    file = folder / "shifts.csv"
    if not (file.exists() and due <= set(pd.read_csv(file)["shift"])):
        _evaluator(run, config).score_shifts(names, folder)
    table = pd.read_csv(file)
    return table[table["shift"].isin(due)]


def _has_same_terms(a: Config, b: Config) -> bool:
    is_video = a.data.frames > 1
    return a.postprocess.steps(is_video) == b.postprocess.steps(is_video)


def _evaluator(run: RunFolder, config: Config) -> "Evaluator":
    from mvba.evaluation.evaluator import Evaluator  # Lightning is slow to import
    from mvba.evaluation.sources import open_model

    terms = {f"postprocess.{key}": x for key, x in settings_of(config.postprocess).items()}
    opened = open_model(run.path, terms, allow_imports=True)  # the study itself named its classes
    opened.config.data = config.data  # its files may have moved
    return Evaluator(opened, config.trainer.accelerator)
