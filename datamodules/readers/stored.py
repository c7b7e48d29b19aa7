"""An opened data set: its splits as scenes of one size, and its fingerprint."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from datamodules.discovery.source import Findings
from datamodules.options import DataOptions
from datamodules.readers.base import Item, Reader
from datamodules.readers.images import fit_image, fit_mask
from datamodules.sample import IGNORE, SPLITS, Scene, Split
from datamodules.utils.errors import InputError, UnreadableScene

T = TypeVar("T")


def _of_each(by_id: Mapping[int, T], ids: list[int]) -> tuple[T, ...]:
    """Empty unless every object has an entry."""
    return tuple(by_id[object_id] for object_id in ids) if by_id.keys() >= set(ids) else ()


@dataclass
class StoredScenes:
    reader: Reader  # the set's own; unlabelled members have another
    members: list[tuple[Reader, int]]
    options: DataOptions

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> Scene:
        try:
            return self.sized(self.item(index), index)
        except InputError as error:
            unreadable = UnreadableScene(str(error))
            unreadable.scene = self.name(index)
            raise unreadable from error

    def item(self, index: int) -> Item:
        reader, index_in_reader = self.members[index]
        return reader.read(index_in_reader)

    def sized(self, item: Item, index: int) -> Scene:
        image, ids, objects, classes, properties = item
        options = self.options
        mask_size = options.true_mask_size
        how = options.fit, options.crop
        pixels = fit_image(image, options.image_size, *how)
        if ids is None:  # beside labelled scenes, nothing in it counts
            blank = np.full((mask_size, mask_size), IGNORE, np.int16)
            return Scene(pixels, blank if self.reader.has_masks else None)
        if (
            objects
            and image.size == (mask_size, mask_size) == pixels.shape[:2]
            and options.crop == 1
        ):
            return Scene(pixels, ids.astype(np.int16), objects, tuple(classes.values()))
        mask, kept = fit_mask(ids, mask_size, *how, self.name(index))
        return Scene(pixels, mask, (), _of_each(classes, kept), _of_each(properties, kept))

    def name(self, index: int) -> str:
        reader, index_in_reader = self.members[index]
        return reader.names[index_in_reader]


@dataclass
class StoredData:
    description: str
    splits: dict[Split, StoredScenes]

    @property
    def reader(self) -> Reader:
        return self.splits["train"].reader

    @property
    def found(self) -> Findings:
        return self.reader.source.found

    @cached_property
    def signatures(self) -> list[tuple[str, object]]:
        """Of each scene, as SPLIT/NAME, and of each mask's file, as they were when first asked."""
        of_scenes = [
            (f"{split}/{reader.names[index]}", reader.signature(index))
            for split, scenes in self.splits.items()
            for reader, index in scenes.members
        ]
        if self.reader.source.options.rules == 1:
            return of_scenes
        return [*of_scenes, *sorted(self.reader.mask_digests().items())]

    def fingerprint(self, excused: Mapping[str, object] | None = None) -> str:
        """Changes when a scene or mask is added, removed, replaced or moved to another split.

        `excused` has the earlier signatures of files that may have changed.
        """
        digest = hashlib.sha256()
        for name, signature in self.signatures:
            line = f"{name}/{(excused or {}).get(name, signature)}\n"
            digest.update(line.encode(errors="replace"))
        return digest.hexdigest()

    def damaged_files(self, scene: str) -> dict[str, object]:
        """The first signatures of a scene that cannot be read, and of the masks that have changed.

        A repair may change their bytes, so `fingerprint` excuses them.
        """
        first = dict(self.signatures)
        damaged = [f"{split}/{scene}" for split in SPLITS]
        for name in self.reader.annotations():
            if self.reader.mask_digest(name) != first.get(name):
                damaged.append(name)
        return {name: first[name] for name in damaged if name in first}
