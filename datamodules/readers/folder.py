"""A folder of images, with or without a mask file for each."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from datamodules.discovery.pairing import Pairing, pair_up
from datamodules.readers.base import Item, Reader, Source
from datamodules.readers.images import read_image, read_under_mask
from datamodules.readers.masks import MaskCode, RawMask, mask_code, read_raw_mask, spread_over
from datamodules.utils.errors import require


class Folder(Reader):
    takes = "images masks background ignore masks_on"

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
        sample = [self.raw_mask(name) for name in spread_over(self.names)]
        self._are_classes = self._masks is self._class_masks
        self._code: MaskCode = mask_code(source, sample, self._are_classes)
        if self._are_classes:
            source.warn("classes", "the masks are of classes, so a class counts as one object")

    @cached_property
    def description(self) -> str:  # type: ignore[override]
        return "images with mask files" if self.has_masks else "images without masks"

    def pairing(self) -> Pairing:
        return pair_up(self.source)

    def annotations(self) -> Iterable[str]:
        return dict.fromkeys([*self._masks.values(), *self._class_masks.values()])

    def raw_mask(self, name: str) -> RawMask:
        return read_raw_mask(self.root / self._masks[name])

    def class_name(self, value: int, mask: RawMask) -> str:
        return f"#{value:06x}" if mask.is_colour else str(value)

    def classes(self, name: str, ids: NDArray[np.integer]) -> dict[int, str]:
        """Of each object: the class that most of its pixels have."""
        if name not in self._class_masks:
            return {}
        mask = read_raw_mask(path := self.root / self._class_masks[name])
        require(mask.values.shape == ids.shape, f"{path}: its size is not {self._masks[name]}'s")
        pairs = ids[ids > 0].astype(np.int64) << 32 | mask.values[ids > 0]
        found, counts = np.unique(pairs, return_counts=True)
        ranked = found[np.argsort(counts, kind="stable")].tolist()
        return {pair >> 32: self.class_name(pair & 2**32 - 1, mask) for pair in ranked}

    def read(self, index: int) -> Item:
        name = self.names[index]
        if not self.has_masks:
            return Item(read_image(self.root / name))
        ids, masks_on = self._code.ids(self.raw_mask(name)), self.source.options.masks_on
        height, width = ids.shape
        image, turn = read_under_mask(self.root / name, (width, height), masks_on, self.source.warn)
        require(
            turn(ids).shape == (image.height, image.width),
            f"{self.root / self._masks[name]}: the mask is {width} x {height}, but {name} is "
            f"{image.width} x {image.height}",
        )
        return Item(image, turn(ids), classes=self.classes(name, ids))
