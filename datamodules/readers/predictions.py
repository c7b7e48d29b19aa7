"""Reads another program's prediction for one image, as a label map."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datamodules.manifest import file_and_part
from datamodules.options import DataOptions
from datamodules.readers.images import MAX_PIXELS
from datamodules.readers.masks import is_blurred, is_soft, read_raw_mask
from datamodules.readers.outlines import Outline, lay_out, polygons
from datamodules.readers.stored import StoredData
from datamodules.utils.errors import InputError, first_line, require
from datamodules.utils.files import read_json, read_json_value

Labels = NDArray[np.integer]
_MAX_JSON_BYTES = 2**30


class Prediction(NamedTuple):
    """Where an image's prediction is, and how to read it."""

    source: str  # for messages
    read: Callable[[], Labels]
    looks_blurred: Callable[[], bool] = lambda: False


def label_map(path: Path) -> Prediction:
    """Returns the prediction that one PNG or NPY file of labels holds."""

    def looks_blurred() -> bool:
        if path.suffix.lower() != ".npy" and read_raw_mask(path).palette:  # it cannot be blurred
            return False
        labels = _read_labels(path)
        return is_blurred(labels) or is_soft(labels)

    return Prediction(str(path), partial(_read_labels, path), looks_blurred)


def mask_folder(paths: Sequence[Path]) -> Prediction:
    """Reads one black-and-white mask for each object.

    Where they overlap, the smaller lies on top.
    """

    def read() -> Labels:
        masks = []
        for path in paths:
            values = _read_labels(path)
            require(
                len(np.unique(values[values != 0])) <= 1,
                f"{path}: the mask of one object must have two values, and this one is soft or "
                "blurred; threshold it",
            )
            masks.append(values != 0)
            require(
                values.shape == masks[0].shape, f"{path}: its size is not that of {paths[0].name}"
            )
        labels = np.zeros(masks[0].shape, np.int64)
        for label, mask in enumerate(sorted(masks, key=np.count_nonzero, reverse=True), 1):
            labels[mask] = label
        return labels

    return Prediction(str(paths[0].parent), read)


def coco_results(
    path: Path, stored: StoredData | None, rows: Sequence[int]
) -> dict[int, Prediction]:
    """Reads COCO's results file. Where objects overlap, the one with the higher score lies on top.

    An image that the file does not mention has no objects, as in COCO's own evaluation.
    """
    listings = {file_and_part(stored.records[row].mask)[0] for row in rows} if stored else {""}
    require(
        all(name.lower().endswith(".json") for name in listings),
        f"--predictions: {path} names images by their ids, so data.root must have COCO annotations",
    )
    assert stored is not None
    ids = {
        (listing, str(image["file_name"])): str(image["id"])
        for listing in listings
        for image in read_json(stored.root / listing, _MAX_JSON_BYTES)["images"]
    }
    outlines = _outlines_by_image(path)
    unknown = sorted(outlines.keys() - set(ids.values()))
    require(
        not unknown, f"--predictions: {path} has image_id {unknown[:1]}, which the test set lacks"
    )

    def read(row: int) -> Labels:
        record = stored.records[row]
        listing, name = file_and_part(record.mask)
        size = stored.reader_of(row).image(record).size
        own = outlines.get(ids[listing, name.removeprefix("#")], [])
        return lay_out(own, size, DataOptions(), by_size=False)[0].astype(np.int64)

    return {row: Prediction(str(path), partial(read, row)) for row in rows}


def _outlines_by_image(path: Path) -> dict[str, list[Outline]]:
    """Returns each image's outlines, from the lowest score to the highest."""
    content: Any = read_json_value(path, _MAX_JSON_BYTES)
    by_image = defaultdict(list)
    try:
        objects = content["annotations"] if isinstance(content, dict) else content
        for number, entry in sorted(
            enumerate(objects, 1), key=lambda x: float(x[1].get("score", 1))
        ):
            where = f"{path}: object {number}"
            outline = Outline(where, polygons(entry["segmentation"], where))
            by_image[str(entry["image_id"])].append(outline)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"{path}: not a list of COCO results, each with an image_id and a segmentation "
            f"({first_line(error)})"
        ) from error
    require(by_image, f"{path}: it holds no results")
    return dict(by_image)


def _read_labels(path: Path) -> NDArray[np.integer]:
    """Reads a label map H x W.

    Any whole numbers or colours may name the segments. No code in a file is run.
    """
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
