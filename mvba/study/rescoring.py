"""Scores a finished cell again where the study asks for other post-processing or shifts."""

from collections import defaultdict
from collections.abc import Collection, Sequence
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


def evaluations_on_same_images(runs: Sequence[tuple[RunFolder, Config]]) -> list[Path]:
    """Returns an evaluation of each run, without the test images that any of them trained on."""

    def test_data(config: Config) -> str:
        return repr((config.data.root, config.data.dataset))

    left_out: dict[str, set[str]] = defaultdict(set)
    for run, config in runs:
        left_out[test_data(config)] |= _left_out(run.evaluation)
    return [evaluation_for(run, config, left_out[test_data(config)]) for run, config in runs]


def evaluation_for(run: RunFolder, config: Config, left_out: Collection[str] = ()) -> Path:
    """Returns the folder of an evaluation of this run's last step, with the post-processing of
    `config`.

    It leaves out just the test images named `left_out`, and those that the run trained on.
    """
    step = read_evaluation_meta(run.evaluation)["step"]
    scored = _scored(run.evaluation) if left_out else set()
    unwanted = {name for name in left_out if name in scored or config.data.frames > 1}
    beside = run.path / "evaluation-study"
    for folder in (run.evaluation, beside):
        if (folder / "meta.json").exists():
            meta = read_evaluation_meta(folder)
            has_images = _left_out(folder) == _left_out(run.evaluation) | unwanted
            is_processed_alike = _has_same_postprocessing(config_from(meta["config"]), config)
            if meta["step"] == step and is_processed_alike and has_images:
                return folder

    say(f"Scoring {run.path} again, with the study's post-processing and test images")
    with redirect_stdout(StringIO()):
        return _evaluator(run, config, unwanted).evaluate(beside)


def _left_out(evaluation: Path) -> set[str]:
    file = evaluation / "left_out.csv"
    return set(pd.read_csv(file, dtype=str)["file"]) if file.exists() else set()


def _scored(evaluation: Path) -> set[str]:
    """Returns the names of its test images, or of its videos."""
    return set(pd.read_csv(evaluation / "per_image.csv", dtype=str).get("file", ()))


def shifts_for(run: RunFolder, config: Config, names: Sequence[str]) -> pd.DataFrame:
    """Reads them from that evaluation, where they are scored first if need be."""
    expected = set(shifted(names, config.data, "study.shifts"))
    folder = evaluation_for(run, config)
    file = folder / "shifts.csv"
    if not (file.exists() and expected <= set(pd.read_csv(file)["shift"])):
        _evaluator(run, config).score_shifts(names, folder)
    table = pd.read_csv(file)
    return table[table["shift"].isin(expected)]


def _has_same_postprocessing(a: Config, b: Config) -> bool:
    is_video = a.data.frames > 1
    return a.postprocess.steps(is_video) == b.postprocess.steps(is_video)


def _evaluator(run: RunFolder, config: Config, left_out: Collection[str] = ()) -> "Evaluator":
    from mvba.evaluation.evaluator import Evaluator  # Lightning is slow to import
    from mvba.evaluation.sources import open_model

    postprocessing = {f"postprocess.{key}": x for key, x in settings_of(config.postprocess).items()}
    opened = open_model(
        run.path, postprocessing, allow_imports=True
    )  # the study itself named its classes
    opened.config.data = config.data  # its files may have moved
    return Evaluator(opened, config.trainer.accelerator, left_out=left_out)
