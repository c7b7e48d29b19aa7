"""A folder of images, with or without a mask file for each."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from datamodules.discovery.pairing import Pairing, pair_up
from datamodules.discovery.source import Source
from datamodules.manifest import BLANK, Record
from datamodules.readers.base import Item, Reader
from datamodules.readers.images import read_under_mask
from datamodules.readers.masks import RawMask, object_ids, read_raw_mask, with_mask_values
from datamodules.utils.errors import require

_CLASS_LIST = re.compile(
    r"(.*/)?_?(classes|class_?(dict|names|map)|label_?map)\.\w+", re.IGNORECASE
)
CLASS_ADVICE = (
    "all objects of a class would count as one; to score them so all the same, name those masks "
    "with data.masks"
)


class Folder(Reader):
    """Reads a folder of images, and any mask files that are named after them."""

    description = "images with mask files"
    takes = "images masks background ignore masks_on"
    ids_last = True

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return True

    def pairing(self) -> Pairing:
        return pair_up(self.source)

    def records(self) -> list[Record]:
        source = self.source
        images, masks, class_masks = self.pairing()
        class_lists = list(filter(_CLASS_LIST.fullmatch, source.files))
        if not masks:
            self.description = "images without masks"
        elif masks is class_masks:
            first = self.root / next(iter(masks.values()))
            source.doubt("masks", f"masks such as {first} are of classes, so {CLASS_ADVICE}")
        elif class_lists and not class_masks:
            text = f"{self.root / class_lists[0]} lists classes, and if the masks hold those,"
            source.doubt("masks", f"{text} {CLASS_ADVICE}")

        return [
            Record(name, (masks[name],) if name in masks else (), classes=class_masks.get(name, ""))
            for name in images
        ]

    def completed(self, records: list[Record]) -> list[Record]:
        return with_mask_values(self.source, records, self.raw_mask)

    def knows_instances(self, record: Record) -> bool:
        return bool(record.classes) and not record.has_class_mask

    def mask_files(self, record: Record) -> Iterable[str]:
        return [*super().mask_files(record), *filter(None, [record.classes])]

    def raw_mask(self, record: Record) -> RawMask:
        if record.mask == BLANK:
            return RawMask(np.zeros(self.image(record).size[::-1], np.int32))
        return read_raw_mask(self.root / record.mask)

    def class_name(self, value: int, mask: RawMask) -> str:
        return f"#{value:06x}" if mask.is_colour else str(value)

    def classes(self, record: Record, ids: NDArray[np.integer]) -> dict[int, str]:
        """Gives each object the class that most of its pixels have."""
        if not record.classes:
            return {}
        path = self.root / record.classes
        mask = read_raw_mask(path)
        require(mask.values.shape == ids.shape, f"{path}: its size is not {record.mask}'s")
        id_and_class = ids[ids > 0].astype(np.int64) << 32 | mask.values[ids > 0]
        pairs, counts = np.unique(id_and_class, return_counts=True)
        classes = {}
        for pair in pairs[np.argsort(counts, kind="stable")].tolist():  # the commonest comes last
            object_id, value = divmod(pair, 2**32)
            classes[object_id] = self.class_name(value, mask)
        return classes

    def read(self, record: Record) -> Item:
        ids = object_ids(self.raw_mask(record), record)
        height, width = ids.shape
        image, turn = read_under_mask(self.root / record.image, (width, height), self.source)
        require(
            turn(ids).shape == (image.height, image.width),
            f"{self.root / record.mask}: the mask is {width} x {height}, but {record.image} is "
            f"{image.width} x {image.height}",
        )
        return Item(image, turn(ids), classes=self.classes(record, ids))
