"""How mvba 0.1 listed and split files. A run that began then must keep its scenes and splits.

These rules are part of the stored format: never correct them.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from datamodules.discovery.finder import Finder
from datamodules.discovery.pairing import Pairing
from datamodules.discovery.source import Source
from datamodules.readers.base import Reader
from datamodules.readers.coco import Coco
from datamodules.readers.folder import Folder
from datamodules.readers.hdf5 import SUFFIXES, Hdf5, Hdf5Arrays
from datamodules.readers.published import Published
from datamodules.readers.splits import Members, hold_out
from datamodules.sample import SPLITS, Split
from datamodules.utils.errors import require
from datamodules.utils.files import read_text

_SPLITS: dict[str, Split] = {"train": "train", "training": "train", "val": "val", "valid": "val"}
_SPLITS |= {"validation": "val", "test": "test", "testing": "test"}
_MASKS = {"mask", "masks", "annotations", "labels", "instances", "segmentation", "segmentations"}
_MASKS |= {"segmentationobject"}
_ROLES = _MASKS | {"image", "images", "img", "imgs", "jpegimages", "rgb"}
_MASK_END = r"[_.-](flat|mask|seg)$"


def _split(names: Iterable[str]) -> Split | None:
    letters = (re.findall("[a-z]+", name.lower()) for name in names)
    return next((_SPLITS[w] for own in letters for w in own[-1:] + own[:1] if w in _SPLITS), None)


def _stem(name: str) -> str:
    return name.rpartition(".")[0].lower()


def _key(name: str) -> str:
    *folders, file = _stem(name).split("/")
    file = re.sub(r"[_.-](image|img|rgb)$", "", re.sub(_MASK_END, "", file))
    return "/".join([*(part for part in folders if part not in _ROLES), file])


class _Folder(Folder):
    def pairing(self) -> Pairing:
        every = [name for name in self.source.images if "segmentationclass" not in name.lower()]
        is_mask = {
            name: _MASKS & set(_stem(name).split("/")[:-1]) or re.search(_MASK_END, _stem(name))
            for name in every
        }
        masks = {_key(name): name for name in every if is_mask[name]}
        images = [name for name in every if not is_mask[name]]
        if any("segmentationobject" in name.lower() for name in masks.values()):
            images = [name for name in images if _key(name) in masks]
        if any(_stem(name).endswith("_flat") for name in masks.values()):
            passes = r"_(albedo|depth|normal|shadow)(_\d+)?$"
            images = [name for name in images if not re.search(passes, _stem(name))]
        for name in images if masks else ():
            require(_key(name) in masks, f"{self.root / name}: has no mask, though other images do")
        stems = {_stem(name).rpartition("/")[2] for name in images}
        listed = {}
        for name in self.source.files:
            if match := re.fullmatch(
                r"(.*imagesets/segmentation/)?(train|val|test)\.txt", name.lower()
            ):
                for line in read_text(self.root / name, 2**27).split("\n"):
                    entry = line.strip().replace("\\", "/").rpartition("/")[2].lower()
                    listed[entry if entry in stems else _stem(entry)] = _SPLITS[match[2]]
        self.given_splits = [
            listed.get(_stem(name).rpartition("/")[2])
            or _split(f for f in name.split("/")[:-1] if re.fullmatch(r"[A-Za-z]+[\d_-]*", f))
            for name in images
        ]
        return Pairing(images, {name: masks[_key(name)] for name in images if masks}, {})


class _ByFileName(Finder):
    def find_all(self, given: Sequence[str], listing: str, split: Split | None) -> list[str]:
        by_file = defaultdict(list)
        names = []
        for name in sorted(self.files):
            by_file[name.rpartition("/")[2]].append(name)
        for name in given:
            wanted = name.replace("\\", "/").removeprefix("./")
            matches = by_file[wanted.rpartition("/")[2]]
            matches = [each for each in matches if f"/{each}".endswith(f"/{wanted}")] or matches
            matches = [each for each in matches if _split(each.split("/")[:-1]) == split] or matches
            names.append(self._one(name, matches, listing, split))
        return names


class _Coco(Coco):
    @classmethod
    def listings(cls, source: Source) -> list[str]:
        return [name for name in super().listings(source) if name.count("/") <= 2]

    def finder(self, images: list[str]) -> Finder:
        return _ByFileName(images, self.root)

    def split_of(self, listing: str) -> Split | None:
        return _split([Path(listing).stem, *listing.split("/")[-2::-1]])


class _Hdf5(Hdf5):
    @classmethod
    def recognises(cls, source: Source) -> bool:
        return not source.images and any(n.lower().endswith(SUFFIXES) for n in source.files)

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.names = list(self.groups)

    def splits_of(self, tables: list[Hdf5Arrays]) -> list[Split | None]:
        are_several = len({table.file for table in tables}) > 1
        return [_split([table.images, *[table.path.stem] * are_several]) for table in tables]


LAYOUTS: dict[str, type[Reader]] = {"hdf5": _Hdf5, "published": Published, "coco": _Coco}
LAYOUTS |= {"folder": _Folder}


def split_up(reader: Reader) -> Members:
    given = [split or "train" for split in reader.given_splits]
    members = {
        split: [index for index, own in enumerate(given) if own == split] for split in SPLITS
    }
    return hold_out(reader, members, dict(enumerate(reader.names)))
