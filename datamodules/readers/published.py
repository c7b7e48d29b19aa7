"""The MVBA paper's SimpleObjects set. It has no masks: they are drawn again from its metadata."""

import re

import numpy as np

from datamodules.discovery.names import named_split
from datamodules.discovery.source import Source
from datamodules.readers.base import Item, Reader
from datamodules.readers.images import read_image
from datamodules.sample import SceneObject
from datamodules.synthetic.shapes import draw_mask, flat_image
from datamodules.utils.errors import InputError, require
from datamodules.utils.files import read_json

_METADATA = re.compile(r"(.*)metadata/metadata_(\d+)\.json")
_IMAGE = re.compile(r"(.*)images/image_(\d+)\.png")


class Published(Reader):
    description = "SimpleObjects with masks recovered from its metadata"
    takes = ""

    @classmethod
    def recognises(cls, source: Source) -> bool:
        has_both = all(any(map(form.fullmatch, source.files)) for form in (_METADATA, _IMAGE))
        return has_both and source.options.masks is None and source.options.images is None

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        root = source.root
        files = source.files
        self._paths = [name for name in files if _IMAGE.fullmatch(name)]
        present = set(self._paths)
        for name in filter(_METADATA.fullmatch, files):
            image = _METADATA.sub(r"\1images/image_\2.png", name)
            require(image in present, f"{root / image}: missing, though {name} describes it")
        # The folder above the splits is left out, so that either can be given as the root.
        self.names = ["/".join(name.split("/")[-3:]) for name in self._paths]
        self.given_splits = [named_split(name.split("/")[:-2]) for name in self.names]
        self.groups = self.names
        source.use_as_metadata(filter(_METADATA.fullmatch, files), "the masks are drawn from it")

    def file_of(self, index: int) -> str:
        return self._paths[index]

    def read(self, index: int) -> Item:
        image = read_image(self.root / self._paths[index])
        path = self.root / _IMAGE.sub(r"\1metadata/metadata_\2.json", self._paths[index])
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
            f"{path}: its objects do not match {self._paths[index]}, so the masks would be wrong",
        )
        classes = {label: x.shape for label, x in enumerate(objects, 1)}
        properties = {label: x.properties for label, x in enumerate(objects, 1)}
        return Item(image, mask, tuple(objects), classes, properties)
