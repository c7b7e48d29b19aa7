"""The JSON of YouTube-VIS and OVIS: an annotation is one object, with an outline for each frame."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from datamodules.discovery.names import folder_of
from datamodules.discovery.source import Source
from datamodules.readers.coco import Annotated, Entry, class_names, is_crowd, json_files
from datamodules.readers.outlines import Outline, polygons
from datamodules.utils.errors import require


class YoutubeVis(Annotated):
    """Reads the annotations of YouTube-VIS and OVIS."""

    description = "YouTube-VIS annotations"
    ids_last = True

    @classmethod
    def listings(cls, source: Source) -> list[str]:
        """Returns the files that have annotations.

        The public files of the validation and test videos hold no annotations.
        """
        with_videos = json_files(source, rb'"file_names"\s*:\s*\[|"segmentations"\s*:', "(?!)")
        return [name for name in with_videos if _holds(source, name, b'"segmentations"')]

    def entries(self, listing: str, content: dict[str, Any]) -> Iterator[Entry]:
        path = self.root / listing
        kinds = class_names(content)
        objects = defaultdict(list)
        for annotation in content["annotations"]:
            objects[str(annotation["video_id"])].append(annotation)
        unlisted = objects.keys() - {str(video["id"]) for video in content["videos"]}
        require(not unlisted, f"{path}: annotates video {min(unlisted, default='')}, but lacks it")

        for video in content["videos"]:
            files = video["file_names"]
            outlines: list[list[Outline]] = [[] for _ in files]
            for track, annotation in enumerate(objects[str(video["id"])], 1):
                where = f"{path}: annotation {annotation.get('id')}"
                shapes = annotation["segmentations"]
                problem = f"{where} has {len(shapes)} outlines for {len(files)} frames"
                require(len(shapes) == len(files), problem)
                kind = kinds.get(str(annotation.get("category_id")))
                for of_frame, shape in zip(outlines, shapes, strict=True):
                    if shape:  # or else the object is not in this frame
                        outline = Outline(where, polygons(shape, where), kind, is_crowd(annotation))
                        of_frame.append(outline._replace(track=track))

            size = int(video["width"]), int(video["height"])
            for frame, file in enumerate(files):
                yield Entry(file, size, outlines[frame], str(video["id"]), frame)

    def video_name(self, listing: str, image: str, entry: Entry) -> str:
        has_own_folder = "/" in entry.file.replace("\\", "/")
        return folder_of(image) if has_own_folder else super().video_name(listing, image, entry)


def _holds(source: Source, name: str, mark: bytes) -> bool:
    with (source.root / name).open("rb") as file:
        return mark in file.read(YoutubeVis.max_bytes)
