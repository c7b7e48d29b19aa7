"""Files that say which images are in which split: lists, tables and JSON."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from datamodules.discovery import names as naming
from datamodules.discovery.names import stem, words
from datamodules.discovery.source import Source
from datamodules.sample import SPLIT_WORDS, Split
from datamodules.utils.errors import InputError, require
from datamodules.utils.files import read_json, read_text
from datamodules.utils.tables import FILE_COLUMNS, read_table

_MAX_BYTES = 2**27
_USUAL_LIST = re.compile(r"(train|val|valid|validation|test)(?:_?(?:list|files|ids))?\.txt")
_OTHER_LISTS = re.compile(r"(^|/)(labels|imagesets/(main|layout|action))/")
_LIST_WORDS = {"autosplit", "split", "splits", "list", "files", "ids", "images", "names", "set"}
_SPLIT_COLUMNS = ("split", "subset", "partition", "set", "stage")
_NAME_COLUMNS = (*FILE_COLUMNS, "image_id", "img", "name", "id")


class Listing(NamedTuple):
    """The images that one file names for one split."""

    file: str
    entries: list[str]


def find_listings(source: Source) -> dict[Split, list[Listing]]:
    """Reads the lists that are nearest to the top, or VOC's for segmentation if it has them."""
    by_rank = defaultdict(list)
    for name in source.files:
        if not _OTHER_LISTS.search(name.lower()) and _may_list_splits(name, source):
            is_vocs = naming.folder_of(name).lower().endswith("segmentation")
            by_rank[-1 if is_vocs else name.count("/")].append(name)
    for rank in sorted(by_rank):
        listings: dict[Split, list[Listing]] = defaultdict(list)
        for name in by_rank[rank]:
            by_split = _entries_by_split(source, name)
            says_so = split_of_list(name) or "split" in name.lower().rpartition("/")[2]
            if says_so and not any(by_split.values()):
                text = f"{source.root / name} gives no image a split"
                source.doubt("test", f"{text}; remove it, or name the test images with data.test")
            for split, entries in by_split.items():
                if getattr(source.options, split) is None:
                    listings[split].append(Listing(name, entries))
                    source.use_as_metadata([name], "it lists a split")
        if listings:
            if source.options.train is None and (trainaug := find_trainaug(source)):
                listings["train"] = [trainaug]
            return dict(listings)
    return {}


def find_trainaug(source: Source) -> Listing | None:
    """Returns the images that VOC's protocol trains on, most of which have no mask."""
    names = [name for name in source.files if name.lower().endswith("/trainaug.txt")]
    return read_list(source, names[0]) if names and source.options.protocol == "voc" else None


def read_list(source: Source, name: str) -> Listing:
    """Reads a file with one image on each line, or a table with a column of images."""
    source.use_as_metadata([name], "it lists a split")
    path = source.root / name
    if name.lower().endswith((".csv", ".tsv")):
        header = re.split(r"[,;\t]", next(iter(list_lines(path)), "").lower())
        if {cell.strip(' "') for cell in header} & set(_NAME_COLUMNS):
            table = read_table(path, _NAME_COLUMNS)
            return Listing(name, table.columns[table.need(*_NAME_COLUMNS)])
    return Listing(name, list_lines(path))


def list_lines(path: Path) -> list[str]:
    """Returns the lines of a text file that are not empty."""
    return list(filter(None, map(str.strip, read_text(path, _MAX_BYTES).splitlines())))


def split_of_list(name: str) -> Split | None:
    """Returns the split that a name such as val.txt, train2017.txt or autosplit_test.txt stands
    for.
    """
    letters = [word for word in words(Path(name).stem) if not word.isdecimal()]
    splits = [word for word in letters if word in SPLIT_WORDS and word != "trainval"]
    is_only_a_list = set(letters) <= {*splits, *_LIST_WORDS}
    return SPLIT_WORDS[splits[0]] if len(splits) == 1 and is_only_a_list else None


def _may_list_splits(name: str, source: Source) -> bool:
    file = name.lower().rpartition("/")[2]
    if _USUAL_LIST.fullmatch(file):
        return True
    if file.endswith((".txt", ".lst")):
        return split_of_list(name) is not None and stem(name) not in source.image_stems
    is_near_the_top = name.count("/") <= 2
    return is_near_the_top and (file.endswith((".csv", ".tsv")) or "split" in file)


def _entries_by_split(source: Source, name: str) -> dict[Split, list[str]]:
    path = source.root / name
    usual = _USUAL_LIST.fullmatch(path.name.lower())
    split = SPLIT_WORDS[usual[1]] if usual else split_of_list(name)
    if name.lower().endswith(".json"):
        return _from_json(path)
    if split is not None:
        return {split: read_list(source, name).entries}
    return _from_table(path) if name.lower().endswith((".csv", ".tsv")) else {}


def _from_json(path: Path) -> dict[Split, list[str]]:
    """Reads {"train": [...], "test": [...]}."""
    entries: dict[Split, list[str]] = defaultdict(list)
    with suppress(InputError):  # it is some other JSON, and stays unread
        for key, value in read_json(path, _MAX_BYTES).items():
            is_names = isinstance(value, list) and all(isinstance(x, str | int) for x in value)
            if is_names and key.lower() in SPLIT_WORDS.keys() - {"trainval"}:
                entries[SPLIT_WORDS[key.lower()]] += map(str, value)
    return entries


def _from_table(path: Path) -> dict[Split, list[str]]:
    """Reads a table that has a column of images and a column of splits."""
    with path.open("rb") as file:
        start = file.read(2**12).replace(b"\0", b"").lower()
    if not any(word.encode() in start for word in _SPLIT_COLUMNS):
        return {}
    table = read_table(path, _SPLIT_COLUMNS)
    name_column = table.find(*_NAME_COLUMNS)
    split_column = table.find(*_SPLIT_COLUMNS)
    if not (name_column and split_column):
        return {}
    labels = table.labels(split_column)
    if not SPLIT_WORDS.keys() & labels:
        return {}
    entries: dict[Split, list[str]] = defaultdict(list)
    for row, (name, label) in enumerate(zip(table.columns[name_column], labels, strict=True)):
        if label not in SPLIT_WORDS:
            raise table.error(row, split_column, "is not train, val or test")
        entries[SPLIT_WORDS[label]].append(name)
    return entries


class SceneIndex:
    """Finds scenes by the end of their path, with or without its extension, or by their folder."""

    def __init__(self, source: Source, names: Sequence[str]) -> None:
        self.root = source.root
        self.scene_count = len(names)
        self.names = [*names, *source.found.left_out]  # a list may name what was left out
        self._by_end = defaultdict(list)
        self._by_folder = defaultdict(list)
        for index, name in enumerate(self.names):
            parts = stem(name).lower().split("/")
            for first in range(len(parts)):
                self._by_end["/".join(parts[first:])].append(index)
                self._by_folder["/".join(parts[first:-1])].append(index)

    def scenes_in(self, listings: Iterable[Listing]) -> set[int]:
        scenes = {index for file, lines in listings for x in lines for index in self._find(x, file)}
        return {index for index in scenes if index < self.scene_count}

    def _find(self, line: str, file: str) -> list[int]:
        first_word = re.split(r"[\s,;]+", line)[0]  # a label may follow the name
        paths = [text.replace("\\", "/").lower() for text in (line.strip('"'), first_word)]
        paths = [posixpath.normpath(path).lstrip("/") for path in paths]
        spellings = [spelling for path in paths for spelling in (path, stem(path))]
        for spelling in spellings:
            if spelling in self._by_folder and spelling not in self._by_end:
                return self._by_folder[spelling]  # a whole video
        if line.startswith("#"):
            return []

        where = f"{self.root / file}: names {line}"
        matches = next((self._by_end[x] for x in spellings if x in self._by_end), [])
        matches = matches or self._from_another_machine(spellings[1])
        require(matches, f"{where}, which is missing")
        matches = [index for index in matches if index < self.scene_count] or matches[:1]
        if len(matches) > 1:
            matches = self._narrowed(matches, spellings, file)
        names = " or ".join(self.names[index] for index in matches[:2])
        require(len(matches) == 1, f"{where}, which could be {names}")
        return matches

    def _from_another_machine(self, path: str) -> list[int]:
        """Drops the first folders of a path, until the rest is a scene's absolute path."""
        parts = path.split("/")
        for first in range(1, len(parts)):
            length = len(parts) - first
            matches = [
                index
                for index in self._by_end.get("/".join(parts[first:]), [])
                if all(map(naming.is_plain, self.names[index].split("/")[:-length]))
            ]
            if matches:
                return matches
        return []

    def _narrowed(self, matches: list[int], spellings: list[str], file: str) -> list[int]:
        """Prefers the exact path, then the list's own folder, then the list's own split."""
        split = naming.named_split([Path(file).stem])
        preferences = (
            lambda name: name.lower() in spellings or stem(name).lower() in spellings,
            lambda name: name.split("/")[0] == file.split("/")[0],
            lambda name: naming.named_split(name.split("/")[:-1]) == split,
        )
        for is_preferred in preferences:
            matches = [index for index in matches if is_preferred(self.names[index])] or matches
        return matches
