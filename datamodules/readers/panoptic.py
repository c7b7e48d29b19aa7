"""COCO panoptic annotations. Things are objects, stuff is background, and void is ignored."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from datamodules.discovery.finder import Finder
from datamodules.discovery.names import folder_of, stem
from datamodules.discovery.source import Source
from datamodules.readers.coco import Annotated, Entry, coco_entries, is_crowd, json_files
from datamodules.readers.masks import read_raw_mask
from datamodules.readers.outlines import Outline
from datamodules.sample import IGNORE
from datamodules.utils.errors import InputError, require


class Panoptic(Annotated):
    description = "COCO panoptic annotations"
    takes = "images masks masks_on crowds"

    @classmethod
    def listings(cls, source: Source) -> list[str]:
        return json_files(source, rb'"(segments_info|isthing)"', "categories|image_info")

    def finder(self, images: list[str]) -> Finder:
        """The format puts the masks of NAME.json into the folder NAME beside it."""
        homes = {stem(listing).rpartition("/")[2] for listing in self._listings}
        is_mask = {
            n: folder_of(n).rpartition("/")[2] in homes or "panoptic" in folder_of(n).lower()
            for n in self.source.images
        }
        self._masks = Finder([name for name in is_mask if is_mask[name]], self.root)
        return Finder([name for name in images if not is_mask[name]], self.root)

    def entries(self, listing: str, content: dict[str, Any]) -> Iterator[Entry]:
        things = {c["id"]: str(c["name"]) for c in content["categories"] if c.get("isthing", 1)}
        annotations = content["annotations"]
        by_image = {}
        files = [each["file_name"] for each in annotations]
        files = self._masks.find_all(files, f"{stem(listing)}/masks", self.split_of(listing))
        for annotation, file in zip(annotations, files, strict=True):
            segments = {
                int(each["id"]): (things.get(each["category_id"]), is_crowd(each))
                for each in annotation["segments_info"]
            }
            by_image[str(annotation["image_id"])] = file, segments
        for entry in coco_entries(self.root / listing, content, by_image):
            require(entry.content, f"{self.root / listing}: has no annotation for {entry.file}")
            yield entry

    def annotations(self) -> Iterable[str]:
        return [*self._listings, *(entry.content[0] for entry in self._entries)]

    def mask_of(self, index: int, size: tuple[int, int]) -> tuple[Any, dict[int, Outline]]:
        file, segments = self._entries[index].content
        mask = read_raw_mask(self.root / file)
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
