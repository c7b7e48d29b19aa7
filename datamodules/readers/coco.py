"""COCO instance annotations: polygons and both kinds of run-length encoding."""

import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pycocotools import mask as rle

from datamodules.readers.images import MAX_OBJECTS, is_image, list_files, opened, to_rgb
from datamodules.readers.stored import Item, named_split
from datamodules.sample import IGNORE, Split
from datamodules.support.errors import InputError, require
from datamodules.support.files import read_json

MAX_BYTES = 2**30
_OTHER_TASKS = re.compile("captions|keypoints|panoptic|stuff|image_info")

# pycocotools trips this in NumPy 2 on every mask, to no effect.
warnings.filterwarnings("ignore", "__array__ implementation", DeprecationWarning)


def annotation_files(root: Path, files: list[str]) -> list[Path]:
    """The JSON files near the top that have a COCO file's keys at their start or end."""
    found = []
    for name in files:
        lower = name.lower()
        if lower.endswith(".json") and name.count("/") <= 2 and not _OTHER_TASKS.search(lower):
            with (root / name).open("rb") as file:
                ends = file.read(2**16)
                file.seek(max(0, file.seek(0, 2) - 2**16))
                ends = (ends + file.read()).replace(b"\0", b"")
            if re.search(rb'"(images|annotations|categories)"\s*:\s*\[\s*{', ends):
                found.append(root / name)
    return found


class _Entry(NamedTuple):
    source: Path
    size: tuple[int, int]  # width, height
    shapes: list[tuple[Any, bool]]  # each segmentation, and whether it is a crowd


class Coco:
    description = "COCO instance annotations"

    def __init__(self, root: Path, annotations: list[Path], images: list[str]) -> None:
        self.root = root
        self.names: list[str] = []
        self.given_splits: list[Split | None] = []
        self._entries: list[_Entry] = []
        self._by_file_name = defaultdict(list)
        for name in images:
            self._by_file_name[name.rpartition("/")[2]].append(name)
        seen: dict[str, Path] = {}
        for path in annotations:
            first = len(self.names)
            try:
                self._add(path)
            except (KeyError, TypeError, AttributeError) as error:
                raise InputError(f"{path}: not COCO instance JSON ({error!r})") from error
            for name in self.names[first:]:
                require(name not in seen, f"{path}: lists {name}, and so does {seen.get(name)}")
                seen[name] = path

    @classmethod
    def beside(cls, path: Path) -> "Coco":
        """One annotation file, with the images in or next to its folder."""
        folder = path.absolute().parent
        root = folder.parent if folder.name.lower() == "annotations" else folder
        return cls(root, [path.absolute()], list(filter(is_image, list_files(root))))

    def _add(self, path: Path) -> None:
        content = read_json(path, MAX_BYTES)
        split = named_split([path.stem, *path.relative_to(self.root).parts[-2::-1]])
        shapes: dict[str, list[tuple[Any, bool]]] = {
            str(image["id"]): [] for image in content["images"]
        }
        require(len(shapes) == len(content["images"]), f"{path}: two images share an id")
        for annotation in content["annotations"]:
            where, owner = f"{path}: annotation {annotation.get('id')}", annotation["image_id"]
            require(str(owner) in shapes, f"{where} is for image {owner}, which is not listed")
            require(annotation.get("segmentation"), f"{where} has no segmentation, only a box")
            crowd = annotation.get("iscrowd") in (1, "1")
            shapes[str(owner)].append((_compact(annotation["segmentation"], where), crowd))
        for image in content["images"]:
            self.names.append(self._locate(image["file_name"], path, split))
            self.given_splits.append(split)
            size = image["width"], image["height"]
            self._entries.append(_Entry(path, size, shapes[str(image["id"])]))

    def _locate(self, file_name: str, source: Path, split: Split | None) -> str:
        wanted = file_name.replace("\\", "/").removeprefix("./")
        found = self._by_file_name.get(wanted.rpartition("/")[2], [])
        found = [name for name in found if f"/{name}".endswith(f"/{wanted}")] or found
        if len(found) > 1:
            found = [name for name in found if named_split(name.split("/")[:-1]) == split] or found
        if not found:
            raise InputError(f"{source}: names {file_name}, which is not under {self.root}")
        require(len(found) == 1, f"{source}: {file_name} could be {' or '.join(found[:2])}")
        return found[0]

    def signature(self, index: int) -> object:
        return (self.root / self.names[index]).stat().st_size

    def read(self, index: int) -> Item:
        name, (source, size, shapes) = self.names[index], self._entries[index]
        with opened(self.root / name) as file:
            image: Image.Image = ImageOps.exif_transpose(file)
            # Labelling tools differ on EXIF rotation; the stated size shows which was meant.
            image = to_rgb(image if image.size == size else file)
        require(
            image.size == size,
            f"{source}: says {name} is {size[0]} x {size[1]}, but it is "
            f"{image.width} x {image.height}",
        )
        require(len(shapes) <= MAX_OBJECTS, f"{source}: {name} has over {MAX_OBJECTS} objects")
        ids = np.zeros((image.height, image.width), np.int16)
        try:
            # Crowds first, so that an object labelled inside a crowd still counts.
            for label, (shape, crowd) in enumerate(sorted(shapes, key=lambda s: not s[1]), 1):
                ids[_decode(shape, image.height, image.width)] = IGNORE if crowd else label
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{source}: a segmentation of {name} is invalid ({error})") from error
        return Item(image, ids)


def _compact(segmentation: Any, where: str) -> Any:
    """Polygons as arrays, which take a quarter of the memory of lists of floats."""
    if isinstance(segmentation, dict):
        return segmentation
    try:
        return [np.array(polygon, float).reshape(-1, 2) for polygon in segmentation]
    except ValueError as error:
        raise InputError(f"{where} has a polygon that is not a list of x, y pairs") from error


def _decode(shape: Any, height: int, width: int) -> NDArray[np.bool_]:
    """pycocotools trusts its input, so sizes are checked before it allocates or writes."""
    if isinstance(shape, list):
        polygons = [polygon for polygon in shape if len(polygon) >= 3]
        if not polygons:
            return np.zeros((height, width), bool)
        if not all(np.abs(polygon).max() <= 4 * max(height, width) for polygon in polygons):
            raise ValueError("a polygon lies far outside the image")
        if sum(np.abs(np.diff(polygon, axis=0)).sum() for polygon in polygons) > 10**7:
            raise ValueError("its outline is over the limit of 10,000,000 pixels")
        shape = rle.merge(rle.frPyObjects([p.ravel().tolist() for p in polygons], height, width))
    elif list(shape["size"]) != [height, width]:
        raise ValueError(f"its size is {shape['size']}, not [{height}, {width}]")
    elif isinstance(shape["counts"], list):
        if sum(shape["counts"]) != height * width or min(shape["counts"]) < 0:
            raise ValueError("its runs do not add up to the image")
        shape = rle.frPyObjects(shape, height, width)
    return np.asarray(rle.decode(shape), bool)
