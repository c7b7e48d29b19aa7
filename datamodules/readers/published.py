"""The MVBA paper's SimpleObjects set. It has no masks: they are drawn again from its metadata."""

import re
from collections.abc import Iterable

import numpy as np

from datamodules.discovery.names import named_split
from datamodules.discovery.source import Source
from datamodules.manifest import Record
from datamodules.readers.base import Item, Reader
from datamodules.sample import SceneObject
from datamodules.synthetic.shapes import draw_mask, flat_image
from datamodules.utils.errors import InputError, require
from datamodules.utils.files import read_json

_METADATA = re.compile(r"(.*)metadata/metadata_(\d+)\.json")
_IMAGE = re.compile(r"(.*)images/image_(\d+)\.png")


class Published(Reader):
    """Reads the MVBA authors' SimpleObjects."""

    description = "SimpleObjects with masks recovered from its metadata"
    takes = ""
    names_tell = False

    @classmethod
    def recognises(cls, source: Source) -> bool:
        has_both = all(any(map(form.fullmatch, source.files)) for form in (_METADATA, _IMAGE))
        return has_both and source.options.masks is None and source.options.images is None

    def records(self) -> list[Record]:
        files = self.source.files
        images = list(filter(_IMAGE.fullmatch, files))
        present = set(images)
        for name in filter(_METADATA.fullmatch, files):
            image = _METADATA.sub(r"\1images/image_\2.png", name)
            require(image in present, f"{self.root / image}: missing, though {name} describes it")
        purpose = "the masks are drawn from it"
        self.source.use_as_metadata(filter(_METADATA.fullmatch, files), purpose)
        return [
            Record(
                name,
                (_IMAGE.sub(r"\1metadata/metadata_\2.json", name),),
                named_split(name.split("/")[-3:-2]) or "",
            )
            for name in images
        ]

    def name_of(self, record: Record) -> str:
        """Returns a scene's name without the folder above the splits, so that either can be given
        as the root.
        """
        return "/".join(record.image.split("/")[-3:])

    def group_of(self, record: Record) -> str:
        return self.name_of(record)

    def mask_files(self, record: Record) -> Iterable[str]:
        return ()  # `read` checks the metadata against the image

    def read(self, record: Record) -> Item:
        image = self.image(record)
        path = self.root / record.mask
        metadata = read_json(path, limit=2**20)
        try:
            objects = []
            for entry in metadata["objects"]:
                (left, top, right, _) = entry["bbox"]
                (red, green, blue) = entry["color"]
                if not 0 <= left <= right <= image.width or top < 0:
                    raise ValueError(f"the box {entry['bbox']} is outside the image")
                colour = red, green, blue
                objects.append(SceneObject(entry["shape"], colour, left, top, right - left))
            mask = draw_mask(tuple(objects), image.height, image.width)
            drawn = flat_image(mask, tuple(objects))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{path}: not SimpleObjects metadata ({error!r})") from error
        require(
            np.array_equal(drawn[mask > 0], np.asarray(image)[mask > 0]),
            f"{path}: its objects do not match {record.image}, so the masks would be wrong",
        )
        classes = {label: x.shape for label, x in enumerate(objects, 1)}
        properties = {label: x.properties for label, x in enumerate(objects, 1)}
        return Item(image, mask, tuple(objects), classes, properties)
