"""The items of two published tests on photographs: captions with foils, and pairs of dots."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from datamodules.readers.images import read_image
from datamodules.readers.labelled import SAME_WORDS, locate
from datamodules.utils.errors import InputError, require
from datamodules.utils.files import read_json_value
from datamodules.utils.tables import FILE_COLUMNS, Table, read_sheet, read_table

_IMAGE_COLUMNS = ("image", "img_name", "image_name", *FILE_COLUMNS)
_CAPTION_COLUMNS = ("caption", "true_caption", "positive_caption", "positive")
_FOIL_COLUMNS = ("foil", "negative_caption", "false_caption", "negative")
_MOST_JSON_BYTES = 64 * 2**20
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


class Foil(NamedTuple):
    """Holds one item: an image, its true caption and a false one."""

    part: str
    image: Path | None  # None if it is absent
    caption: str
    foil: str  # a false caption


def read_foils(path: Path, folder: Path | None) -> list[Foil]:
    """Reads SugarCrepe's JSON files or their folder, or a table of image, caption and foil."""
    require(path.exists(), f"--items: {path} does not exist")
    files = sorted(path.glob("[!.]*.[jJ][sS][oO][nN]")) if path.is_dir() else [path]
    require(files, f"--items: {path} holds no JSON files")
    rows = [row for file in files for row in _foil_rows(file)]
    require(rows, f"--items: {path} holds no items")
    images = _found([image for _, image, _, _ in rows], folder, path)
    return [Foil(row[0], image, *row[2:]) for row, image in zip(rows, images, strict=True)]


def _foil_rows(path: Path) -> list[tuple[str, str, str, str]]:
    if path.suffix.lower() == ".json":
        keys = "filename", "caption", "negative_caption"
        rows = []
        content = read_json_value(path, _MOST_JSON_BYTES)
        require(isinstance(content, dict | list), f"{path}: holds no items")
        for number, item in content.items() if isinstance(content, dict) else enumerate(content):
            is_whole = isinstance(item, dict) and all(isinstance(item.get(x), str) for x in keys)
            require(is_whole, f"{path}: item {number} lacks one of {', '.join(keys)}")
            rows.append((path.stem, item["filename"], item["caption"], item["negative_caption"]))
        return rows

    table = _table(path, _CAPTION_COLUMNS)
    names = [table.need(*own) for own in (_IMAGE_COLUMNS, _CAPTION_COLUMNS, _FOIL_COLUMNS)]
    for name in names:
        if "" in table.columns[name]:
            raise table.error(table.columns[name].index(""), name, "is empty")
    part = table.find("part", "category", "subset")
    parts = table.labels(part) if part else [path.stem] * len(table.lines)
    return list(zip(parts, *(table.columns[name] for name in names), strict=True))


def _table(path: Path, expected: tuple[str, ...]) -> Table:
    is_sheet = path.suffix.lower() in (".xls", ".xlsx", ".ods")
    return read_sheet(path, expected) if is_sheet else read_table(path, expected)


def _found(names: list[str], folder: Path | None, items: Path) -> list[Path | None]:
    folder = folder or (items if items.is_dir() else items.parent)
    images = locate(names, folder, items)
    require(any(images), f"--images: no image of {items}, such as {names[0]}, is under {folder}")
    return images


class DotTrials(NamedTuple):
    """N trials, in each of which people said whether two dots lie on one object."""

    images: list[Path]
    image_of: NDArray[np.integer]  # N: its place in `images`
    dots: NDArray[np.floating]  # N x 2 x 2: (x, y) of each dot, in shares of the image's sides
    distances: NDArray[np.floating]  # N, in pixels
    is_same: NDArray[np.bool_]  # N
    times: NDArray[np.floating]  # N: people's mean reaction time
    times_by_person: NDArray[np.floating]  # N x people; NaN where one gave no answer
    missing: int  # further trials, whose images are absent


def read_dots(path: Path, folder: Path | None) -> DotTrials:
    """Reads the table of Adeli and others (2023), or one of a user's that has its columns."""
    require(path.is_file(), f"--items: {path} is no file")
    table = _table(path, ("first_dot_xy",))
    found = _found(table.columns[table.need(*_IMAGE_COLUMNS)], folder, path)
    rows = [row for row, image in enumerate(found) if image]
    number_of = {image: n for n, image in enumerate(dict.fromkeys(filter(None, found)))}

    dot_columns = [table.need("first_dot_xy"), table.need("second_dot_xy")]
    dots = np.stack([_numbers(table, name, rows) for name in dot_columns], 1)
    if table.find("img_shape"):  # of the original, of which the file may be a smaller copy
        sizes = _numbers(table, "img_shape", rows)[:, ::-1]
    else:
        size_of = {image: read_image(image).size for image in number_of}
        sizes = np.array([size_of[image] for image in filter(None, found)])
    require(
        dots.max() > 1,
        f"{path}: no dot lies further than 1 from the corner; give them in pixels, and not in "
        "shares of the image",
    )
    for row, own, size in zip(rows, dots, sizes, strict=True):
        for name, dot in zip(dot_columns, own, strict=True):
            if not ((dot >= 0) & (dot <= size) & (size > 0)).all():
                raise table.error(row, name, f"is outside its image of {size[0]:g} x {size[1]:g}")

    people = [table.numbers(name) for name in table.columns if re.fullmatch(r"cg\d+", name)]
    by_person = np.array(people).reshape(-1, len(found)).T[rows]
    times = np.array(table.numbers(table.need("subs_mean_rt", "rt", "reaction_time")))[rows]
    return DotTrials(
        images=list(number_of),
        image_of=np.array([number_of[image] for image in filter(None, found)]),
        dots=dots / sizes[:, None],
        distances=np.linalg.norm(dots[:, 0] - dots[:, 1], axis=1),
        is_same=_are_same(table)[rows],
        times=np.where(times > 0, times, np.nan),
        times_by_person=np.where(by_person > 0, by_person, np.nan),
        missing=len(found) - len(rows),
    )


def _numbers(table: Table, column: str, rows: list[int]) -> NDArray[np.floating]:
    """Returns the first two numbers of cells such as '[316, 251]'."""
    pairs = []
    for row in rows:
        numbers = _NUMBER.findall(table.columns[column][row])
        if len(numbers) not in ((2, 3) if column == "img_shape" else (2,)):
            raise table.error(row, column, "is not two numbers, as in [316, 251]")
        pairs.append(numbers[:2])
    return np.array(pairs, float)


def _are_same(table: Table) -> NDArray[np.bool_]:
    column = table.need("same_diff", "same")
    words = table.labels(column)
    for row, word in enumerate(words):
        if word not in SAME_WORDS:
            raise table.error(row, column, "is not same or diff")
    if len({SAME_WORDS[word] for word in words}) < 2:
        raise InputError(f"{table.path}: needs trials on one object, and trials on two")
    return np.array([SAME_WORDS[word] for word in words], bool)
