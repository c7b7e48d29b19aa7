"""Cityscapes: leftImg8bit/SPLIT/CITY/NAME_leftImg8bit.png, and NAME_gtFine_instanceIds.png.

In such a mask an instance is 1000 x its class + its number. A plain class number is stuff, or for a
class that has instances, a crowd.
"""

import re

import numpy as np

from datamodules.discovery.names import named_split, places, splits_in
from datamodules.discovery.pairing import without_unmasked
from datamodules.discovery.source import Source
from datamodules.manifest import Record
from datamodules.readers.base import Item, Reader
from datamodules.readers.masks import read_raw_mask, spread_over
from datamodules.sample import IGNORE, Split
from datamodules.utils.errors import require

_IMAGE = re.compile(r"(?:.*/)?(\w+?)_leftImg8bit\.\w+", re.IGNORECASE)
_MASK = re.compile(r"(?:.*/)?(\w+?)_gt(Fine|Coarse)_(\w+)\.png", re.IGNORECASE)
_THINGS = {24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 29: "caravan"}
_THINGS |= {30: "trailer", 31: "train", 32: "motorcycle", 33: "bicycle"}
_VOID = (0, 1, 2, 3, 4, 5, 6)  # unlabelled, the car's own bonnet, borders and clutter


def _split_of(name: str) -> Split | None:
    return named_split(name.split("/")[:-1])


class Cityscapes(Reader):
    """Reads the instance masks of Cityscapes."""

    description = "Cityscapes instances"
    takes = "images crowds"

    @classmethod
    def recognises(cls, source: Source) -> bool:
        has_both = all(any(map(form.fullmatch, source.images)) for form in (_IMAGE, _MASK))
        return has_both and source.options.masks is None

    def records(self) -> list[Record]:
        source = self.source
        candidates = source.chosen("images", source.images) or source.images
        frame_of = {match[0]: match[1] for match in map(_IMAGE.fullmatch, candidates) if match}
        annotations = [match for match in map(_MASK.fullmatch, source.images) if match]
        instances = [match for match in annotations if match[3].lower() == "instanceids"]
        require(
            instances,
            f"{self.root}: it has no *_instanceIds.png; to score class masks, in which a class is "
            "one object, name them with data.masks and the images with data.images",
        )
        instances.sort(key=lambda match: match[2].lower() == "fine")  # so that fine ones win
        mask_of = {(_split_of(match[0]), match[1]): match[0] for match in instances}
        keys = {name: (_split_of(name), frame) for name, frame in frame_of.items()}
        masks = {name: mask_of[key] for name, key in keys.items() if key in mask_of}
        masks = self._without_blank_test_masks(masks)
        names = without_unmasked(source, list(frame_of), set(masks), is_partial=True)
        others = {match[0] for match in annotations} - set(masks.values())
        source.leave_out(sorted(others), "another form of the masks", is_expected=True)
        source.guess("images", places(names))
        return [
            Record(
                name,
                (masks[name],) if name in masks else (),
                video=frame_of[name].rpartition("_")[0],
            )
            for name in names
        ]

    def _without_blank_test_masks(self, masks: dict[str, str]) -> dict[str, str]:
        """Drops the test split if its masks are blank.

        The public test masks hold no objects, so the validation split is the one to score.
        """
        splits = dict(zip(masks, splits_in(list(masks)), strict=True))
        tests = [mask for name, mask in masks.items() if splits[name] == "test"]
        if any(read_raw_mask(self.root / x).values.max() >= 1000 for x in spread_over(tests)):
            return masks
        return {name: mask for name, mask in masks.items() if splits[name] != "test"}

    def read(self, record: Record) -> Item:
        image = self.image(record)
        path = self.root / record.mask
        values = read_raw_mask(path).values
        require(values.shape == image.size[::-1], f"{path}: its size is not that of {record.image}")
        is_crowd = np.isin(values, list(_THINGS))
        ids = np.where((values >= 1000) | is_crowd, values, 0)
        ids[np.isin(values, _VOID)] = IGNORE
        if self.source.options.crowds == "ignore":
            ids[is_crowd] = IGNORE
        class_numbers = {x: x // 1000 or x for x in np.unique(ids[ids > 0]).tolist()}
        classes = {x: _THINGS.get(number, str(number)) for x, number in class_numbers.items()}
        return Item(image, ids, classes=classes)
