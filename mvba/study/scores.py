"""Reads what is to be compared: evaluated runs, and bare per-image CSV files."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from datamodules.support.errors import InputError, require
from datamodules.support.tables import read_table
from mvba.config.effects import experiment_changes
from mvba.config.options import config_from
from mvba.model.options import VARIANTS
from mvba.run.folder import RunFolder, read_evaluation_meta

_KEYS: tuple[str, ...] = (
    "index",
    "image_index",
    "image_id",
    "idx",
    "id",
    "img_id",
    "image",
    "file",
    "file_name",
)
_KEYS += ("filename", "path", "name")


@dataclass
class RunScores:
    """One checkpoint's scores, by image index."""

    source: Path
    table: pd.DataFrame
    arm: str = ""
    folder: Path | None = None  # its evaluation folder; None for a bare CSV
    meta: dict[str, Any] = field(default_factory=dict)
    unread: Sequence[str] = ()  # columns that are no known metric
    has_index: bool = False  # under that name
    key: str = "index"  # the column by which its rows are paired

    @property
    def seed(self) -> int | None:
        return self.meta["config"]["seed"] if self.meta else None

    @property
    def test_set(self) -> str | None:
        return self.meta.get("test_set_hash")


def _read_csv(path: Path, metrics: Collection[str], by: str | None = None) -> RunScores:
    table = read_table(path)
    named = [name for name in _KEYS if name in table.columns and name != table.unnamed]
    key = named[0] if named else table.need("index")
    if (
        key == "index"
        and len(named) > 1
        and table.columns[key] == list(map(str, range(len(table.lines))))
    ):
        key = named[1]  # reset_index() numbers the rows in whatever order they are
    key = by or key
    try:
        index = pd.Index(table.whole_numbers(key), name="index")
    except InputError:
        if (
            key == "index" != table.unnamed
            or sum(map(str.isdecimal, table.columns[key])) > len(table.lines) / 2
        ):
            raise
        index = pd.Index(table.columns[key], name="index")  # names of files
    if index.has_duplicates:
        raise table.error(int(index.duplicated().argmax()), key, "is listed twice")
    columns = {name: table.numbers(name) for name in table.columns if name in metrics}
    require(
        columns,
        f"{path}: none of its columns ({', '.join(table.columns)}) is a known metric; name one "
        "with --lower_is_better or --higher_is_better",
    )
    unread = [name for name in table.columns if name not in (*columns, *_KEYS, "row")]
    return RunScores(
        path,
        pd.DataFrame(columns, index).sort_index(),
        unread=unread,
        has_index="index" in named,
        key=key,
    )


def read_scores(path: Path, metrics: Collection[str]) -> RunScores:
    """A run folder, an evaluation folder or its per_image.csv, or a bare CSV file."""
    require(path.exists(), f"{path}: no such run folder or CSV file")
    folder = path
    if path.is_file():
        if path.name != "per_image.csv" or not path.with_name("meta.json").exists():
            return _read_csv(path, metrics)
        folder = path.parent
    elif not (path / "meta.json").exists():
        run = RunFolder(path)
        run.info()
        require(run.finished(), f"{path}: not finished; go on with `mvba train --resume {path}`")
        folder = run.evaluation
    scores = _read_csv(folder / "per_image.csv", metrics)
    scores.source, scores.folder, scores.meta = path, folder, read_evaluation_meta(folder)
    return scores


def _short_names(paths: Sequence[Path]) -> list[str]:
    """A file's stem or a folder's name, with as many parent folders as it takes to differ."""
    parts = [(p.with_suffix("") if p.is_file() else p).absolute().parts for p in paths]

    def name(own: tuple[str, ...], length: int = 1) -> str:
        shared = any(other != own and other[-length:] == own[-length:] for other in parts)
        return name(own, length + 1) if shared else "/".join(own[-length:])

    names = list(map(name, parts))
    repeated, times = Counter(names).most_common(1)[0]
    require(times == 1, f"{repeated} is given twice")
    return names


def name_arms(inputs: Sequence[RunScores]) -> None:
    """Runs that differ only in their seed form an arm, named by its variant where that will do."""
    own_names = _short_names([scores.source for scores in inputs])
    groups: list[list[int]] = []
    for at, scores in enumerate(inputs):
        group = next((g for g in groups if _same_arm([inputs[i] for i in g], scores)), None)
        groups.append([at]) if group is None else group.append(at)
    if len(groups) == 1:  # seeds of one experiment: all there is to compare is the checkpoints
        groups = [[at] for at in groups[0]]
    by_variant = defaultdict(list)
    for group in groups:
        meta = inputs[group[0]].meta
        by_variant[meta["config"]["model"]["variant"] if meta else None].append(group)
    files = {own_names[group[0]] for group in by_variant.get(None, [])}
    for variant, alike in by_variant.items():
        for group in alike:
            plain = variant in VARIANTS and len(alike) == 1 and variant not in files
            for at in group:
                inputs[at].arm = str(variant) if plain else own_names[group[0]]
    if len({scores.arm for scores in inputs}) < len(
        groups
    ):  # a folder named like another's variant
        for group in groups:
            for at in group:
                inputs[at].arm = own_names[group[0]]


def _same_arm(members: list[RunScores], scores: RunScores) -> bool:
    first = members[0].meta
    if not (first and scores.meta) or scores.seed in [member.seed for member in members]:
        return False
    a, b = _training(members[0]), _training(scores)
    is_alike = a["data_fingerprint"] == b["data_fingerprint"]
    for x, y in ((first, scores.meta), (a, b)):  # as they were scored, and as they were trained
        changes = experiment_changes(config_from(x["config"]), config_from(y["config"]))
        is_alike &= set(changes) <= {"seed"}
    return is_alike and first["checkpoint"] == scores.meta["checkpoint"]


def _training(scores: RunScores) -> dict[str, Any]:
    """An evaluation of the first release does not say, but the run folder around it does."""
    if "trained" in scores.meta:
        return dict(scores.meta["trained"])
    run, config = RunFolder((scores.folder or Path()).absolute().parent), scores.meta["config"]
    if not run.exists():
        return {"config": config, "data_fingerprint": config["data"]["root"]}
    return {"config": asdict(run.config()), "data_fingerprint": run.info()["data_fingerprint"]}


def map_columns(inputs: Sequence[RunScores], mapping: Mapping[str, str]) -> None:
    """Renames the bare files' columns. Beside a run, only the mapped ones can be trusted."""
    bare = [scores for scores in inputs if not scores.meta]
    require(bare or not mapping, "--columns maps the columns of CSV files, and none was given")
    if bare and len(bare) < len(inputs):
        require(
            mapping,
            f"{bare[0].source}: a CSV's columns may not mean what a run's do (the published mse is "
            "our paper_mse); say what they are, as in --columns mse=paper_mse,psnr=paper_psnr",
        )
    for scores in bare if mapping else []:
        for name in mapping:
            require(name in scores.table, f"--columns: {scores.source} has no column {name!r}")
        scores.table = scores.table[list(mapping)].rename(columns=mapping)


def pair_by_one_key(inputs: Sequence[RunScores], metrics: Collection[str]) -> None:
    """A file with both `index` and an id pairs by `index` with those that have no id."""
    if len({scores.key for scores in inputs}) > 1:
        for scores in inputs:
            if scores.has_index and scores.key != "index":
                scores.table, scores.key = _read_csv(scores.source, metrics, "index").table, "index"


def require_same_images(inputs: Sequence[RunScores]) -> None:
    runs = [scores for scores in inputs if scores.meta]
    for other in runs[1:]:
        require(
            other.test_set == runs[0].test_set,
            f"{runs[0].source} and {other.source} were scored on different test sets; score both "
            "on one with `mvba evaluate`",
        )
    for other in inputs[1:]:
        if len(odd := other.table.index.symmetric_difference(inputs[0].table.index, sort=False)):
            raise InputError(
                f"{inputs[0].source} and {other.source} score different images: {len(odd):,} "
                f"values of {inputs[0].key} and {other.key}, such as {odd[0]}, are in only one"
            )
