"""Pairs test images with the label maps that another program made of them, by their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datamodules.discovery.files import is_image, list_files
from datamodules.discovery.names import brief, folder_of, is_plain, named_split, stem
from datamodules.manifest import file_and_part
from datamodules.options import DataOptions
from datamodules.readers.images import crop_box, fit_labels
from datamodules.readers.masks import spread_over
from datamodules.readers.predictions import Prediction, coco_results, label_map, mask_folder
from datamodules.readers.stored import StoredData
from datamodules.utils.errors import InputError, require

_OUR_ENDING = "_segments"  # of what `mvba predict` writes


class LabelFiles:
    """A scene is known by its row among stored records, or by its number if it is synthetic.

    A map with its image's size or proportions covers that whole image. A square one of another
    size covers what a model is shown of it.
    """

    def __init__(
        self, source: Path, stored: StoredData | None, synthetic_count: int, options: DataOptions
    ) -> None:
        self.stored = stored
        self.options = options
        rows: Sequence[int] = range(synthetic_count)
        if stored:
            rows = stored.splits["test"].rows
            if options.frames > 1:  # a frame without a true mask is not scored
                rows = [row for row in rows if stored.records[row].masks]
        if source.is_dir():
            names = {row: _parts_of_name(stored, row) if stored else [str(row)] for row in rows}
            self.predictions = _paired(source, names)
        else:
            self.predictions = coco_results(source, stored, rows)
        if options.frames > 1:
            is_of_objects = any(not Path(x.source).is_file() for x in self.predictions.values())
            require(
                source.is_dir() and not is_of_objects,
                "--predictions: a video needs a label map for each frame, in which an object keeps "
                "its label",
            )
        _refuse_blurred(list(self.predictions.values()))

    def as_scored(self, row: int) -> NDArray[np.integer]:
        """Returns a prediction, cropped and sampled as the true mask is."""
        options = self.options
        labels = self.predictions[row].read()
        size = (options.image_size,) * 2
        if self.stored:
            size = self.stored.reader_of(row).image(self.stored.records[row]).size
        if self._covers_image(row, labels, size):
            at_image_size = _resized(labels, size)
            return fit_labels(at_image_size, options.true_mask_size, options.fit, options.crop)
        return fit_labels(labels, options.true_mask_size, "stretch", 1)

    def over_image(
        self, row: int, size: tuple[int, int]
    ) -> tuple[NDArray[np.integer], NDArray[np.bool_]]:
        """Returns the labels at the image's own size, and which of its pixels a model is shown."""
        labels = self.predictions[row].read()
        left, top, right, bottom = crop_box(*size, self.options.fit, self.options.crop)
        is_seen = np.zeros(size[::-1], bool)
        is_seen[top:bottom, left:right] = True
        if self._covers_image(row, labels, size):
            return _resized(labels, size), is_seen
        whole = np.zeros(size[::-1], labels.dtype)
        whole[top:bottom, left:right] = _resized(labels, (right - left, bottom - top))
        return whole, is_seen

    def _covers_image(self, row: int, labels: NDArray[np.integer], size: tuple[int, int]) -> bool:
        height, width = labels.shape
        if (width, height) == size:
            return True
        if width == height:
            return False
        has_its_proportions = abs(width * size[1] / size[0] - height) <= max(1, 0.02 * height)
        require(
            has_its_proportions,
            f"{self.predictions[row].source}: it is {width} x {height}, which is neither square "
            f"nor shaped like its image of {size[0]} x {size[1]}",
        )
        return True


def _resized(labels: NDArray[np.integer], size: tuple[int, int]) -> NDArray[np.integer]:
    values, places = np.unique(labels, return_inverse=True)
    resized = Image.fromarray(places.astype(np.int32)).resize(size, Image.Resampling.NEAREST)
    return values[np.asarray(resized)]


def _parts_of_name(stored: StoredData, row: int) -> list[str]:
    """Splits an image's name at its folders.

    A row of an array or a Dataset is named by its numbers: 3.png, or 3/0.png in a video.
    """
    image = stored.records[row].image
    if file_and_part(image)[1] or stored.options.root is None:
        array, _, numbers = image.rpartition("[")
        return [*re.split(r"\.\w+:/|/", array), *numbers[:-1].split(", ")]
    return stem((stored.root.absolute() / image).as_posix()).split("/")


def _refuse_blurred(predictions: list[Prediction]) -> None:
    """Judges a sample of them, as `mvba data` judges true masks."""
    sample = spread_over(predictions)
    blurred = [prediction.source for prediction in sample if prediction.looks_blurred()]
    require(
        len(blurred) <= len(sample) / 4,
        f"--predictions: maps such as {brief(blurred[:1])} look blurred or soft, which makes "
        "segments of their edges; take the argmax, and resize by nearest neighbour. If they are "
        "right, save them as PNGs with a palette",
    )


class _Index:
    """Finds the files or folders that may be of an image, without a look at all their namesakes."""

    def __init__(self, paths: dict[str, str]) -> None:
        """Indexes `paths`, which maps each file or folder to the name that it would have as an
        image.
        """
        parts = {path: name.lower().split("/") for path, name in paths.items()}
        uses = Counter(folder for own in parts.values() for folder in own[:-1])
        self._entries = defaultdict(list)
        for path, own in parts.items():
            # A file can only be of an image that lies in each of its distinctive folders.
            distinctive = [folder for folder in own[:-1] if not is_plain(folder)]
            rarest = min(distinctive, key=uses.__getitem__, default=None)
            self._entries[rarest, own[-1].lstrip("0")].append((path, own))

    def matches(self, name: list[str]) -> list[str]:
        name = [part.lower() for part in name]
        keys = [(folder, name[-1].lstrip("0")) for folder in {None, *name[:-1]}]
        return sorted(_best_matches(name, [x for key in keys for x in self._entries.get(key, [])]))


def _paired(folder: Path, names: dict[int, list[str]]) -> dict[int, Prediction]:
    """Finds each image's label map, or its folder of masks, by the image's name.

    It may lie in any of the folders that the image does.
    """
    listed = [x for x in list_files(folder) if is_image(x) or x.lower().endswith(".npy")]
    by_folder = defaultdict(list)
    for file in listed:
        by_folder[folder_of(file)].append(folder / file)
    of_maps = _Index({file: stem(file).removesuffix(_OUR_ENDING) for file in listed})
    of_folders = _Index(
        {name: stem(name) if is_image(name) else name for name in by_folder if name}
    )

    files: dict[int, str] = {}
    missing = []
    found_maps = {row: of_maps.matches(name) for row, name in names.items()}
    found_folders = {row: of_folders.matches(name) for row, name in names.items()}
    are_folders = sum(map(bool, found_folders.values())) > sum(map(bool, found_maps.values()))
    for row, found in (found_folders if are_folders else found_maps).items():
        require(len(found) < 2, f"--predictions: {' and '.join(found[:2])} are of one image")
        if found:
            files[row] = found[0]
        else:
            missing.append("/".join(names[row][-2:]))
    require(
        not missing,
        f"--predictions: {folder} has no PNG or NPY file, nor a folder of masks, for "
        f"{len(missing):,} of the {len(names):,} test images: {brief(missing)}",
    )

    row_of: dict[str, int] = {}
    for row, file in files.items():
        if (other := row_of.setdefault(file, row)) != row:
            both = " and ".join("/".join(names[x][-3:]) for x in (other, row))
            raise InputError(f"--predictions: {file} could be of {both}; keep the images' folders")
    if are_folders:
        return {row: mask_folder(by_folder[name]) for row, name in files.items()}
    return {row: label_map(folder / file) for row, file in files.items()}


def _best_matches(name: list[str], candidates: list[tuple[str, list[str]]]) -> list[str]:
    """Returns the files that share the most folders with the image, and lie in no folder of
    another's.
    """
    own_folders = set(name[:-1])
    split = named_split(name[-2::-1])
    by_merit = defaultdict(list)
    for file, parts in candidates:
        others = [folder for folder in parts[:-1] if folder not in own_folders]
        if all(is_plain(x) and named_split([x]) in (None, split or "test") for x in others):
            is_spelled_alike = parts[-1] == name[-1]  # and not only 007 for 7
            by_merit[len(parts) - len(others), is_spelled_alike].append(file)
    return by_merit[max(by_merit)] if by_merit else []
