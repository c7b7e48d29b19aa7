"""The contract of a reader."""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datamodules.discovery.names import folder_of
from datamodules.discovery.source import Source
from datamodules.manifest import BLANK, Record, file_and_part
from datamodules.readers.images import read_image
from datamodules.sample import Properties, SceneObject


class Item(NamedTuple):
    """A scene at its stored size."""

    image: Image.Image
    ids: NDArray[np.integer] | None = None  # 0 for the background, IGNORE, or any id of an object
    objects: tuple[SceneObject, ...] = ()
    classes: Mapping[int, str] = {}  # by id
    properties: Mapping[int, Properties] = {}  # by id


class Reader:
    """Knows one way of storing scenes. `records` lists them, and `read` decodes one.

    `read` must need nothing but the record, since that may come from a manifest. While it lists,
    a reader tells its `source` of each file that it leaves out or uses as metadata.
    """

    description: str
    takes = "images masks"  # the options that act on it, besides those of size and splits
    ids_last = False  # whether an object has one id in all frames of a video
    names_tell = True  # whether names and list files may show splits, videos and copies
    is_random = False  # whether `draw` may give another scene each time

    def __init__(self, source: Source) -> None:
        self.source = source
        self.root = source.root

    # Listing.

    @classmethod
    def recognises(cls, source: Source) -> bool:
        raise NotImplementedError

    def records(self) -> list[Record]:
        """Returns all scenes, each with a split and a video only if the format itself says so."""
        raise NotImplementedError

    def origin_of(self, record: Record) -> str | None:
        """Returns the annotation file or HDF5 group that lists a scene, by which a split may be
        named.
        """
        return None

    def place_of(self, record: Record) -> str:
        """Returns where a scene comes from, for messages."""
        return self.origin_of(record) or f"{folder_of(record.image) or '.'}/"

    def group_of(self, record: Record) -> str | None:
        """Returns what is hashed to hold a scene out, if that does not follow from its path."""
        return None

    # Decoding.

    def completed(self, records: list[Record]) -> list[Record]:
        """Fills in each `background` and `ignore`, if the format leaves them open."""
        return records

    def read(self, record: Record) -> Item:
        """Decodes an image and its masks. It gets only records that have masks."""
        raise NotImplementedError

    def image(self, record: Record) -> Image.Image:
        return read_image(self.root / record.image)

    def draw(self, record: Record, key: object = None) -> Item:
        """Reads any record. A reader that `is_random` seeds itself with the `key`."""
        return self.read(record) if record.masks else Item(self.image(record))

    def name_of(self, record: Record) -> str:
        return record.image

    def knows_instances(self, record: Record) -> bool:
        """Returns whether the format tells two objects of one class apart."""
        return True

    # Telling whether the data has changed.

    def image_fingerprints(self, records: Sequence[Record]) -> list[object]:
        """Returns something cheap for each record that changes with its image: here the file's
        size.
        """
        paths = (self.root / record.image for record in records)
        return [path.stat().st_size if path.is_file() else None for path in paths]

    def mask_files(self, record: Record) -> Iterable[str]:
        return [file_and_part(mask)[0] for mask in record.masks if mask != BLANK]

    def mask_digests(self, records: Sequence[Record]) -> dict[str, int | None]:
        paths = {name: self.root / name for record in records for name in self.mask_files(record)}
        return {
            name: zlib.crc32(path.read_bytes()) if path.is_file() else None
            for name, path in paths.items()
        }


def with_values(
    source: Source, records: list[Record], option: str, guess: Callable[[], Sequence[str]]
) -> list[Record]:
    """Sets `background` or `ignore` in the records that have masks.

    The option comes first, then what a record says, and then one guess for all the rest.
    """
    stated = getattr(source.options, option)
    is_open = [
        bool(record.masks) and (stated is not None or getattr(record, option) is None)
        for record in records
    ]
    if not any(is_open):
        return records

    change = {option: tuple(guess() if stated is None else stated)}
    pairs = zip(records, is_open, strict=True)
    return [record._replace(**change) if is_unset else record for record, is_unset in pairs]  # type: ignore[arg-type]
