"""CLEVR's scenes JSON, where each object has a `mask` in COCO's run lengths. Its class is its
shape. The first CLEVR release has no masks, and is read as a folder.
"""

from collections.abc import Iterator
from typing import Any

from datamodules.discovery.source import Source
from datamodules.readers.coco import Annotated, Entry, json_files
from datamodules.readers.outlines import Outline
from datamodules.sample import Properties


def clevr_properties(entry: dict[str, Any]) -> Properties:
    """Returns the properties of one object in a scene of CLEVR or CLEVRTex."""
    keys = {"colour": "color", "shape": "shape", "size": "size", "material": "material"}
    return {name: str(entry[key]) for name, key in keys.items() if key in entry}


class Clevr(Annotated):
    """Reads CLEVR scenes that have masks."""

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
                Outline(f"{where} {number}", dict(each["mask"]), each.get("shape"))._replace(
                    properties=clevr_properties(each)
                )
                for number, each in enumerate(scene["objects"], 1)
            ]
            yield Entry(scene["image_filename"], None, outlines)
