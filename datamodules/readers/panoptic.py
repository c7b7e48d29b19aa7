"""COCO panoptic annotations. Things are objects, stuff is background, and void is ignored."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from datamodules.discovery.finder import Finder
from datamodules.discovery.names import folder_of, stem
from datamodules.discovery.source import Source
from datamodules.manifest import Record
from datamodules.readers.coco import Annotated, Entry, coco_entries, is_crowd, json_files
from datamodules.readers.masks import read_raw_mask
from datamodules.readers.outlines import Outline
from datamodules.sample import IGNORE, Split
from datamodules.utils.errors import InputError, require


class Panoptic(Annotated):
    """Reads COCO panoptic annotations."""

    description = "COCO panoptic annotations"
    takes = "images masks masks_on crowds"

    @classmethod
    def listings(cls, source: Source) -> list[str]:
        return json_files(source, rb'"(segments_info|isthing)"', "categories|image_info")

    def finder(self, images: list[str], listings: list[str]) -> Finder:
        """Returns a finder of the images.

        The format puts the masks of NAME.json into the folder NAME beside it.
        """
        homes = {stem(listing).rpartition("/")[2] for listing in listings}
        is_mask = {
            n: folder_of(n).rpartition("/")[2] in homes or "panoptic" in folder_of(n).lower()
            for n in self.source.images
        }
        self._masks = Finder([name for name in is_mask if is_mask[name]], self.root)
        return Finder([name for name in images if not is_mask[name]], self.root)

    def entries(self, listing: str, content: dict[str, Any]) -> Iterator[Entry]:
        things = {c["id"]: str(c["name"]) for c in content["categories"] if c.get("isthing", 1)}
        by_image = {}
        for annotation in content["annotations"]:
            segments = {
                int(each["id"]): (things.get(each["category_id"]), is_crowd(each))
                for each in annotation["segments_info"]
            }
            by_image[str(annotation["image_id"])] = str(annotation["file_name"]), segments
        for entry in coco_entries(self.root / listing, content, by_image):
            require(entry.content, f"{self.root / listing}: has no annotation for {entry.file}")
            yield entry

    def with_mask_files(
        self, records: list[Record], listing: str, split: Split | None
    ) -> list[Record]:
        """Gives each record its masks: its entry in the listing, and then its PNG file."""
        given = [self.entry_of(record).content[0] for record in records]
        files = self._masks.find_all(given, f"{stem(listing)}/masks", split)
        pairs = zip(records, files, strict=True)
        return [record._replace(masks=(record.mask, file)) for record, file in pairs]

    def mask_of(self, record: Record, size: tuple[int, int]) -> tuple[Any, dict[int, Outline]]:
        require(len(record.masks) == 2, f"{record.image}: its mask must be `FILE.json + FILE.png`")
        file = record.masks[1]
        _, segments = self.entry_of(record).content
        mask = read_raw_mask(self.root / file)
        height, width = mask.values.shape
        require(
            (width, height) == tuple(size),
            f"{self.root / file}: it is {width} x {height}, but its image is {size[0]} x {size[1]}",
        )
        values, places = np.unique(mask.values, return_inverse=True)
        ids = []
        outline_of = {}
        for value in values.tolist():
            colour = mask.palette.get(value, value if mask.is_colour else value * 0x010101)
            segment = int.from_bytes(colour.to_bytes(4)[1:], "little")  # R + 256 G + 256² B
            if segment and segment not in segments:
                raise InputError(f"{self.root / file}: its annotation lacks the segment {segment}")
            kind, crowd = segments.get(segment, (None, False))
            is_void = not segment or (kind and crowd and self.source.options.crowds == "ignore")
            if kind:
                outline_of[segment] = Outline(file, None, kind)
            if is_void:
                ids.append(IGNORE)
            else:
                ids.append(segment if kind else 0)
        return np.array(ids)[places].reshape(mask.values.shape), outline_of
