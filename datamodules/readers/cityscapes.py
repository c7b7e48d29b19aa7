"""Cityscapes: leftImg8bit/SPLIT/CITY/NAME_leftImg8bit.png, and NAME_gtFine_instanceIds.png.

In such a mask an instance is 1000 x its class + its number. A plain class number is stuff, or for a
class that has instances, a crowd.
"""

import re
from collections.abc import Iterable

import numpy as np

from datamodules.discovery.names import named_split, places, splits_in
from datamodules.discovery.pairing import without_unmasked
from datamodules.discovery.source import Source
from datamodules.readers.base import Item, Reader
from datamodules.readers.images import read_image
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
    description = "Cityscapes instances"
    takes = "images crowds"
    first_rules = 3

    @classmethod
    def recognises(cls, source: Source) -> bool:
        has_both = all(any(map(form.fullmatch, source.images)) for form in (_IMAGE, _MASK))
        return has_both and source.options.masks is None

    def __init__(self, source: Source) -> None:
        super().__init__(source)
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
        self._masks = {name: mask_of[key] for name, key in keys.items() if key in mask_of}
        self._drop_blank_test_masks()
        self.names = without_unmasked(source, list(frame_of), set(self._masks), is_partial=True)
        self.videos = [frame_of[name].rpartition("_")[0] for name in self.names]
        others = {match[0] for match in annotations} - set(self._masks.values())
        source.leave_out(sorted(others), "another form of the masks", is_expected=True)
        source.guess("images", places(self.names))

    def _drop_blank_test_masks(self) -> None:
        """The public test masks hold no objects, so the validation split is the one to score."""
        splits = splits_in(list(self._masks))
        tests = [name for name, split in zip(self._masks, splits, strict=True) if split == "test"]
        masks = (read_raw_mask(self.root / self._masks[name]) for name in spread_over(tests))
        if not any(mask.values.max() >= 1000 for mask in masks):
            for name in tests:
                del self._masks[name]

    def annotations(self) -> Iterable[str]:
        return self._masks.values()

    def read(self, index: int) -> Item:
        name = self.names[index]
        image = read_image(self.root / name)
        if name not in self._masks:
            return Item(image)
        path = self.root / self._masks[name]
        values = read_raw_mask(path).values
        require(values.shape == image.size[::-1], f"{path}: its size is not that of {name}")
        is_crowd = np.isin(values, list(_THINGS))
        ids = np.where((values >= 1000) | is_crowd, values, 0)
        ids[np.isin(values, _VOID)] = IGNORE
        if self.source.options.crowds == "ignore":
            ids[is_crowd] = IGNORE
        class_numbers = {x: x // 1000 or x for x in np.unique(ids[ids > 0]).tolist()}
        classes = {x: _THINGS.get(number, str(number)) for x, number in class_numbers.items()}
        return Item(image, ids, classes=classes)
