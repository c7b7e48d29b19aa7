"""CLEVR's scenes JSON, where each object has a `mask` in COCO's run lengths. Its class is its
shape. The first CLEVR release has no masks, and is read as a folder.
"""

from collections.abc import Iterator
from typing import Any

from datamodules.discovery.source import Source
from datamodules.readers.coco import Annotated, Entry, json_files
from datamodules.readers.outlines import Outline


class Clevr(Annotated):
    description = "CLEVR scenes with masks"
    takes = "images masks overlaps"
    max_bytes = 2**29

    @classmethod
    def listings(cls, source: Source) -> list[str]:
        return json_files(source, rb'"mask"\s*:\s*{\s*"(size|counts)"', "questions")

    def entries(self, listing: str, content: dict[str, Any]) -> Iterator[Entry]:
        for scene in content["scenes"]:
            where = f"{self.root / listing}: {scene['image_filename']}, object"
            outlines = [
                Outline(f"{where} {number}", dict(each["mask"]), each.get("shape"))
                for number, each in enumerate(scene["objects"], 1)
            ]
            yield Entry(scene["image_filename"], None, outlines)
