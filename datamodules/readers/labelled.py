"""A user's images for probing: with concept labels, or in labelled pairs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from datamodules.discovery.files import list_files
from datamodules.discovery.names import is_plain, named_split
from datamodules.readers.images import fit_image, read_image
from datamodules.readers.signatures import pixel_digest
from datamodules.sample import Pairs
from datamodules.utils.errors import InputError, require
from datamodules.utils.files import read_json
from datamodules.utils.random_streams import RandomStream, stable_hash
from datamodules.utils.tables import FILE_COLUMNS, Table, column_key, read_table

_NO_CONCEPTS = (*FILE_COLUMNS, "index", "row", "id", "name", "split", "note", "notes", "comment")
_STIMULUS_COLUMNS = ("stimulus", "stimulus_id", "stim", "stim_id", "image_id", *FILE_COLUMNS)
_USUAL_COLUMNS = (*FILE_COLUMNS, "index", "colour", "color", "shape")
SAME_WORDS = dict.fromkeys(("1", "same", "true", "yes"), 1)
SAME_WORDS |= dict.fromkeys(("0", "diff", "different", "false", "no"), 0)
Columns = dict[str, list[str]]


class Labels(NamedTuple):
    """Each column has a value for each image, or for each row of the features."""

    concepts: Columns
    stimuli: Columns  # the columns that name each row's stimulus
    spare: Columns  # all others
    notes: list[str]


@dataclass
class ImageFiles:
    """Stretched to a square, never cropped."""

    paths: list[Path]
    image_size: int

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> NDArray[np.uint8]:
        return fit_image(read_image(self.paths[index]), self.image_size)


def _locate(names: Sequence[str], folder: Path, source: Path) -> list[Path]:
    paths = locate(names, folder, source)
    if None in paths:
        name = names[paths.index(None)]
        raise InputError(f"{source}: names {name!r}, which is not under {folder}")
    return list(filter(None, paths))


def locate(names: Iterable[str], folder: Path, source: Path) -> list[Path | None]:
    """Finds each name below `folder`: as it is given, or else by the end of its path."""
    require(folder.is_dir(), f"{folder}: no such folder")
    by_end: dict[str, list[str]] = {}
    paths: list[Path | None] = []
    for name in names:
        path = folder / name.replace("\\", "/")
        if "\0" in name or not path.is_file():
            by_end = by_end or _index_by_end(folder)
            parts = column_key(name).replace("\\", "/").split("/")
            ends = ["/".join(parts[first:]) for first in range(len(parts))]
            candidates = next((by_end[end] for end in ends if end in by_end), [])
            # cat/5.png may be images/5.png or photos/cat/5.png, but never dog/5.png.
            matches = [file for file in candidates if _agree(name, file)]
            if not matches:
                paths.append(None)
                continue
            require(len(matches) == 1, f"{source}: {name} could be {' or '.join(matches[:2])}")
            path = folder / matches[0]
        paths.append(path.resolve())
    return paths


def _index_by_end(folder: Path) -> dict[str, list[str]]:
    by_end = defaultdict(list)
    for file in list_files(folder):
        parts = column_key(file).split("/")
        for first in range(len(parts)):
            by_end["/".join(parts[first:])].append(file)
    return dict(by_end)


def _agree(given: str, actual: str) -> bool:
    """Returns whether no folder of the given name says that it is of another file."""

    def may_be(stated: str, found: str) -> bool:
        splits = {named_split([stated]), named_split([found])} - {None}
        return stated in (found, ".") or (is_plain(found) and len(splits) < 2)

    folders = (column_key(x).replace("\\", "/").split("/")[-2::-1] for x in (given, actual))
    return all(map(may_be, *folders))


def _labels(table: Table, concepts: Sequence[str] | None, groups: str | None) -> Labels:
    stimuli = [table.need(column_key(groups))] if groups else []
    stimuli += [name for name in _STIMULUS_COLUMNS if name in table.columns]
    if concepts is None:
        names = [name for name in table.columns if name not in (*_NO_CONCEPTS, *stimuli)]
        require(len(names) > 1, f"{table.path}: needs two or more columns of concept labels")
    else:
        keys = map(column_key, concepts)
        names = [table.need(key, key.replace("colour", "color")) for key in keys]
    if concepts is None:
        for name in names:
            cells = table.columns[name]
            require(
                cells.count("") < len(cells) / 2,
                f"{table.path}: the column {name} is mostly empty, so it is no concept; name the "
                "columns to measure with --concepts",
            )
    require(not groups or stimuli[0] not in names, f"groups: {groups} is one of the concepts")
    others = {name: cells for name, cells in table.columns.items() if name not in names}
    # An empty cell names no stimulus, so it equals no other.
    others = {name: [x or f"row {n}" for n, x in enumerate(own)] for name, own in others.items()}
    return Labels(
        {name: table.labels(name) for name in names},
        {name: cells for name, cells in others.items() if name in stimuli},
        {name: cells for name, cells in others.items() if name not in stimuli},
        table.notes,
    )


def read_feature_labels(path: Path, concepts: Sequence[str] | None, groups: str | None) -> Labels:
    """Reads a label for each row of the features: in order,
    or as an `index` column numbers them.
    """
    table = read_table(path, [*_USUAL_COLUMNS, *map(column_key, concepts or ())])
    labels = _labels(table, concepts, groups)
    if not table.find("index"):
        return labels
    if table.unnamed == "index" and not all(map(str.isdecimal, table.columns["index"])):
        return labels  # names of rows
    index = np.array(table.whole_numbers("index"))
    order = np.argsort(index)
    in_order = (np.diff(index) > 0).all()
    require(
        in_order or table.unnamed != "index",
        f"{path}: its first column has no name, and its numbers are out of order; if they are the "
        "rows of the features, name that column `index`; if the features are in this file's order, "
        "remove it",
    )
    require(
        in_order or (index.min() in (0, 1) and (np.diff(index[order]) == 1).all()),
        f"{path}: its index is out of order, and does not number each row of the features once",
    )

    def ordered(columns: Columns) -> Columns:
        return {name: [values[row] for row in order] for name, values in columns.items()}

    concept_columns, stimuli, spare, notes = labels
    return Labels(ordered(concept_columns), ordered(stimuli), ordered(spare), notes)


def read_labelled_images(
    path: Path, folder: Path, concepts: Sequence[str] | None, groups: str | None
) -> tuple[list[Path], Labels]:
    """Reads images and labels from a CSV or CLEVR's scenes JSON.

    Files with equal pixels are one stimulus.
    """
    notes = []
    if path.suffix.lower() == ".json":
        table, scenes = _clevr_table(path)
        concepts = concepts or ["color", "shape"]
        if crowded := scenes - len(table.lines):
            notes.append(f"{crowded:,} of {scenes:,} scenes hold other than one object: left out.")
    else:
        table = read_table(path, FILE_COLUMNS)
    paths = _locate(table.columns[table.need(*FILE_COLUMNS)], folder, path)
    repeated, times = Counter(paths).most_common(1)[0]
    require(times == 1, f"{path}: lists {repeated.name} {times} times")
    labels = _labels(table, concepts, groups)
    stimuli = labels.stimuli | {"pixels": list(map(str, _first_equal(paths)))}
    return paths, labels._replace(stimuli=stimuli, notes=notes + labels.notes)


def _first_equal(paths: Sequence[Path]) -> list[Path]:
    """Returns for each file the first that has the same pixels."""
    digests = {path: pixel_digest(read_image(path)) for path in dict.fromkeys(paths)}
    first_of: dict[bytes, Path] = {}
    return [first_of.setdefault(digests[path], path) for path in paths]


def _clevr_table(path: Path) -> tuple[Table, int]:
    try:
        scenes = read_json(path, 2**29)["scenes"]
        rows = {
            number: {"file": scene["image_filename"], **scene["objects"][0]}
            for number, scene in enumerate(scenes)
            if len(scene["objects"]) == 1
        }
        require(rows, f"{path}: no scene holds exactly one object")
        keys = [key for key, value in next(iter(rows.values())).items() if isinstance(value, str)]
        columns = {column_key(key): [str(row[key] or "") for row in rows.values()] for key in keys}
    except (KeyError, TypeError) as error:
        raise InputError(f"{path}: not CLEVR scenes JSON ({error!r})") from error
    return Table(path, list(rows), columns, unit="scene"), len(scenes)


def read_labelled_pairs(
    path: Path, folder: Path, seed: int
) -> tuple[list[Path], dict[str, Pairs], list[str]]:
    """Returns the files, balanced `train` and `test` pairs that share no image, and a note on the
    pairs that this cost.
    """
    table = read_table(path, ["same", "label"])
    sides = [
        _locate(table.columns[table.need(x, f"image_{x}", f"file_{x}", f"image{n}")], folder, path)
        for n, x in enumerate("ab", 1)
    ]
    both = _first_equal([*sides[0], *sides[1]])  # or a test image could be trained on as its copy
    sides = [both[: len(sides[0])], both[len(sides[0]) :]]
    label = table.need("same", "label")
    words = table.labels(label)
    for row, word in enumerate(words):
        if word not in SAME_WORDS:
            raise table.error(row, label, "is not one of 1, 0, same, different")
    files = sorted({*sides[0], *sides[1]})
    number = {file: index for index, file in enumerate(files)}
    a, b = (np.array([number[file] for file in side]) for side in sides)
    same = np.array([SAME_WORDS[word] for word in words])
    graph = coo_array((np.ones(len(a)), (a, b)), shape=(len(files),) * 2)
    group = connected_components(graph, directed=False)[1]
    if np.bincount(group[a]).max() > len(a) / 4:  # too entangled to split without cutting pairs
        group = np.arange(len(files))
    held = np.array([stable_hash("pairs", seed, value) % 3 == 0 for value in group])
    inside = {"train": ~held[a] & ~held[b], "test": held[a] & held[b]}
    if table.find("split"):
        inside = _given_split(table, a, b)
    splits = {}
    rng = RandomStream("balance", seed)
    for name, within in inside.items():
        rows = [np.flatnonzero(within & (same == value)) for value in (0, 1)]
        least = min(map(len, rows))
        require(least >= 4, f"{path}: too few pairs; {name}ing needs 4 same and 4 different ones")
        kept = np.sort(np.concatenate([rng.shuffled(own.tolist())[:least] for own in rows]))
        splits[name] = Pairs(a[kept], b[kept], same[kept], group[a[kept]])
    lost = len(a) - sum(len(pairs.a) for pairs in splits.values())
    note = f"Balancing the labels and keeping test images unseen cost {lost:,} of {len(a):,} pairs."
    return files, splits, [note]


def _given_split(
    table: Table, a: NDArray[np.integer], b: NDArray[np.integer]
) -> dict[str, NDArray[np.bool_]]:
    words = np.array(table.labels("split"))
    train = words == "train"
    test = words == "test"
    if not (train | test).all():
        raise table.error(int((train | test).argmin()), "split", "is not train or test")
    seen = np.union1d(a[train], b[train])
    if (leaks := test & (np.isin(a, seen) | np.isin(b, seen))).any():
        raise table.error(int(leaks.argmax()), "split", "has an image that is also in training")
    return {"train": train, "test": test}
