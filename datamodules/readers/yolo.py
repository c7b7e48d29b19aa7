"""YOLO polygons, as Ultralytics, Roboflow and Label Studio export them.

For images/NAME.jpg, labels/NAME.txt has a line `class x y x y ...` for each object, in shares of
the upright image. An image without that file has no objects. data.yaml names the splits.
"""

import posixpath
import re
from typing import Any

import numpy as np
import yaml

from datamodules.discovery.names import folder_of, matcher, places, splits_in, stem
from datamodules.discovery.source import Source
from datamodules.discovery.split_files import SceneIndex, read_list
from datamodules.manifest import BLANK, Record
from datamodules.readers.base import Item, Reader
from datamodules.readers.masks import spread_over
from datamodules.readers.outlines import Outline, box_outline, classes_of, lay_out
from datamodules.sample import SPLIT_WORDS, SPLITS, Split
from datamodules.utils.errors import InputError, first_line, require
from datamodules.utils.files import read_text

_LABEL_LINE = re.compile(r"\s*\d[\d.eE+]*([ \t,]+-?[\d.eE+-]+){4}")
_MAX_LABEL_BYTES = 2**24
_MAX_YAML_BYTES = 2**20
_YAML_SUFFIXES = (".yaml", ".yml")


def _key(name: str) -> str:
    """Returns what an image's path and its label file's have in common."""
    return re.sub(r"(^|/)(images|labels)/", r"\1", stem(name).lower())


def _label_files(source: Source) -> dict[str, str]:
    texts = [name for name in source.files if name.lower().endswith(".txt")]
    if source.options.masks is not None:
        texts = list(filter(matcher(map(source.relative, source.options.masks)).match, texts))
    return {_key(name): name for name in texts}


class Yolo(Reader):
    """Reads YOLO polygons."""

    description = "YOLO polygons"
    takes = "images masks overlaps"

    @classmethod
    def recognises(cls, source: Source) -> bool:
        labels = _label_files(source)
        if not labels:
            return False
        paired = [labels[key] for key in map(_key, source.images) if key in labels]
        texts = (read_text(source.root / name, _MAX_LABEL_BYTES) for name in spread_over(paired))
        return any(map(_LABEL_LINE.match, texts))

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._class_names: dict[str, dict[Any, Any]] = {}  # by the file that lists them

    def records(self) -> list[Record]:
        source = self.source
        in_images = [name for name in source.images if "images" in name.lower().split("/")[:-1]]
        self._names = source.chosen("images", source.images) or in_images or source.images
        others = sorted(set(source.images) - set(self._names))
        source.leave_out(others, "not among the images", source.options.images is not None)
        labels = self._pair_labels()

        self._yaml_file, about = self._find_description()
        require(
            "kpt_shape" not in about,
            f"{self.root / self._yaml_file}: kpt_shape says that the labels are keypoints, not "
            "outlines; to use the images, set data.masks to none",
        )
        classes = self._yaml_file if "names" in about else self._find_class_list()
        splits = self._splits(about)
        records = [
            Record(name, (labels[name] or BLANK,), split or "", classes=classes)
            for name, split in splits.items()
        ]
        label_files = [file for record in records for file in self.mask_files(record)]
        source.guess("images", places(splits))
        source.guess("masks", places(label_files))
        self._require_polygons(label_files)
        return records

    def _pair_labels(self) -> dict[str, str | None]:
        files = _label_files(self.source)
        labels = {name: files.get(_key(name)) for name in self._names}
        require(any(labels.values()), f"data.masks: no image below {self.root} has a label file")
        for key in files.keys() - set(map(_key, self.source.images)):
            if re.search("(^|/)labels/", files[key].lower()) and not key.endswith("classes"):
                raise InputError(f"{self.root / files[key]}: this label file has no image")
        if unlabelled := list(labels.values()).count(None):
            self.source.warn(
                "labels", f"{unlabelled:,} images have no label file, and so no objects"
            )
        return labels

    def _near_the_top(self) -> list[str]:
        files = [name for name in self.source.files if name.count("/") <= 2]
        return sorted(files, key=lambda name: name.count("/"))

    def _find_description(self) -> tuple[str, dict[str, Any]]:
        """Returns the name and the content of data.yaml."""
        for name in self._near_the_top():
            if name.lower().endswith(_YAML_SUFFIXES) and (content := self._read_yaml(name)):
                self.source.use_as_metadata([name], "it names the classes and the splits")
                return name, content
        return "", {}

    def _find_class_list(self) -> str:
        for name in self._near_the_top():
            if name.lower().rpartition("/")[2] in ("classes.txt", "obj.names"):
                self.source.use_as_metadata([name], "it names the classes")
                return name
        return ""

    def _read_yaml(self, name: str) -> dict[str, Any]:
        try:
            content = yaml.safe_load(read_text(self.root / name, _MAX_YAML_BYTES))
        except yaml.YAMLError as error:
            raise InputError(f"{self.root / name}: not valid YAML ({first_line(error)})") from error
        if not isinstance(content, dict):
            return {}
        is_yolos = isinstance(content.get("names"), dict | list) or "train" in content
        return content if is_yolos else {}

    def _splits(self, about: dict[str, Any]) -> dict[str, Split | None]:
        """Returns the split of each image that is kept.

        Each entry of data.yaml is a folder or a list file, or a list of those.
        """
        source = self.source
        splits: dict[str, Split | None] = dict.fromkeys(self._names)
        without_images = []
        named = [key for key in about if str(key).lower() in SPLIT_WORDS and about[key]]
        for key in sorted(named, key=lambda key: SPLITS.index(SPLIT_WORDS[key.lower()])):
            split = SPLIT_WORDS[key.lower()]
            for entry in map(str, np.atleast_1d(about[key])):
                scenes = self._scenes_at(entry, str(about.get("path") or ""))
                if not scenes and source.options.images is None:
                    without_images.append((split, entry))
                for name in (self._names[index] for index in scenes):
                    if splits[name] not in (None, split):
                        text = f"{self._yaml_file} puts some images in {splits[name]} and {split}"
                        source.warn("twice", f"{text}; they are kept in {splits[name]}")
                    splits[name] = splits[name] or split

        if "train" in splits.values():
            listed = set(splits.values())
            for name, own in zip(self._names, splits_in(self._names), strict=True):
                if splits[name] is None and own not in listed:  # as a test folder that it omits
                    splits[name] = own
        unlisted = [name for name, split in splits.items() if split is None]
        for split, entry in without_images:
            text = f"{self._yaml_file} has {entry} as its {split} split, and no image is there"
            if unlisted:  # they may be the ones that it means
                source.doubt(split, f"{text}; name those images with data.{split}")
            else:
                source.warn(f"missing {split}", text)
        if "train" not in splits.values():
            return splits
        source.leave_out(unlisted, f"{self._yaml_file} puts it in no split")
        return {name: split for name, split in splits.items() if split}

    def _scenes_at(self, entry: str, base: str) -> set[int]:
        """Returns the scenes at a path of data.yaml.

        The paths may be another machine's, so their first folders are dropped until one fits.
        """
        path = posixpath.normpath(posixpath.join(base, entry).replace("\\", "/"))
        parts = self.source.relative(path).split("/")
        homes = dict.fromkeys([folder_of(self._yaml_file), ""])
        ends = ["/".join(parts[first:]) for first in range(len(parts))]
        for place in (posixpath.join(home, end) for end in ends for home in homes):
            if place.lower().endswith(".txt") and place in self.source.files:
                listing = read_list(self.source, place)
                return SceneIndex(self.source, self._names).scenes_in([listing])
            is_inside = matcher([place]).match
            if scenes := {index for index, name in enumerate(self._names) if is_inside(name)}:
                return scenes
        return set()

    def _require_polygons(self, label_files: list[str]) -> None:
        rows = [numbers for name in spread_over(label_files) for _, numbers in self._rows(name)]
        require(
            not rows or any(len(numbers) > 5 for numbers in rows),
            f"{self.root}: its labels are boxes, not polygons; to use its images, set data.masks "
            "to none",
        )

    def _classes_in(self, file: str) -> dict[Any, Any]:
        """Returns the name of each class by its number, from data.yaml or a list."""
        if file and file not in self._class_names:
            if file.lower().endswith(_YAML_SUFFIXES):
                names = self._read_yaml(file).get("names") or []
            else:
                lines = read_text(self.root / file, _MAX_YAML_BYTES).splitlines()
                names = [line.strip() for line in lines]
            self._class_names[file] = dict(names if isinstance(names, dict) else enumerate(names))
        return self._class_names.get(file, {})

    def _rows(self, name: str) -> list[tuple[str, list[float]]]:
        """Returns where each line is, for messages, and its numbers."""
        rows = []
        lines = read_text(self.root / name, _MAX_LABEL_BYTES).splitlines()
        for line_number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            where = f"{self.root / name}, line {line_number}"
            try:
                numbers = [float(text) for text in re.split(r"\s*,\s+|\s+", line.strip())]
            except ValueError:
                raise InputError(f"{where}: holds other than numbers") from None
            class_number, *coordinates = numbers
            are_pairs = len(coordinates) >= 4 and len(coordinates) % 2 == 0
            require(
                class_number % 1 == 0 and are_pairs and all(abs(x) <= 1.5 for x in coordinates),
                f"{where}: not a class and then x, y pairs from 0 to 1",
            )
            rows.append((where, numbers))
        return rows

    def read(self, record: Record) -> Item:
        image = self.image(record)
        rows = [row for file in self.mask_files(record) for row in self._rows(file)]
        outlines = []
        for where, (class_number, *coordinates) in rows:
            points = np.reshape(coordinates, (-1, 2)) * image.size
            if len(points) == 2:
                centre, size = points
                self.source.warn("boxes", f"{where} is a box, which counts in no score")
                outlines.append(box_outline(where, *(centre - size / 2), *size))
            else:
                kind = self._classes_in(record.classes).get(class_number, int(class_number))
                outlines.append(Outline(where, [points], str(kind)))
        ids, outline_of = lay_out(outlines, image.size, self.source.options)
        return Item(image, ids, classes=classes_of(outline_of))
