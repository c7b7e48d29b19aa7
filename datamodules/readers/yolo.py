"""YOLO polygons: for images/NAME.jpg, labels/NAME.txt has a line `class x y x y ...` for each
object, in shares of the upright image. An image without that file has no objects.
"""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import yaml

from datamodules.discovery.names import matcher, places, stem
from datamodules.readers.base import Item, Reader, Source
from datamodules.readers.images import read_image
from datamodules.readers.masks import spread_over
from datamodules.readers.outlines import Outline, box_outline, lay_out
from datamodules.sample import SPLITS
from datamodules.utils.errors import InputError, first_line, require
from datamodules.utils.files import read_text


def _key(name: str) -> str:
    return re.sub(r"(^|/)(images|labels)/", r"\1", stem(name).lower())


def _label_files(source: Source) -> dict[str, str]:
    texts = [name for name in source.files if name.lower().endswith(".txt")]
    if (stated := source.options.masks) is None:
        return {_key(name): name for name in texts}
    texts = list(filter(matcher(map(source.relative, stated)).match, texts))
    return {_key(name): name for name in texts}


class Yolo(Reader):
    description = "YOLO polygons"
    takes = "images masks overlaps"

    @classmethod
    def recognises(cls, source: Source) -> bool:
        labels = _label_files(source)
        paired = (
            [labels[key] for key in map(_key, source.images) if key in labels] if labels else []
        )
        return any(
            re.match(r"\s*\d+(\.0*)?([ \t,]+-?[\d.e-]+){4}", read_text(source.root / name, 2**24))
            for name in spread_over(paired)
        )

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        usual = [name for name in source.images if "images" in name.lower().split("/")[:-1]]
        self.names = source.chosen("images", source.images) or usual or source.images
        source.leave_out(sorted(set(source.images) - set(self.names)), "not among the images")
        labels, keys = _label_files(source), list(map(_key, self.names))
        self._labels = [labels.get(key) for key in keys]
        require(any(self._labels), f"data.masks: no image below {self.root} has a label file")
        for key in labels.keys() - set(map(_key, source.images)):
            if re.search("(^|/)labels/", labels[key].lower()) and not key.endswith("classes"):
                raise InputError(f"{self.root / labels[key]}: this label file has no image")
        if bare := self._labels.count(None):
            source.warn("labels", f"{bare:,} images have no label file, and so no objects")
        about = self._description()
        names = about.get("names", [])
        self._classes = dict(names if isinstance(names, dict) else enumerate(names))
        folders = {
            split: matcher(re.sub(r"^(\.\./)+", "", str(x)) for x in np.atleast_1d(about[split]))
            for split in SPLITS
            if about.get(split)
        }
        self.given_splits = [
            next((split for split in folders if folders[split].match(name)), None)
            for name in self.names
        ]
        source.guess("images", places(self.names))
        source.guess("masks", places(self.annotations()))
        rows = [row for name in spread_over(list(self.annotations())) for row in self._rows(name)]
        require(
            not rows or any(len(numbers) > 5 for _, numbers in rows),
            f"{self.root}: its labels are boxes, not polygons; to use its images, set data.masks "
            "to none",
        )

    def _description(self) -> dict[str, Any]:
        for name in self.source.files:
            path = self.root / name
            if name.lower() in ("classes.txt", "labels/classes.txt"):
                return {"names": list(map(str.strip, read_text(path, 2**20).splitlines()))}
            if "/" not in name and name.lower().endswith((".yaml", ".yml")):
                try:
                    content = yaml.safe_load(read_text(path, 2**20))
                except yaml.YAMLError as error:
                    raise InputError(f"{path}: not valid YAML ({first_line(error)})") from error
                if isinstance(content, dict) and isinstance(content.get("names"), dict | list):
                    return content
        return {}

    def annotations(self) -> Iterable[str]:
        return filter(None, self._labels)

    def _rows(self, name: str) -> list[tuple[str, list[float]]]:
        rows = []
        for number, line in enumerate(read_text(self.root / name, 2**24).splitlines(), 1):
            where = f"{self.root / name}, line {number}"
            try:
                numbers = list(
                    map(float, re.split(r"\s*,\s+|\s+", line.strip()) if line.strip() else [])
                )
            except ValueError:
                raise InputError(f"{where}: holds other than numbers") from None
            require(
                not numbers
                or (
                    len(numbers) > 4
                    and len(numbers) % 2
                    and numbers[0] % 1 == 0
                    and all(abs(x) <= 1.5 for x in numbers[1:])
                ),
                f"{where}: not a class and then x, y pairs from 0 to 1",
            )
            rows += [(where, numbers)] * bool(numbers)
        return rows

    def read(self, index: int) -> Item:
        image, label, outlines = read_image(self.root / self.names[index]), self._labels[index], []
        for where, (kind, *numbers) in self._rows(label) if label else []:
            points = np.reshape(numbers, (-1, 2)) * image.size
            if len(points) == 2:  # a centre and a size
                self.source.warn("boxes", f"{where} is a box, which counts in no score")
                outlines.append(box_outline(where, *(points[0] - points[1] / 2), *points[1]))
            else:
                outlines.append(Outline(where, [points], str(self._classes.get(kind, int(kind)))))
        ids, classes = lay_out(outlines, image.size, self.source.options)
        return Item(image, ids, classes=classes)
