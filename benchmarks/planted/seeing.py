"""Reads the synthetic objects off the pixels, so that a planted model knows what is there."""

import zlib
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from datamodules.vocabulary import BACKGROUND, COLOURS, SHAPES

NAMES = list(COLOURS)
PALETTE = np.array(list(COLOURS.values()))
KINDS = SHAPES[:3]
_PACKING = np.array([1, 256, 256**2])


class Seen(NamedTuple):
    colour: int  # in NAMES
    shape: int  # in KINDS
    mask: NDArray[np.bool_]


def objects_in(image: Tensor) -> list[Seen]:
    """Returns the objects from left to right.

    An object is a connected region of one named colour.
    """
    return _objects_in((255 * image).round().byte().numpy().tobytes(), image.shape[2])


@lru_cache(2048)  # each model is shown the same images
def _objects_in(channels: bytes, width: int) -> list[Seen]:
    packed = (_PACKING @ np.frombuffer(channels, np.uint8).reshape(3, -1)).reshape(-1, width)
    by_left_edge = []
    for colour, value in enumerate(PALETTE @ _PACKING):
        if not (has_colour := packed == value).any():
            continue
        labels, _ = ndimage.label(has_colour)
        for label, box in enumerate(ndimage.find_objects(labels), 1):
            pixels = labels[box] == label
            if pixels.sum() > 4:  # an outline may leave a stray pixel
                by_left_edge.append((box[1].start, Seen(colour, _shape(pixels), labels == label)))
    return [seen for _, seen in sorted(by_left_edge, key=lambda entry: entry[0])]


def _shape(pixels: NDArray[np.bool_]) -> int:
    rows, _ = np.nonzero(pixels)
    if rows.mean() > 0.56 * (len(pixels) - 1):
        return KINDS.index("triangle")
    corners = pixels[[1, 1, -2, -2], [1, -2, 1, -2]] if min(pixels.shape) > 2 else np.ones(1)
    return KINDS.index("square" if corners.all() else "circle")


def chance(seed: int, *inputs: Tensor | str) -> np.random.Generator:
    """Returns random numbers that are always the same for the same inputs, as a real model's errors
    are.
    """
    contents = [x.encode() if isinstance(x, str) else x.numpy().tobytes() for x in inputs]
    return np.random.default_rng([seed, *map(zlib.crc32, contents)])


def noise(rng: np.random.Generator, *shape: int) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, np.float32))


def joined_looks(image: Tensor) -> list[tuple[int, int]]:
    """Returns each object's colour and shape, for filled and for cored stimuli."""
    pixels = (255 * image).round().permute(1, 2, 0).numpy()
    regions, _ = ndimage.label((pixels != BACKGROUND).any(2), np.ones((3, 3)))
    looks = []
    for number, box in enumerate(ndimage.find_objects(regions), 1):
        is_inside = regions[box] == number
        has_colour = (pixels[box][is_inside][:, None] == PALETTE).all(2).any(0)
        if is_inside.sum() > 4:  # an outline may leave a stray pixel
            looks.append((int(has_colour.argmax()), _shape(is_inside)))
    return looks
