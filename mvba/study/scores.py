"""Reads what is to be compared: evaluated runs, and CSV files from anywhere."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd

from datamodules.utils.errors import InputError, require
from datamodules.utils.tables import Table, read_table
from mvba.console import note
from mvba.metrics import is_of_further_masks
from mvba.migrate.results import is_video_evaluation, scores_of_clips
from mvba.storage.folder import RunFolder, read_evaluation_meta, runs_below

# The columns that may say which image a row is of, in order of preference.
_KEY_COLUMNS = (
    *("index", "image_index", "image_id", "idx", "id", "img_id"),
    *("image", "file", "file_name", "filename", "path", "name"),
)
# In the MVBA paper's files these are on standardised pixels, and in ours they are not.
_AMBIGUOUS = ("mse", "l1", "psnr", "ssim")


@dataclass
class RunScores:
    """One checkpoint's scores, with a row for each image."""

    source: Path
    table: pd.DataFrame
    arm: str = ""
    seed: int | None = None
    folder: Path | None = None  # its evaluation folder; None for a CSV file from elsewhere
    meta: dict[str, Any] = field(default_factory=dict)
    unread: Sequence[str] = ()  # columns that are not compared
    key: str | None = "index"  # the column that pairs its rows; None if its one row holds means
    takes_raw: bool = False  # whether `table` has the raw scores of a post-processed evaluation

    @property
    def test_set(self) -> str | None:
        return self.meta.get("test_set_hash")


def with_runs_below(paths: Sequence[Path]) -> list[Path]:
    """Puts the runs below a folder in its place, as far as they have test scores."""
    found = []
    for path in paths:
        is_scored = (path / "meta.json").exists() or RunFolder(path).exists()
        runs = [] if is_scored else runs_below(path)
        finished = [run.path for run in runs if run.finished("test")]
        require(finished or not runs, f"{path}: none of its {len(runs)} runs has test scores yet")
        if unfinished := [run.path for run in runs if run.path not in finished]:
            note(f"left out {len(unfinished)} runs without test scores, such as {unfinished[0]}")
        found += finished or [path]
    return found


def read_inputs(paths: Sequence[Path], metrics: Collection[str]) -> list[RunScores]:
    """Reads the scores of each input.

    Rows pair by the images that they name, unless some input has only an `index`.
    """
    inputs = [scores for path in paths for scores in _read(path, metrics)]
    by_image = [scores for scores in inputs if scores.key]
    # Evaluations of one test set have the same index, and maybe other paths.
    if all(scores.meta for scores in by_image) or any(scores.key == "index" for scores in by_image):
        return [scores for path in paths for scores in _read(path, metrics, prefers_index=True)]

    if len({frozenset(scores.table.index) for scores in by_image}) > 1:
        # One may have 000139.jpg with its folder, and another 139.
        shortened = [scores.table.index.map(_bare_name) for scores in by_image]
        has_folders = [any("/" in str(name) for name in scores.table.index) for scores in by_image]
        if all(index.is_unique for index in shortened) and not all(has_folders):
            for scores, index in zip(by_image, shortened, strict=True):
                scores.table = scores.table.set_axis(index).sort_index()
    return inputs


def _bare_name(name: object) -> str:
    return PurePosixPath(str(name).replace("\\", "/")).stem.lstrip("0")


def read_scores(path: Path, metrics: Collection[str]) -> RunScores:
    """Reads a run folder, an evaluation folder, or the CSV file of one checkpoint."""
    inputs = _read(path, metrics, prefers_index=True)
    require(len(inputs) == 1, f"{path}: it holds the scores of several runs")
    return inputs[0]


def _read(path: Path, metrics: Collection[str], prefers_index: bool = False) -> list[RunScores]:
    require(path.exists(), f"{path}: no such run folder or CSV file")
    if path.is_dir() and is_video_evaluation([file.name for file in path.iterdir()]):
        return [RunScores(path, scores_of_clips(pd.read_csv(path / "per_clip.csv")))]

    folder = _evaluation_folder(path)
    if folder is None:
        return _read_csv(path, metrics, prefers_index)

    columns = pd.read_csv(folder / "per_image.csv", nrows=0)
    metrics = {*metrics, *filter(is_of_further_masks, columns)}
    (scores,) = _read_csv(folder / "per_image.csv", metrics, prefers_index)
    scores.source = path
    scores.folder = folder
    scores.meta = read_evaluation_meta(folder)
    scores.seed = scores.meta["config"]["seed"]
    return [scores]


def _evaluation_folder(path: Path) -> Path | None:
    if path.is_file():
        is_ours = path.name == "per_image.csv" and path.with_name("meta.json").exists()
        return path.parent if is_ours else None
    if (path / "meta.json").exists():
        return path
    run = RunFolder(path)
    run.info()
    if not run.finished("test"):
        advice = f"go on with `mvba train --resume {path}`"
        if run.finished():
            advice = f"it has only validation scores, so run `mvba evaluate {path}`"
        raise InputError(f"{path}: not finished; {advice}")
    return run.evaluation


def _read_csv(path: Path, metrics: Collection[str], prefers_index: bool) -> list[RunScores]:
    """Returns the scores of each run in the file."""
    table = read_table(path, {*metrics, *_KEY_COLUMNS})
    columns = {name: table.numbers(name) for name in table.columns if name in metrics}
    require(
        columns,
        f"{path}: none of its columns ({', '.join(table.columns)}) is a known metric; name one "
        "with --lower_is_better or --higher_is_better",
    )
    key = _key_column(table, prefers_index)
    index = pd.Index([0] * len(table.lines), name="index") if key is None else _index(table, key)
    frame = pd.DataFrame(columns, index)

    # `seed` may also be each scene's own, so alone it names a run only if images repeat.
    has_runs = {"arm", "seed"} <= table.columns.keys() or index.has_duplicates
    run_columns = [name for name in ("arm", "seed") if has_runs and name in table.columns]
    arms = _arm_names(table) if "arm" in run_columns else [""] * len(frame)
    seeds = table.whole_numbers("seed") if "seed" in run_columns else [None] * len(frame)
    rows_by_run = defaultdict(list)
    for row, run in enumerate(zip(arms, seeds, strict=True)):
        if "arm" in run_columns and not arms[row]:
            raise table.error(row, "arm", "is empty; name the arm in every row")
        rows_by_run[run].append(row)

    known = {*columns, *_KEY_COLUMNS, *run_columns, "row"}
    unread = [name for name in table.columns if name not in known]
    runs = []
    for (arm, seed), rows in rows_by_run.items():
        scores = frame.iloc[rows]
        if scores.index.has_duplicates:
            row = rows[scores.index.duplicated().argmax()]
            raise table.error(row, key or "seed", "is listed twice")
        runs.append(RunScores(path, scores.sort_index(), arm, seed, unread=unread, key=key))
    return runs


def _arm_names(table: Table) -> list[str]:
    """Spellings that differ only in letter case or the like are one arm, named by the first."""
    first_spelling: dict[str, str] = {}
    names = []
    for name in table.columns["arm"]:
        plain = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
        names.append(first_spelling.setdefault(plain, name))
    return names


def _key_column(table: Table, prefers_index: bool) -> str | None:
    named = [name for name in _KEY_COLUMNS if name in table.columns and name != table.unnamed]
    if not named:
        has_means = {"arm", "seed"} <= table.columns.keys()
        return None if has_means else table.need("index")
    if named[0] == "index" and len(named) > 1 and not prefers_index:
        indices, names = (set(table.columns[name]) for name in named[:2])
        if len(names) == len(indices) or table.columns["index"] == list(
            map(str, range(len(table.lines)))
        ):
            return named[1]
    return named[0]


def _index(table: Table, key: str) -> pd.Index:
    """Returns a column as whole numbers, or else as the names of files."""
    try:
        return pd.Index(table.whole_numbers(key), name="index")
    except InputError:
        must_be_numbers = key == "index" and table.unnamed != "index"
        are_mostly_numbers = sum(map(str.isdecimal, table.columns[key])) > len(table.lines) / 2
        if must_be_numbers or are_mostly_numbers:
            raise
        return pd.Index(table.columns[key], name="index")


def map_columns(
    inputs: Sequence[RunScores], mapping: Mapping[str, str], metric: str | None = None
) -> None:
    """Renames the columns of CSV files. Beside a run, an ambiguous column counts only if mapped."""
    files = [scores for scores in inputs if not scores.meta]
    require(files or not mapping, "--columns maps the columns of CSV files, and none was given")
    is_beside_runs = len(files) < len(inputs)
    for scores in files:
        for name in mapping:
            require(name in scores.table, f"--columns: {scores.source} has no column {name!r}")
        ambiguous = [name for name in _AMBIGUOUS if name in scores.table]
        if mapping:
            scores.table = scores.table[list(mapping)].rename(columns=mapping)
        elif is_beside_runs and ambiguous:
            require(
                metric in scores.table and metric not in ambiguous,
                f"{scores.source}: a CSV's columns may not mean what a run's do (the published mse "
                "is our paper_mse); name them, as in --columns mse=paper_mse,psnr=paper_psnr",
            )
            scores.table = scores.table.drop(columns=ambiguous)
            scores.unread = [*scores.unread, *ambiguous]


def require_same_images(inputs: Sequence[RunScores]) -> None:
    """Raises unless all evaluations are of one test set."""
    runs = [scores for scores in inputs if scores.meta]
    for other in runs[1:]:
        require(
            other.test_set == runs[0].test_set,
            f"{runs[0].source} and {other.source} were scored on different test sets; score both "
            "on one with `mvba evaluate`",
        )
    by_image = [scores for scores in inputs if scores.key is not None]
    for other in by_image[1:]:
        first = by_image[0]
        unshared = other.table.index.symmetric_difference(first.table.index, sort=False)
        if len(unshared):
            raise InputError(
                f"{_title(first)} and {_title(other)} score different images: {len(unshared):,} "
                f"values of {first.key} and {other.key}, such as {unshared[0]}, are in only one"
            )


def _title(scores: RunScores) -> str:
    if scores.meta or not scores.arm:
        return str(scores.source)
    return f"{scores.source} ({scores.arm}, seed {scores.seed})"
