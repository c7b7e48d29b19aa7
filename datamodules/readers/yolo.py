"""YOLO polygons, as Ultralytics, Roboflow and Label Studio export them.

For images/NAME.jpg, labels/NAME.txt has a line `class x y x y ...` for each object, in shares of
the upright image. An image without that file has no objects. data.yaml names the splits.
"""

import posixpath
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import yaml

from datamodules.discovery.names import SPLIT_WORDS, folder_of, matcher, places, splits_in, stem
from datamodules.discovery.source import Source
from datamodules.discovery.split_files import SceneIndex, read_list
from datamodules.readers.base import Item, Reader
from datamodules.readers.images import read_image
from datamodules.readers.masks import spread_over
from datamodules.readers.outlines import Outline, box_outline, classes_of, lay_out
from datamodules.sample import SPLITS, Split
from datamodules.utils.errors import InputError, first_line, require
from datamodules.utils.files import read_text

_LABEL_LINE = re.compile(r"\s*\d+(\.0*)?([ \t,]+-?[\d.e-]+){4}")
_MAX_LABEL_BYTES = 2**24
_MAX_YAML_BYTES = 2**20


def _key(name: str) -> str:
    """What an image's path and its label file's have in common."""
    return re.sub(r"(^|/)(images|labels)/", r"\1", stem(name).lower())


def _label_files(source: Source) -> dict[str, str]:
    texts = [name for name in source.files if name.lower().endswith(".txt")]
    if source.options.masks is not None:
        texts = list(filter(matcher(map(source.relative, source.options.masks)).match, texts))
    return {_key(name): name for name in texts}


class Yolo(Reader):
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
        in_images = [name for name in source.images if "images" in name.lower().split("/")[:-1]]
        self.names = source.chosen("images", source.images) or in_images or source.images
        others = sorted(set(source.images) - set(self.names))
        source.leave_out(others, "not among the images", source.options.images is not None)
        self._labels = self._pair_labels()

        self._yaml_file, about = self._read_description()
        require(
            "kpt_shape" not in about,
            f"{self.root / self._yaml_file}: kpt_shape says that the labels are keypoints, not "
            "outlines; to use the images, set data.masks to none",
        )
        names = about.get("names") or []
        self._classes = dict(names if isinstance(names, dict) else enumerate(names))
        self.given_splits = self._splits(about) if source.has_newest_rules else self._older(about)
        source.guess("images", places(self.names))
        source.guess("masks", places(self.annotations()))
        self._require_polygons()

    def _pair_labels(self) -> list[str | None]:
        files = _label_files(self.source)
        labels = [files.get(_key(name)) for name in self.names]
        require(any(labels), f"data.masks: no image below {self.root} has a label file")
        for key in files.keys() - set(map(_key, self.source.images)):
            if re.search("(^|/)labels/", files[key].lower()) and not key.endswith("classes"):
                raise InputError(f"{self.root / files[key]}: this label file has no image")
        if unlabelled := labels.count(None):
            self.source.warn(
                "labels", f"{unlabelled:,} images have no label file, and so no objects"
            )
        return labels

    def _read_description(self) -> tuple[str, dict[str, Any]]:
        """Returns the name and the content of data.yaml, with the classes of classes.txt."""
        source = self.source
        about: dict[str, Any] = {}
        for name in sorted(source.files, key=lambda name: name.count("/")):
            file = name.lower().rpartition("/")[2]
            if name.count("/") > (2 if source.has_newest_rules else file == "classes.txt"):
                break
            if file in ("classes.txt", "obj.names") and "names" not in about:
                lines = read_text(self.root / name, _MAX_YAML_BYTES).splitlines()
                about["names"] = [line.strip() for line in lines]
                source.use_as_metadata([name], "it names the classes")
        for name in sorted(source.files, key=lambda name: name.count("/")):
            if name.count("/") > (2 if source.has_newest_rules else 0):
                break
            if about and not source.has_newest_rules and name.lower() > "classes.txt":
                break  # the older rules read only the first of the two files
            if name.lower().endswith((".yaml", ".yml")) and (content := self._read_yaml(name)):
                source.use_as_metadata([name], "it names the classes and the splits")
                return name, about | content
        return "", about

    def _read_yaml(self, name: str) -> dict[str, Any]:
        try:
            content = yaml.safe_load(read_text(self.root / name, _MAX_YAML_BYTES))
        except yaml.YAMLError as error:
            raise InputError(f"{self.root / name}: not valid YAML ({first_line(error)})") from error
        if not isinstance(content, dict):
            return {}
        if isinstance(content.get("names"), dict | list):
            return content
        return content if self.source.has_newest_rules and "train" in content else {}

    def _splits(self, about: dict[str, Any]) -> list[Split | None]:
        """Each entry of data.yaml is a folder or a list file, or a list of those."""
        splits: list[Split | None] = [None] * len(self.names)
        named = [key for key in about if str(key).lower() in SPLIT_WORDS and about[key]]
        for key in sorted(named, key=lambda key: SPLITS.index(SPLIT_WORDS[key.lower()])):
            split = SPLIT_WORDS[key.lower()]
            for entry in map(str, np.atleast_1d(about[key])):
                for index in self._scenes_at(entry, str(about.get("path") or ""), split):
                    if splits[index] not in (None, split):
                        text = f"{self._yaml_file} puts some images in {splits[index]} and {split}"
                        self.source.warn("twice", f"{text}; they are kept in {splits[index]}")
                    splits[index] = splits[index] or split
        if "train" not in splits:
            return splits
        listed = set(splits)
        for index, own in enumerate(splits_in(self.names)):
            if splits[index] is None and own not in listed:  # as a test folder that it omits
                splits[index] = own
        unlisted = [name for name, split in zip(self.names, splits, strict=True) if split is None]
        self.source.leave_out(unlisted, f"{self._yaml_file} puts it in no split")
        kept = [index for index, split in enumerate(splits) if split]
        self.names = [self.names[index] for index in kept]
        self._labels = [self._labels[index] for index in kept]
        return [splits[index] for index in kept]

    def _scenes_at(self, entry: str, base: str, split: Split) -> set[int]:
        """The paths may be another machine's, so their first folders are dropped until one fits."""
        path = posixpath.normpath(posixpath.join(base, entry).replace("\\", "/"))
        parts = self.source.relative(path).split("/")
        homes = dict.fromkeys([folder_of(self._yaml_file), ""])
        ends = ["/".join(parts[first:]) for first in range(len(parts))]
        for place in (posixpath.join(home, end) for end in ends for home in homes):
            if place.lower().endswith(".txt") and place in self.source.files:
                listing = read_list(self.source, place)
                return SceneIndex(self.source, self.names).scenes_in([listing])
            is_inside = matcher([place]).match
            if scenes := {index for index, name in enumerate(self.names) if is_inside(name)}:
                return scenes
        if self.source.options.images is None:
            text = f"{self._yaml_file} has {entry} as its {split} split, and no image is there"
            self.source.warn(f"missing {split}", text)
        return set()

    def _older(self, about: dict[str, Any]) -> list[Split | None]:
        """The rules of mvba 0.2 took only folders below the root."""
        folders = {
            split: matcher(re.sub(r"^(\.\./)+", "", str(x)) for x in np.atleast_1d(about[split]))
            for split in SPLITS
            if about.get(split)
        }
        return [next((x for x in folders if folders[x].match(name)), None) for name in self.names]

    def _require_polygons(self) -> None:
        sample = spread_over(list(self.annotations()))
        rows = [numbers for name in sample for _, numbers in self._rows(name)]
        require(
            not rows or any(len(numbers) > 5 for numbers in rows),
            f"{self.root}: its labels are boxes, not polygons; to use its images, set data.masks "
            "to none",
        )

    def annotations(self) -> Iterable[str]:
        return filter(None, self._labels)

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

    def read(self, index: int) -> Item:
        image = read_image(self.root / self.names[index])
        label_file = self._labels[index]
        outlines = []
        for where, (class_number, *coordinates) in self._rows(label_file) if label_file else []:
            points = np.reshape(coordinates, (-1, 2)) * image.size
            if len(points) == 2:
                centre, size = points
                self.source.warn("boxes", f"{where} is a box, which counts in no score")
                outlines.append(box_outline(where, *(centre - size / 2), *size))
            else:
                kind = self._classes.get(class_number, int(class_number))
                outlines.append(Outline(where, [points], str(kind)))
        ids, outline_of = lay_out(outlines, image.size, self.source.options)
        return Item(image, ids, classes=classes_of(outline_of))
