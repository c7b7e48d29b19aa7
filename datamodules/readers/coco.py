"""COCO instance annotations: polygons and both kinds of run-length encoding."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from datamodules.discovery.files import natural_key
from datamodules.discovery.finder import Finder
from datamodules.discovery.names import brief, folder_of, named_split, places, stem
from datamodules.discovery.source import Source
from datamodules.manifest import Record, file_and_part
from datamodules.readers.base import Item, Reader
from datamodules.readers.images import read_under_mask
from datamodules.readers.outlines import Outline, box_outline, classes_of, lay_out, polygons
from datamodules.sample import Split
from datamodules.utils.errors import InputError, require
from datamodules.utils.files import read_json

_PEEKED = 2**16  # bytes at each end of a JSON file, by which its kind is told
_SIDECARS = 200  # more JSON files than this in a folder describe one image each


class Entry(NamedTuple):
    """Holds what an annotation file says of one image."""

    file: str  # as the annotation file gives it
    size: tuple[int, int] | None  # width, height
    content: Any
    video: str | None = None
    frame: int | None = None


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
        self._entries_by_listing: dict[str, dict[str, Entry]] = {}

    def entries_of(self, listing: str) -> dict[str, Entry]:
        """Returns the entries by the name that the file gives each image.

        The file is parsed once.
        """
        if listing not in self._entries_by_listing:
            path = self.root / listing
            try:
                entries = list(self.entries(listing, read_json(path, self.max_bytes)))
                by_name = {entry.file.strip(): entry for entry in entries}
            except (KeyError, TypeError, AttributeError) as error:
                raise InputError(f"{path}: not {self.description} ({error!r})") from error
            if len(by_name) < len(entries):
                name, _ = Counter(entry.file for entry in entries).most_common(1)[0]
                raise InputError(f"{path}: lists {name} twice")
            self._entries_by_listing[listing] = by_name
        return self._entries_by_listing[listing]

    def records(self) -> list[Record]:
        source = self.source
        listings = self.listings(source)
        require(listings, f"data.masks: no file of {self.description} is below {self.root}")
        stated = source.chosen("images", source.images)
        finder = self.finder(stated or source.images, listings)
        by_image: dict[str, Record] = {}
        for listing in listings:
            for record in self._records_of(listing, finder):
                if other := by_image.get(record.image):
                    raise InputError(
                        f"{self.root / listing}: lists {record.image}, and so does "
                        f"{self.origin_of(other)}; choose with data.masks"
                    )
                by_image[record.image] = record

        records = [by_image[name] for name in sorted(by_image, key=natural_key)]
        source.guess("images", places(record.image for record in records))
        source.guess("masks", brief(listings))
        is_chosen = stated is not None or source.options.masks is not None
        masks = {file for record in records for file in self.mask_files(record)}
        unused = set(source.images) - by_image.keys() - masks
        source.leave_out(sorted(unused), "no annotation file lists it", is_expected=is_chosen)
        return records

    def _records_of(self, listing: str, finder: Finder) -> list[Record]:
        entries = self.entries_of(listing)
        split = named_split(stem(listing).split("/")[::-1])
        images = finder.find_all(list(entries), listing, split)
        records = []
        for image, (name, entry) in zip(images, entries.items(), strict=True):
            video = "" if entry.video is None else self.video_name(listing, image, entry)
            records.append(Record(image, (f"{listing}#{name}",), split or "", video, entry.frame))
        return self.with_mask_files(records, listing, split)

    def finder(self, images: list[str], listings: list[str]) -> Finder:
        return Finder(images, self.root)

    def video_name(self, listing: str, image: str, entry: Entry) -> str:
        return f"{listing} {entry.video}"

    def with_mask_files(
        self, records: list[Record], listing: str, split: Split | None
    ) -> list[Record]:
        """Adds the masks' files to the records, for a format whose masks lie beside the listing."""
        return records

    def origin_of(self, record: Record) -> str:
        return file_and_part(record.mask)[0]

    def completed(self, records: list[Record]) -> list[Record]:
        for listing in {self.origin_of(record) for record in records if record.masks}:
            self.entries_of(listing)  # now, and not in each of several threads or workers
        return records

    def entry_of(self, record: Record) -> Entry:
        """Returns a record's entry in its listing.

        A manifest may leave out the `#name`, if the image's path ends with that name.
        """
        listing, part = file_and_part(record.mask)
        entries = self.entries_of(listing)
        parts = (self.root / record.image).parts
        names = [part[1:]] if part else ["/".join(parts[first:]) for first in range(len(parts))]
        for name in names:
            if name in entries:
                return entries[name]
        raise InputError(f"{self.root / listing}: does not list {part[1:] or record.image}")

    def mask_of(self, record: Record, size: tuple[int, int]) -> tuple[Any, dict[int, Outline]]:
        return lay_out(self.entry_of(record).content, size, self.source.options)

    def read(self, record: Record) -> Item:
        size = self.entry_of(record).size
        image, turn = read_under_mask(self.root / record.image, size or (0, 0), self.source)
        size = size or image.size
        problem = (
            f"{self.root / self.origin_of(record)}: says {record.image} is {size[0]} x {size[1]}, "
            f"but it is {image.width} x {image.height}"
        )
        require(sorted(size) == sorted(image.size), problem)
        ids, outline_of = self.mask_of(record, size)
        ids = turn(ids)
        require(ids.shape == image.size[::-1], problem)
        properties = {label: x.properties for label, x in outline_of.items() if x.properties}
        return Item(image, ids, (), classes_of(outline_of), properties)


def class_names(content: dict[str, Any]) -> dict[str, str]:
    """Returns the name of each category by its id, as text."""
    return {str(c["id"]): str(c.get("name", c["id"])) for c in content.get("categories", [])}


def coco_entries(path: object, content: dict[str, Any], by_image: Any) -> Iterator[Entry]:
    """Yields an entry for each image of a COCO file.

    `by_image` maps the ids, as text, to what each image has.
    """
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
    """Says whether a COCO annotation is of a crowd."""
    return annotation.get("iscrowd") in (1, "1")


class Coco(Annotated):
    """Reads COCO instance annotations."""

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
        kinds = class_names(content)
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
