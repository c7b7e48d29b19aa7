"""A folder of images, with or without a mask file for each."""

import re
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from datamodules.discovery.pairing import Pairing, pair_up
from datamodules.discovery.source import Source
from datamodules.readers.base import Item, Reader
from datamodules.readers.images import read_image, read_under_mask
from datamodules.readers.masks import MaskCode, RawMask, mask_code, read_raw_mask, spread_over
from datamodules.utils.errors import require

_CLASS_LIST = re.compile(
    r"(.*/)?_?(classes|class_?(dict|names|map)|label_?map)\.\w+", re.IGNORECASE
)


class Folder(Reader):
    takes = "images masks background ignore masks_on"
    ids_last = True
    knows_instances = False

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.names, self._masks, self._class_masks = self.pairing()
        self.has_masks = bool(self._masks)
        if not self.has_masks:
            self.takes = "images masks"
            return
        self._are_classes = self._masks is self._class_masks
        masked = [name for name in self.names if name in self._masks]
        self._code = self.mask_code([self.raw_mask(name) for name in spread_over(masked)])
        class_lists = list(filter(_CLASS_LIST.fullmatch, source.files))
        if self._are_classes:
            source.warn("classes", "the masks are of classes, so a class counts as one object")
        elif class_lists and not self._class_masks:
            source.warn(
                "classes",
                f"{class_lists[0]} lists classes; if the masks' values are those classes, all "
                "objects of a class count as one",
            )

    @cached_property
    def description(self) -> str:  # type: ignore[override]
        return "images with mask files" if self.has_masks else "images without masks"

    def pairing(self) -> Pairing:
        return pair_up(self.source)

    def mask_code(self, sample: list[RawMask]) -> MaskCode:
        return mask_code(self.source, sample, self._are_classes)

    def annotations(self) -> Iterable[str]:
        return dict.fromkeys([*self._masks.values(), *self._class_masks.values()])

    def raw_mask(self, name: str) -> RawMask:
        return read_raw_mask(self.root / self._masks[name])

    def class_name(self, value: int, mask: RawMask) -> str:
        return f"#{value:06x}" if mask.is_colour else str(value)

    def classes(self, name: str, ids: NDArray[np.integer]) -> dict[int, str]:
        """Gives each object the class that most of its pixels have."""
        if name not in self._class_masks:
            return {}
        path = self.root / self._class_masks[name]
        mask = read_raw_mask(path)
        require(mask.values.shape == ids.shape, f"{path}: its size is not {self._masks[name]}'s")
        id_and_class = ids[ids > 0].astype(np.int64) << 32 | mask.values[ids > 0]
        pairs, counts = np.unique(id_and_class, return_counts=True)
        classes = {}
        for pair in pairs[np.argsort(counts, kind="stable")].tolist():  # the commonest comes last
            object_id, value = divmod(pair, 2**32)
            classes[object_id] = self.class_name(value, mask)
        return classes

    def read(self, index: int) -> Item:
        name = self.names[index]
        if name not in self._masks:
            return Item(read_image(self.root / name))
        ids = self._code.ids(self.raw_mask(name))
        height, width = ids.shape
        masks_on = self.source.options.masks_on
        image, turn = read_under_mask(self.root / name, (width, height), masks_on, self.source.warn)
        require(
            turn(ids).shape == (image.height, image.width),
            f"{self.root / self._masks[name]}: the mask is {width} x {height}, but {name} is "
            f"{image.width} x {image.height}",
        )
        return Item(image, turn(ids), classes=self.classes(name, ids))
