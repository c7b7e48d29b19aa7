"""PASCAL VOC: instance masks, class masks or both, for a part of its images."""

import re

from datamodules.discovery.pairing import Pairing, pair_up
from datamodules.discovery.source import Source
from datamodules.discovery.split_files import SceneIndex, find_trainaug
from datamodules.manifest import Record
from datamodules.readers.folder import Folder
from datamodules.readers.masks import RawMask

CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair"),
    *("cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)


class Voc(Folder):
    """Reads PASCAL VOC."""

    description = "VOC"

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return any(re.search("segmentation(object|class)\\w*/", n.lower()) for n in source.images)

    def pairing(self) -> Pairing:
        pairing = pair_up(self.source, is_partial=True)
        kind = "class" if pairing.masks is pairing.class_masks else "instance"
        self.description = f"VOC with {kind} masks"
        return pairing

    def records(self) -> list[Record]:
        records = super().records()
        if self.source.options.protocol == "voc":
            records = self._with_trainaug(records)
        if all(re.search(r"/(20\d\d_)?\d{6}\.\w+$", record.image) for record in records):
            return records
        # Other sets borrow the layout, with classes of their own.
        return [record._replace(layout="folder") for record in records]

    def _with_trainaug(self, records: list[Record]) -> list[Record]:
        source = self.source
        if (listing := find_trainaug(source)) is None:
            text = f"{self.root} has no ImageSets/Segmentation/trainaug.txt"
            source.warn("trainaug", f"{text}, so training has fewer images than published runs")
            return records

        photos = [name for name in source.images if "jpegimages/" in name.lower()]
        listed = {photos[index] for index in SceneIndex(source, photos).scenes_in([listing])}
        unmasked = sorted(listed - {record.image for record in records})
        for name in unmasked:
            source.found.left_out.pop(name, None)
        return [*records, *map(Record, unmasked)]

    def knows_instances(self, record: Record) -> bool:
        return not record.has_class_mask

    def class_name(self, value: int, mask: RawMask) -> str:
        is_known = not mask.is_colour and value < len(CLASSES)
        return CLASSES[value] if is_known else super().class_name(value, mask)
