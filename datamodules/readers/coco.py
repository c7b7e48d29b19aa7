"""COCO instance annotations: polygons and both kinds of run-length encoding."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from datamodules.discovery.files import natural_key
from datamodules.discovery.finder import Finder
from datamodules.discovery.names import brief, folder_of, named_split, places, stem
from datamodules.discovery.source import Source
from datamodules.readers.base import Item, Reader
from datamodules.readers.images import read_under_mask
from datamodules.readers.outlines import Outline, box_outline, classes_of, lay_out, polygons
from datamodules.sample import Split
from datamodules.utils.errors import InputError, require
from datamodules.utils.files import read_json

_PEEKED = 2**16  # bytes at each end of a JSON file, by which its kind is told
_SIDECARS = 200  # more JSON files than this in a folder describe one image each


class Entry(NamedTuple):
    file: str  # as the annotation file gives it
    size: tuple[int, int] | None  # width, height
    content: Any
    video: str | None = None


def json_files(source: Source, mark: bytes, unless: str) -> list[str]:
    """Finds the JSON files that have this mark at their start or end.

    They are among those that `data.masks` names. Without that option they are near the top, and
    their names have none of the words `unless`.
    """
    files = [name for name in source.files if name.lower().endswith(".json")]
    if (stated := source.options.masks) is not None:
        is_stated = stated and all(name.lower().endswith(".json") for name in stated)
        files = (source.chosen("masks", files) or []) if is_stated else []
    else:
        counts = Counter(map(folder_of, files))
        files = [n for n in files if n.count("/") <= 3 and counts[folder_of(n)] <= _SIDECARS]
        files = [name for name in files if not re.search(unless, name.lower())]
    listings = []
    for name in files:
        with (source.root / name).open("rb") as file:
            ends = file.read(_PEEKED)
            file.seek(max(0, file.seek(0, 2) - _PEEKED))
            if re.search(mark, (ends + file.read()).replace(b"\0", b"")):
                listings.append(name)
    return listings


class Annotated(Reader):
    """Images that JSON files list. A subclass says which files, and what is in them."""

    takes = "images masks masks_on overlaps crowds"
    max_bytes = 2**30  # of one JSON file

    @classmethod
    def listings(cls, source: Source) -> list[str]:
        raise NotImplementedError

    def entries(self, listing: str, content: dict[str, Any]) -> Iterator[Entry]:
        raise NotImplementedError

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return bool(cls.listings(source))

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._listings = self.listings(source)
        require(self._listings, f"data.masks: no file of {self.description} is below {self.root}")
        stated = source.chosen("images", source.images)
        finder = self.finder(stated or source.images)
        rows = dict[str, tuple[str, Entry]]()
        for listing in self._listings:
            path = self.root / listing
            try:
                entries = list(self.entries(listing, read_json(path, self.max_bytes)))
                names = finder.find_all([e.file for e in entries], listing, self.split_of(listing))
            except (KeyError, TypeError, AttributeError) as error:
                raise InputError(f"{path}: not {self.description} ({error!r})") from error
            for name, entry in zip(names, entries, strict=True):
                if name in rows:
                    raise InputError(
                        f"{path}: lists {name}, and so does {rows[name][0]}; choose with data.masks"
                    )
                rows[name] = listing, entry
        self.names = sorted(rows, key=natural_key) if source.options.rules > 1 else list(rows)
        self.origins = [rows[name][0] for name in self.names]
        self._entries = [rows[name][1] for name in self.names]
        splits = {listing: self.split_of(listing) for listing in self._listings}
        self.given_splits = [splits[listing] for listing in self.origins]
        if all(entry.video is not None for entry in self._entries):
            self.videos = [f"{rows[name][0]} {rows[name][1].video}" for name in self.names]
        source.guess("images", places(self.names))
        source.guess("masks", brief(self._listings))
        is_chosen = stated is not None or source.options.masks is not None
        unused = set(source.images) - rows.keys() - set(self.annotations())
        source.leave_out(sorted(unused), "no annotation file lists it", is_expected=is_chosen)

    def finder(self, images: list[str]) -> Finder:
        return Finder(images, self.root)

    def split_of(self, listing: str) -> Split | None:
        return named_split(stem(listing).split("/")[::-1])

    def annotations(self) -> Iterable[str]:
        return self._listings

    def mask_of(self, index: int, size: tuple[int, int]) -> tuple[Any, dict[int, Outline]]:
        return lay_out(self._entries[index].content, size, self.source.options)

    def read(self, index: int) -> Item:
        name = self.names[index]
        size = self._entries[index].size
        options = self.source.options
        image, turn = read_under_mask(
            self.root / name, size or (0, 0), options.masks_on, self.source.warn
        )
        size = size or image.size
        problem = (
            f"{self.root / self.origins[index]}: says {name} is {size[0]} x {size[1]}, but it is "
            f"{image.width} x {image.height}"
        )
        require(sorted(size) == sorted(image.size), problem)
        ids, outline_of = self.mask_of(index, size)
        ids = turn(ids)
        require(ids.shape == image.size[::-1], problem)
        properties = {label: x.properties for label, x in outline_of.items() if x.properties}
        return Item(image, ids, (), classes_of(outline_of), properties)


def coco_entries(path: object, content: dict[str, Any], by_image: Any) -> Iterator[Entry]:
    """`by_image` maps the ids, as text, to what each image has."""
    ids = [str(image["id"]) for image in content["images"]]
    require(len(set(ids)) == len(ids), f"{path}: two images share an id")
    if unlisted := by_image.keys() - set(ids):
        raise InputError(
            f"{path}: has an annotation for image {min(unlisted)}, which is not listed"
        )
    for key, image in zip(ids, content["images"], strict=True):
        has_size = image.get("width") and image.get("height")
        size = (int(image["width"]), int(image["height"])) if has_size else None
        yield Entry(image["file_name"], size, by_image.get(key, []), image.get("video_id"))


def is_crowd(annotation: dict[str, Any]) -> bool:
    return annotation.get("iscrowd") in (1, "1")


class Coco(Annotated):
    description = "COCO instance annotations"

    @classmethod
    def listings(cls, source: Source) -> list[str]:
        mark = rb'"(images|annotations|categories)"\s*:\s*\[\s*{'
        listings = json_files(source, mark, "captions|keypoints|panoptic|stuff|image_info")
        # A small file with categories alone, such as Label Studio's notes.json, lists no images.
        with_images = json_files(source, rb'"(images|annotations)"\s*:', "(?!)")
        large = [name for name in listings if (source.root / name).stat().st_size > 2 * _PEEKED]
        listings = [name for name in listings if name in with_images or name in large]
        panoptic = json_files(source, rb'"(segments_info|isthing)"', "(?!)")
        return [
            name for name in listings if name not in panoptic or source.options.layout == "coco"
        ]

    def entries(self, listing: str, content: dict[str, Any]) -> Iterator[Entry]:
        path = self.root / listing
        by_image = dict[str, list[Outline]]()
        boxes = 0
        kinds = {str(c["id"]): str(c.get("name", c["id"])) for c in content.get("categories", [])}
        for number, annotation in enumerate(content["annotations"]):
            where = f"{path}: annotation {annotation.get('id', f'number {number + 1}')}"
            outlines = by_image.setdefault(str(annotation["image_id"]), [])
            if shape := annotation.get("segmentation"):
                kind = annotation.get("category_id")
                kind = kind if kind is None else kinds.get(str(kind), str(kind))
                outlines.append(Outline(where, polygons(shape, where), kind, is_crowd(annotation)))
                continue
            boxes += 1
            if annotation.get("bbox"):
                outlines.append(box_outline(where, *annotation["bbox"]))
        require(
            not boxes or boxes < len(content["annotations"]),
            f"{path}: has no segmentation, only boxes; to use its images, set data.masks to none",
        )
        if boxes:
            text = f"{path}: {boxes:,} annotations have no outline; their boxes count in no score"
            self.source.warn(f"boxes {listing}", text)
        return coco_entries(path, content, by_image)
