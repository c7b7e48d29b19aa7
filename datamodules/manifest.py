"""Stored data as a list of records, and manifest.csv, which has a row for each.

Splits, checks and runs see the records alone. docs/data.md describes the columns.
"""

import difflib
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from datamodules.sample import SPLIT_WORDS
from datamodules.utils.errors import InputError, require
from datamodules.utils.tables import FILE_COLUMNS, Table, read_table, write_table

SUFFIXES = (".csv", ".tsv")
UNUSED = "unused"
"""The split of a record that is neither trained on nor scored."""
BLANK = "blank"
"""Stands in the place of a mask file that would hold no object."""

_BETWEEN_MASKS = " + "
_NO_VALUES = "none"
_EMPTY_CELLS = {"", "na", "n/a", "#n/a", "nan", "null", "-"}
_PART_OF_FILE = re.compile(r"(.+?\.json)(#.*)|(.+?\.(?:h5|hdf5|hdf))(:/.*)", re.IGNORECASE)
_FRAME_NUMBER = re.compile(r"(\d{1,18})([.,]0{1,2})?")  # a spreadsheet may show 3 as 3,00
_HEADINGS = {
    "image": ("image", "images", "img", "image_file", *FILE_COLUMNS),
    "mask": ("mask", "masks", "mask_path", "mask_file", "mask_filename", "segmentation"),
    "split": ("split", "splits", "subset", "partition"),
    "video": ("video", "video_id", "video_name", "clip", "clip_id", "sequence"),
    "frame": ("frame", "frame_id", "frame_index", "frame_number"),
    "group": ("group", "group_id", "group_name"),
    **{name: (name,) for name in ("layout", "classes", "background", "ignore")},
}


class Record(NamedTuple):
    """One image. Its paths are whole, or start at the root of its data set."""

    image: str
    masks: tuple[str, ...] = ()  # several, if each object has a file of its own
    split: str = ""  # train, val, test or unused; empty until that is decided
    video: str = ""
    frame: int | None = None
    group: str = ""  # shared by records that are copies of one picture, or parts of one video
    layout: str = ""  # names the reader that decodes its masks
    classes: str = ""  # the file that tells each object's class
    background: tuple[str, ...] | None = None  # None until it is stated or guessed
    ignore: tuple[str, ...] | None = None

    @property
    def mask(self) -> str:
        return self.masks[0] if self.masks else ""

    @property
    def has_class_mask(self) -> bool:
        """Whether the values of its mask are classes, and not objects."""
        return bool(self.masks) and self.classes == self.mask


def file_and_part(path: str) -> tuple[str, str]:
    """Splits an address: 'a.json#1.jpg' gives ('a.json', '#1.jpg'), and 'a.h5:/image[3]' gives
    ('a.h5', ':/image[3]').
    """
    match = _PART_OF_FILE.fullmatch(path) if "#" in path or ":/" in path else None
    if match is None:
        return path, ""
    return match[1] or match[3], match[2] or match[4]


def with_paths(record: Record, change: Callable[[str], str]) -> Record:
    """Applies `change` to the path of each of its files."""
    masks = tuple(mask if mask == BLANK else change(mask) for mask in record.masks)
    classes = record.classes and change(record.classes)
    return record._replace(image=change(record.image), masks=masks, classes=classes)


def as_prefix(folder: str | Path) -> str:
    """Returns what the absolute path of each file below a folder starts with."""
    return Path(os.path.abspath(Path(folder).expanduser())).as_posix().rstrip("/") + "/"


def common_folder(records: Sequence[Record]) -> Path:
    """Returns the deepest folder that holds the images and masks of records with absolute paths."""
    paths = [path for record in records for path in (record.image, *record.masks) if path != BLANK]
    shared_text = file_and_part(posixpath.commonprefix(paths))[0]
    return Path(shared_text[: shared_text.rfind("/") + 1])


def relative_to(folder: str | Path, records: Sequence[Record]) -> list[Record]:
    """Makes the records' paths relative. A path that is not below the folder stays absolute."""
    prefix = as_prefix(folder)
    return [with_paths(record, lambda path: path.removeprefix(prefix)) for record in records]


# Writing.


def write_manifest(path: Path, root: Path, records: Sequence[Record]) -> None:
    """Writes the records as CSV, with absolute paths so that the file can be saved anywhere."""
    import pandas as pd  # slow to import

    prefix = as_prefix(root)

    def whole(name: str) -> str:
        return _as_cell(name if os.path.isabs(name) else prefix + name)

    def values(texts: tuple[str, ...] | None) -> str:
        return "" if texts is None else " ".join(texts) or _NO_VALUES

    rows = []
    for record in records:
        record = with_paths(record, whole)
        row = record._asdict() | {"masks": _BETWEEN_MASKS.join(record.masks)}
        row |= {"frame": "" if record.frame is None else str(record.frame)}
        rows.append(
            row | {"background": values(record.background), "ignore": values(record.ignore)}
        )

    table = pd.DataFrame(rows).rename(columns={"masks": "mask"})
    has_values = (table != "").any() | table.columns.isin(["mask", "split"])
    write_table(path, table.loc[:, has_values])


def _as_cell(path: str) -> str:
    """Returns a path as a manifest stores it.

    A name that a CSV file would not give back as it is becomes a file: URL.
    """
    is_plain = path.isprintable() and path == path.strip()
    if is_plain and _BETWEEN_MASKS not in path and "\\" not in path:
        return path
    return "file://" + quote(path, errors="surrogateescape")


# Reading.


def read_manifest(path: Path, is_checked: bool = True) -> list[Record]:
    """Returns records with absolute paths. With `is_checked`, their files must exist and agree."""
    rows = _Rows(read_table(path, _HEADINGS["image"]))
    columns = (
        rows.images(),
        rows.masks(),
        rows.splits(),
        rows.texts("video"),
        rows.frames(),
        rows.texts("group"),
        [name.lower() for name in rows.texts("layout")],
        [cell and rows.absolute_path(cell) for cell in rows.texts("classes")],
        rows.mask_values("background"),
        rows.mask_values("ignore"),
    )
    records = list(map(Record, *columns))
    if is_checked:
        _check_headings(rows)
        _check_files(rows, records)
        _check_repeats(rows, records)
        _check_missing_masks(rows, records)
    return records


class _Rows:
    """The columns of a manifest, each by its usual name. One that is absent has empty cells."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._whole_folders: dict[str, str] = {}
        table.need(*_HEADINGS["image"])
        self.headings = {name: table.find(*headings) for name, headings in _HEADINGS.items()}

    def error(self, row: int, name: str, problem: str) -> InputError:
        return self.table.error(row, str(self.headings[name]), problem)

    def texts(self, name: str) -> list[str]:
        heading = self.headings[name]
        if heading is None:
            return [""] * len(self.table.lines)
        cells = self.table.columns[heading]
        return ["" if cell.lower() in _EMPTY_CELLS else _unguarded(cell) for cell in cells]

    def absolute_path(self, cell: str) -> str:
        if cell.startswith("file://"):
            return unquote(cell.removeprefix("file://"), errors="surrogateescape")
        file, part = file_and_part(cell)
        folder, slash, name = file.replace("\\", "/").rpartition("/")
        return self._whole_folder(folder + slash) + name + part

    def _whole_folder(self, given: str) -> str:
        if given not in self._whole_folders:
            whole = os.path.join(self.table.path.parent, os.path.expanduser(given))
            self._whole_folders[given] = as_prefix(whole)
        return self._whole_folders[given]

    def images(self) -> list[str]:
        cells = self.texts("image")
        if "" in cells:
            raise self.error(cells.index(""), "image", "is empty; name a file or remove the row")
        return list(map(self.absolute_path, cells))

    def masks(self) -> list[tuple[str, ...]]:
        def paths(cell: str) -> tuple[str, ...]:
            names = cell.split(_BETWEEN_MASKS) if cell.lower() not in ("", _NO_VALUES) else []
            return tuple(BLANK if x.lower() == BLANK else self.absolute_path(x) for x in names)

        return list(map(paths, self.texts("mask")))

    def splits(self) -> list[str]:
        words = [cell.casefold() for cell in self.texts("split")]
        if not any(words):
            return words
        splits = {**SPLIT_WORDS, UNUSED: UNUSED}
        for row, word in enumerate(words):
            if word not in splits:
                raise self.error(row, "split", "is not train, val, test or unused")
        return [splits[word] for word in words]

    def frames(self) -> list[int | None]:
        numbers: list[int | None] = []
        for row, cell in enumerate(self.texts("frame")):
            match = _FRAME_NUMBER.fullmatch(cell)
            if cell and not match:
                raise self.error(row, "frame", "is not a whole number without separators")
            numbers.append(int(match[1]) if match else None)
        return numbers

    def mask_values(self, name: str) -> list[tuple[str, ...] | None]:
        cells = self.texts(name)
        values: dict[str, tuple[str, ...] | None] = {"": None}
        for cell in set(cells) - {""}:
            texts = re.sub(r"\.0\b", "", cell.lower()).split()
            if texts == [_NO_VALUES]:
                texts = []
            if not all(re.fullmatch(r"-?\d{1,9}|#[0-9a-f]{6}", text) for text in texts):
                problem = "is not `none`, or whole numbers and #rrggbb colours between spaces"
                raise self.error(cells.index(cell), name, problem)
            values[cell] = tuple(texts)
        return [values[cell] for cell in cells]


def _unguarded(cell: str) -> str:
    """Takes off the ' with which `write_table` keeps a cell from being run as a formula."""
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell


def _check_headings(rows: _Rows) -> None:
    """Raises if a column seems to be one of ours by another name.

    Any other column of the user's is skipped.
    """
    table = rows.table
    absent = [name for name, heading in rows.headings.items() if heading is None]
    for heading in table.columns.keys() - set(rows.headings.values()):
        cells = table.columns[heading]
        meant = difflib.get_close_matches(
            heading, {"mask", "split", "video", "frame", "group"}, 1, 0.7
        )
        if all(cell.casefold() in SPLIT_WORDS for cell in cells):
            meant = ["split"]
        elif not meant and all(cell.lower().endswith(".png") for cell in filter(None, cells)):
            meant = ["mask"]
        if meant and meant[0] in absent:
            raise InputError(
                f"{table.path}: it has a column {heading!r} and none called {meant[0]!r}; rename "
                "that column if it is meant, or else remove it"
            )


def _check_files(rows: _Rows, records: list[Record]) -> None:
    @cache
    def names_in(folder: str) -> set[str]:
        """Returns the names of a folder's files.

        One listing is far quicker than a question for each file.
        """
        try:
            return {entry.name for entry in os.scandir(folder) if entry.is_file()}
        except OSError:
            return set()

    def check(row: int, name: str, path: str) -> None:
        file = file_and_part(path)[0]
        folder, _, file_name = file.rpartition("/")
        if not (file_name in names_in(folder) or path == BLANK or os.path.isfile(file)):
            raise rows.error(row, name, f"is not a file (it was looked for at {file})")

    for row, record in enumerate(records):
        check(row, "image", record.image)
        for mask in record.masks:
            check(row, "mask", mask)
        if record.classes:
            check(row, "classes", record.classes)
        if record.image in record.masks:
            raise rows.error(row, "mask", "is the image itself")


def _check_repeats(rows: _Rows, records: list[Record]) -> None:
    lines = rows.table.lines
    row_of_image: dict[str, int] = {}
    row_of_frame: dict[tuple[str, int | None], int] = {}
    is_numbered: dict[str, bool] = {}
    for row, record in enumerate(records):
        first = row_of_image.setdefault(record.image, row)
        if first != row:
            raise rows.error(row, "image", f"is on line {lines[first]} too")

        has_number = record.frame is not None
        if has_number and not record.video:
            raise rows.error(row, "frame", "needs the name of its video, in a column `video`")
        if is_numbered.setdefault(record.video, has_number) != has_number:
            raise rows.error(row, "frame", f"is given for only some frames of {record.video}")
        first = row_of_frame.setdefault((record.video, record.frame), row)
        if has_number and first != row:
            raise rows.error(row, "frame", f"of {record.video} is on line {lines[first]} too")


def _check_missing_masks(rows: _Rows, records: list[Record]) -> None:
    """Raises if an image that may be scored lacks its mask.

    An image that is only trained on needs no mask, and nor does each frame of a video.
    """
    has_masks: dict[str, bool] = defaultdict(bool)
    for record in records:
        has_masks[record.split] |= bool(record.masks)
    for row, record in enumerate(records):
        may_be_scored = record.split not in ("train", UNUSED) and not record.video
        if may_be_scored and has_masks[record.split] and not record.masks:
            problem = "is empty, though other images have one; name it, or set the split to train"
            raise rows.error(row, "mask", problem)
    require(
        any(record.split != UNUSED for record in records),
        f"{rows.table.path}: every row has the split {UNUSED}",
    )
