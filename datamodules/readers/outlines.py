"""Objects given one by one, as polygons or run lengths, laid into one mask."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as rle

from datamodules.options import DataOptions
from datamodules.readers.images import MAX_OBJECTS
from datamodules.sample import IGNORE, Properties
from datamodules.utils.errors import InputError, require

# pycocotools trips this in NumPy 2 on every mask, to no effect.
warnings.filterwarnings("ignore", "__array__ implementation", DeprecationWarning)


class Outline(NamedTuple):
    """Holds one object's shape, as an annotation gives it."""

    where: str  # for messages
    shape: Any  # a list of N x 2 polygons in pixels, or COCO's run lengths
    kind: str | None = None  # its class
    is_crowd: bool = False
    is_box: bool = False  # all that is known is a box, in which no pixel counts as background
    properties: Properties | None = None
    track: int | None = None  # its id in all frames of a video, from 1


class _Layer(NamedTuple):
    pixels: NDArray[np.intp]  # numbered row by row
    outline: Outline

    def largest_first(self) -> tuple[int, bytes, str]:
        """Ties are broken by content, so that the order of a file's lines changes nothing."""
        return -len(self.pixels), self.pixels.tobytes(), self.outline.kind or ""


def polygons(segmentation: Any, where: str) -> Any:
    """Converts polygons to arrays, which take a quarter of the memory of lists of floats."""
    if isinstance(segmentation, dict):
        return segmentation
    try:
        parts = [segmentation] if np.isscalar(segmentation[0]) else segmentation
        return [np.array(polygon, float).reshape(-1, 2) for polygon in parts]
    except (ValueError, TypeError) as error:
        raise InputError(f"{where} has a polygon that is not a list of x, y pairs") from error


def box_outline(where: str, left: float, top: float, width: float, height: float) -> Outline:
    """Returns the outline of an object of which only a box is known."""
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * (width, height) + (left, top)
    return Outline(where, [corners.astype(float)], is_box=True)


def lay_out(
    outlines: Sequence[Outline], size: tuple[int, int], options: DataOptions, by_size: bool = True
) -> tuple[NDArray[np.int16], dict[int, Outline]]:
    """Returns the ids, and the outline of each. Larger objects lie below, or else earlier ones."""
    if len(outlines) > MAX_OBJECTS:
        raise InputError(f"{outlines[0].where}: its image has over {MAX_OBJECTS} objects")
    width, height = size
    layers = [_Layer(np.flatnonzero(_decode(x, height, width)), x) for x in outlines]
    if by_size:
        layers.sort(key=_Layer.largest_first)

    def is_void(outline: Outline) -> bool:
        return outline.is_box or (outline.is_crowd and options.crowds == "ignore")

    layers.sort(key=lambda layer: not is_void(layer.outline))  # void ones go to the bottom
    ids = np.zeros(width * height, np.int16)
    shared = np.zeros(len(ids), bool)
    outline_of = {}
    for place, (pixels, outline) in enumerate(layers, 1):
        label = outline.track or place
        shared[pixels] |= ids[pixels] > 0
        ids[pixels] = IGNORE if is_void(outline) else label
        outline_of[label] = outline
    ids[shared & (options.overlaps == "ignore")] = IGNORE
    return ids.reshape(height, width), outline_of


def classes_of(outline_of: dict[int, Outline]) -> dict[int, str]:
    """Returns the class of each labelled object that has one."""
    return {label: x.kind for label, x in outline_of.items() if x.kind is not None}


def _decode(outline: Outline, height: int, width: int) -> NDArray[np.bool_]:
    try:
        if isinstance(outline.shape, list):
            return _filled(outline.shape, height, width)
        if list(outline.shape["size"]) != [height, width]:
            raise ValueError(f"its size is {outline.shape['size']}, not [{height}, {width}]")
        counts = outline.shape["counts"]
        runs = counts if isinstance(counts, list) else _runs(counts)
        if sum(runs) != height * width or min(runs) < 0:
            raise ValueError("its runs do not add up to the image; is it cut short?")
        is_object = np.arange(len(runs)) % 2 == 1  # runs alternate, from the background on
        return np.repeat(is_object, runs).reshape(width, height).T  # column by column
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{outline.where} is invalid ({error})") from error


def _filled(shape: list[NDArray[np.floating]], height: int, width: int) -> NDArray[np.bool_]:
    """Fills polygons.

    pycocotools trusts its input, so sizes are checked before it allocates or writes.
    """
    if not (parts := [polygon for polygon in shape if len(polygon) >= 3]):
        return np.zeros((height, width), bool)
    if not all(np.abs(polygon).max() <= 4 * max(height, width) for polygon in parts):
        raise ValueError("a polygon lies far outside the image")
    if sum(np.abs(np.diff(polygon, axis=0)).sum() for polygon in parts) > 10**7:
        raise ValueError("its outline is over the limit of 10,000,000 pixels")
    merged = rle.merge(rle.frPyObjects([p.ravel().tolist() for p in parts], height, width))
    return np.asarray(rle.decode(merged), bool)


def _runs(text: str) -> list[int]:
    """Decodes COCO's compressed run lengths. pycocotools would fill a short one with stale memory.

    Each is 5 bits a letter, lowest first; from the fourth on, less the run two before it.
    """
    runs = list[int]()
    value = 0
    shift = 0
    for letter in text:
        code = ord(letter) - 48
        require(0 <= code < 64 and shift < 60, f"{letter!r} has no place in run lengths")
        value |= (code & 31) << shift
        shift += 5
        if code < 32:  # the sixth bit would say that more letters follow
            value -= (code >= 16) << shift  # the last letter's fifth bit is the sign
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    require(not shift, "its run lengths are cut short")
    return runs
