"""ADE20K, in which a mask's colours hold both the class and the instance.

- The full set has NAME_seg.png beside each image. The class is 256 (R / 10) + G, and B numbers the
  instances. Stuff is annotated as objects too.
- The challenge set has annotations_instance/, in which R is the class and G the instance. Its
  annotations/ have classes alone.

Unlabelled pixels are the background.
"""

import re

import numpy as np
from numpy.typing import NDArray

from datamodules.discovery.names import places
from datamodules.discovery.pairing import Pairing, without_unmasked
from datamodules.discovery.source import Source
from datamodules.manifest import Record
from datamodules.readers.folder import Folder
from datamodules.readers.masks import RawMask

_NAME = r"(?:.*/)?(ADE_[a-z]+_\d+)"
_IMAGE = re.compile(_NAME + r"\.jpe?g", re.IGNORECASE)
_FULL = re.compile(_NAME + r"_seg\.png", re.IGNORECASE)
_INSTANCES = re.compile(rf"(?:.*/)?annotations_instance/{_NAME}\.png", re.IGNORECASE)
_CLASSES = re.compile(rf"(?:.*/)?annotations/{_NAME}\.png", re.IGNORECASE)


class Ade20k(Folder):
    """Reads ADE20K."""

    description = "ADE20K"
    takes = "images masks_on"
    ids_last = False

    @classmethod
    def recognises(cls, source: Source) -> bool:
        has_images = any(map(_IMAGE.fullmatch, source.images))
        return has_images and source.options.masks is None and _mask_form(source) is not None

    def pairing(self) -> Pairing:
        source = self.source
        form = _mask_form(source) or _FULL
        self.description = f"ADE20K with {'class' if form is _CLASSES else 'instance'} masks"
        candidates = source.chosen("images", source.images) or source.images
        name_of = {match[0]: match[1] for match in map(_IMAGE.fullmatch, candidates) if match}
        mask_of = {match[1]: match[0] for match in map(form.fullmatch, source.images) if match}
        masks = {image: mask_of[name] for image, name in name_of.items() if name in mask_of}
        images = without_unmasked(source, list(name_of), set(masks))
        others = set(source.images) - name_of.keys() - set(masks.values())
        of_the_set = sorted(name for name in others if "ADE_" in name)
        source.leave_out(of_the_set, "parts, or another form of the masks", is_expected=True)
        source.guess("images", places(images))
        return Pairing(images, masks, masks if form is _CLASSES else {})

    def completed(self, records: list[Record]) -> list[Record]:
        return [record._replace(background=("#000000",), ignore=()) for record in records]

    def knows_instances(self, record: Record) -> bool:
        return not record.has_class_mask

    def classes(self, record: Record, ids: NDArray[np.integer]) -> dict[int, str]:
        if record.has_class_mask:
            return super().classes(record, ids)
        is_full_set = _FULL.fullmatch(record.mask)
        classes = {}
        for object_id in np.unique(ids[ids > 0]).tolist():
            red, green, _ = (object_id - 1).to_bytes(3)
            classes[object_id] = str(red // 10 * 256 + green if is_full_set else red)
        return classes

    def raw_mask(self, record: Record) -> RawMask:
        mask = super().raw_mask(record)
        if mask.is_colour or record.has_class_mask:
            return mask
        return RawMask(mask.values * 0x010101, is_colour=True)  # its colours happen to be grey


def _mask_form(source: Source) -> re.Pattern[str] | None:
    forms = (_FULL, _INSTANCES, _CLASSES)
    return next((form for form in forms if any(map(form.fullmatch, source.images))), None)
