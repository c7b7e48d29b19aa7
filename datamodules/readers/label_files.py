"""Pairs test images with the label maps that another program made of them, by their names."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datamodules.discovery.files import is_image, list_files
from datamodules.discovery.names import brief, is_plain, named_split, stem
from datamodules.manifest import file_and_part
from datamodules.options import DataOptions
from datamodules.readers.images import MAX_PIXELS, crop_box, fit_labels
from datamodules.readers.masks import read_raw_mask
from datamodules.readers.stored import StoredData
from datamodules.utils.errors import InputError, first_line, require

_OUR_ENDING = "_segments"  # of what `mvba predict` writes


class LabelFiles:
    """A scene is known by its row among stored records, or by its number if it is drawn.

    A map with its image's size or proportions covers that whole image. A square one of another
    size covers what a model is shown of it.
    """

    def __init__(
        self, folder: Path, stored: StoredData | None, drawn: int, options: DataOptions
    ) -> None:
        self.stored = stored
        self.options = options
        if stored is None:
            names = {number: [str(number)] for number in range(drawn)}
        else:
            rows = stored.splits["test"].rows
            if options.frames > 1:  # a frame without a true mask is not scored
                rows = [row for row in rows if stored.records[row].masks]
            names = {row: _parts_of_name(stored, row) for row in rows}
        self.paths = _paired(folder, names)

    def as_scored(self, row: int) -> NDArray[np.integer]:
        """Cropped and sampled as the true mask is."""
        options = self.options
        labels = read_labels(self.paths[row])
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
        """The labels at the image's own size, and which of its pixels a model is shown."""
        labels = read_labels(self.paths[row])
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
            f"{self.paths[row]}: it is {width} x {height}, which is neither square nor shaped like "
            f"its image of {size[0]} x {size[1]}",
        )
        return True


def _resized(labels: NDArray[np.integer], size: tuple[int, int]) -> NDArray[np.integer]:
    values, places = np.unique(labels, return_inverse=True)
    resized = Image.fromarray(places.astype(np.int32)).resize(size, Image.Resampling.NEAREST)
    return values[np.asarray(resized)]


def read_labels(path: Path) -> NDArray[np.integer]:
    """H x W. Any whole numbers or colours may name the segments. No code in a file is run."""
    if path.suffix.lower() != ".npy":
        return read_raw_mask(path).values.astype(np.int64)
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False).squeeze()
    except (OSError, ValueError, EOFError, AttributeError) as error:
        raise InputError(f"{path}: not an array of numbers ({first_line(error)})") from error
    require(array.size <= MAX_PIXELS, f"{path}: larger than the limit of {MAX_PIXELS:,} pixels")
    require(
        array.ndim == 2 and array.size,
        f"{path}: has shape {array.shape}, and a label map is H x W; for a mask of each slot, save "
        "their argmax",
    )
    kind = array.dtype.kind
    is_whole = kind in "biu" or (kind == "f" and np.isfinite(array).all() and not (array % 1).any())
    require(is_whole, f"{path}: a label map must hold whole numbers")
    return np.array(array, np.int64)


def _parts_of_name(stored: StoredData, row: int) -> list[str]:
    """A row of an array or a Dataset is named by its numbers: 3.png, or 3/0.png in a video."""
    image = stored.records[row].image
    if file_and_part(image)[1] or stored.options.root is None:
        array, _, numbers = image.rpartition("[")
        return [*re.split(r"\.\w+:/|/", array), *numbers[:-1].split(", ")]
    return stem((stored.root.absolute() / image).as_posix()).split("/")


def _paired(folder: Path, names: dict[int, list[str]]) -> dict[int, Path]:
    """A file has the name of its image, and may lie in any of the folders that the image does."""
    by_end = defaultdict(list)
    for file in list_files(folder):
        if is_image(file) or file.lower().endswith(".npy"):
            parts = stem(file).removesuffix(_OUR_ENDING).lower().split("/")
            by_end[parts[-1].lstrip("0")].append((file, parts))

    files: dict[int, str] = {}
    missing = []
    for row, name in names.items():
        found = _best_matches([part.lower() for part in name], by_end[name[-1].lower().lstrip("0")])
        require(len(found) < 2, f"--predictions: {' and '.join(found[:2])} are of one image")
        if found:
            files[row] = found[0]
        else:
            missing.append("/".join(name[-2:]))
    require(
        not missing,
        f"--predictions: {folder} has no PNG or NPY file for {len(missing):,} of the "
        f"{len(names):,} test images: {brief(missing)}",
    )

    row_of: dict[str, int] = {}
    for row, file in files.items():
        if (other := row_of.setdefault(file, row)) != row:
            both = " and ".join("/".join(names[x][-3:]) for x in (other, row))
            raise InputError(f"--predictions: {file} could be of {both}; keep the images' folders")
    return {row: folder / file for row, file in files.items()}


def _best_matches(name: list[str], candidates: list[tuple[str, list[str]]]) -> list[str]:
    """Those that share the most folders with the image, and lie in no folder of another's."""
    own_folders = set(name[:-1])
    split = named_split(name[-2::-1])
    by_merit = defaultdict(list)
    for file, parts in candidates:
        others = [folder for folder in parts[:-1] if folder not in own_folders]
        if all(is_plain(x) and named_split([x]) in (None, split or "test") for x in others):
            is_spelled_alike = parts[-1] == name[-1]  # and not only 007 for 7
            by_merit[len(parts) - len(others), is_spelled_alike].append(file)
    return by_merit[max(by_merit)] if by_merit else []
