"""An opened data set: its records, its splits as scenes of one size, and its fingerprint."""

import hashlib
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from datamodules.discovery.source import Source
from datamodules.manifest import Record, as_prefix, file_and_part, write_manifest
from datamodules.readers.base import Item, Reader
from datamodules.readers.images import fit_image, fit_mask
from datamodules.readers.table import LAYOUTS
from datamodules.sample import IGNORE, SPLITS, Scene, Split
from datamodules.utils.errors import InputError, UnreadableScene

T = TypeVar("T")
_CHECKSUMMED = 256


class StoredData:
    """Records that have their splits. A record is known by its row in `records`.

    `readers` has those that exist already, by their layouts. The others are made here.
    """

    def __init__(
        self, source: Source, records: list[Record], description: str, readers: dict[str, Reader]
    ) -> None:
        self.source = source
        self.root = source.root
        self.options = source.options
        self.found = source.found
        self.records = records
        self.description = description
        layouts = dict.fromkeys(record.layout for record in records)
        self.readers = {name: readers.get(name) or LAYOUTS[name](source) for name in layouts}
        self.has_masks = any(record.masks for record in records)
        self.splits = {split: StoredScenes(self, self.rows_of(split)) for split in SPLITS}
        self._is_complete = False
        self._unlabelled_prefixes = list(map(as_prefix, self.options.unlabelled or []))

    def rows_of(self, split: Split) -> list[int]:
        return [row for row, record in enumerate(self.records) if record.split == split]

    def reader_of(self, row: int) -> Reader:
        return self.readers[self.records[row].layout]

    def labelled_readers(self) -> list[Reader]:
        """Returns the readers that decode some mask."""
        return [self.readers[name] for name in {x.layout for x in self.records if x.masks}]

    def _by_reader(self) -> Iterator[tuple[Reader, list[int], list[Record]]]:
        for layout, reader in self.readers.items():
            rows = [row for row, record in enumerate(self.records) if record.layout == layout]
            yield reader, rows, [self.records[row] for row in rows]

    def complete(self) -> None:
        """Guesses what the records leave open of their masks' values. That decodes a few."""
        if self._is_complete:
            return
        for reader, rows, records in self._by_reader():
            for row, record in zip(rows, reader.completed(records), strict=True):
                self.records[row] = record
        self._is_complete = True

    def item(self, row: int, key: object = None) -> Item:
        self.complete()
        return self.reader_of(row).draw(self.records[row], key)

    def name(self, row: int) -> str:
        """Returns a scene's path from the root, or from its folder of `data.unlabelled`."""
        record = self.records[row]
        if prefix := self.unlabelled_prefix(record):
            return (self.root.absolute() / record.image).as_posix().removeprefix(prefix)
        return self.reader_of(row).name_of(record)

    def unlabelled_prefix(self, record: Record) -> str | None:
        if record.masks or record.split != "train" or not self._unlabelled_prefixes:
            return None
        path = (self.root.absolute() / record.image).as_posix()
        return next(
            (prefix for prefix in self._unlabelled_prefixes if path.startswith(prefix)), None
        )

    def mask_files(self) -> list[str]:
        by_reader = self._by_reader()
        files = (file for reader, _, own in by_reader for x in own for file in reader.mask_files(x))
        return list(dict.fromkeys(files))

    def write_manifest(self, path: Path) -> None:
        self.complete()
        write_manifest(path, self.root, self.records)

    # Telling whether the data has changed.

    @cached_property
    def image_fingerprints(self) -> list[object]:
        """For each record, as it was when first asked."""
        file_fingerprints: dict[int, object] = {}
        for reader, rows, records in self._by_reader():
            file_fingerprints |= zip(rows, reader.image_fingerprints(records), strict=True)
        return [file_fingerprints[row] for row in range(len(self.records))]

    def image_checksums(self) -> dict[str, int]:
        """Returns the checksums of up to 256 image files, by SPLIT/NAME.

        The fingerprint knows only their sizes.
        """
        rows = [row for split in SPLITS for row in self.rows_of(split)]
        checksums = {}
        for row in rows[:: len(rows) // _CHECKSUMMED + 1]:
            record = self.records[row]
            if (path := self.root / record.image).is_file():
                checksums[f"{record.split}/{self.name(row)}"] = zlib.crc32(path.read_bytes())
        return checksums

    def image_times(self, split: Split) -> list[int]:
        """Returns when each image's file was last written. A Dataset of the user's has no files."""
        if self.options.root is None:
            return []
        files = {file_and_part(self.records[row].image)[0] for row in self.splits[split].rows}
        paths = (self.root / name for name in sorted(files))
        return [path.stat().st_mtime_ns for path in paths if path.is_file()]

    @cached_property
    def mask_digests(self) -> dict[str, int | None]:
        return self._mask_digests_now()

    def _mask_digests_now(self) -> dict[str, int | None]:
        digests: dict[str, int | None] = {}
        for reader, _, records in self._by_reader():
            digests |= reader.mask_digests(records)
        return digests

    def file_fingerprints(self) -> list[tuple[str, object]]:
        """Returns a fingerprint of each scene, by SPLIT/NAME, and of each mask's file."""
        of_scenes = [
            (f"{split}/{self.name(row)}", self.image_fingerprints[row])
            for split in SPLITS
            for row in self.rows_of(split)
        ]
        return [*of_scenes, *sorted(self.mask_digests.items())]

    def fingerprint(self, excused: Mapping[str, object] | None = None) -> str:
        """Changes when a scene or mask is added, removed, replaced or moved to another split.

        `excused` has the earlier fingerprints of files that may have changed.
        """
        return fingerprint_of(self.file_fingerprints(), excused)

    def damaged_files(self, scene: str) -> dict[str, object]:
        """Returns the first fingerprints of an unreadable scene, and of any changed masks.

        A repair may change their bytes, so `fingerprint` excuses them.
        """
        first = dict(self.file_fingerprints())
        damaged = [f"{split}/{scene}" for split in SPLITS]
        damaged += [name for name, now in self._mask_digests_now().items() if now != first[name]]
        return {name: first[name] for name in damaged if name in first}


def fingerprint_of(
    file_fingerprints: list[tuple[str, object]], excused: Mapping[str, object] | None
) -> str:
    """Combines the files' fingerprints into one. Those in `excused` take the place of new ones."""
    digest = hashlib.sha256()
    for name, file_fingerprint in file_fingerprints:
        digest.update(
            f"{name}/{(excused or {}).get(name, file_fingerprint)}\n".encode(errors="replace")
        )
    return digest.hexdigest()


@dataclass
class StoredScenes:
    """Some rows of a data set, as scenes of the size that the options ask for."""

    data: StoredData
    rows: list[int]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Scene:
        return self.draw(index)

    def draw(self, index: int, key: object = None) -> Scene:
        """Returns a scene. `key` seeds the random transforms of a user's Dataset."""
        try:
            return self.sized(self.data.item(self.rows[index], key), index)
        except InputError as error:
            unreadable = UnreadableScene(str(error))
            unreadable.scene = self.name(index)
            raise unreadable from error

    def item(self, index: int) -> Item:
        return self.data.item(self.rows[index])

    def name(self, index: int) -> str:
        return self.data.name(self.rows[index])

    def sized(self, item: Item, index: int) -> Scene:
        image, ids, objects, classes, properties = item
        options = self.data.options
        mask_size = options.true_mask_size
        pixels = fit_image(image, options.image_size, options)
        if ids is None:  # beside labelled scenes, nothing in it counts
            blank = np.full((mask_size, mask_size), IGNORE, np.int16)
            return Scene(pixels, blank if self.data.has_masks else None)
        is_unchanged = image.size == (mask_size, mask_size) == pixels.shape[:2]
        if objects and is_unchanged and options.crop == 1:
            return Scene(pixels, ids.astype(np.int16), objects, tuple(classes.values()))
        mask, kept = fit_mask(ids, mask_size, options.fit, options.crop, self.name(index))
        return Scene(pixels, mask, (), _of_each(classes, kept), _of_each(properties, kept))


def _of_each(by_id: Mapping[int, T], ids: list[int]) -> tuple[T, ...]:
    """Returns each object's entry, or nothing unless every object has one."""
    return tuple(by_id[object_id] for object_id in ids) if by_id.keys() >= set(ids) else ()
