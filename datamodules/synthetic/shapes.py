"""Each shape's pixels."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from datamodules.sample import Colour, SceneObject
from datamodules.utils.errors import InputError
from datamodules.vocabulary import BACKGROUND, SHAPES


@lru_cache(maxsize=4096)
def stamp(shape: str, size: int) -> NDArray[np.bool_]:
    """Returns the shape in a box of size + 1 pixels, drawn by Pillow as the published set was."""
    canvas = Image.new("1", (size + 1, size + 1))
    draw = ImageDraw.Draw(canvas)
    half = size // 2
    third = (size + 1) // 3
    if shape == "circle":
        draw.ellipse((0, 0, size, size), fill=1)
    elif shape == "square":
        draw.rectangle((0, 0, size, size), fill=1)
    elif shape == "triangle":
        draw.polygon([(half, 0), (0, size), (size, size)], fill=1)
    elif shape == "diamond":
        draw.polygon([(half, 0), (0, half), (half, size), (size, half)], fill=1)
    elif shape == "cross":
        draw.rectangle((third, 0, size - third, size), fill=1)
        draw.rectangle((0, third, size, size - third), fill=1)
    else:
        raise InputError(f"unknown shape {shape!r}; the shapes are {', '.join(SHAPES)}")
    return np.asarray(canvas.convert("L")) > 0


def paint(mask: NDArray[np.int16], pixels: NDArray[np.bool_], x: int, y: int, label: int) -> None:
    """Sets `label` under `pixels` placed at (x, y), cut off at the image's edge."""
    window = mask[y : y + pixels.shape[0], x : x + pixels.shape[1]]
    window[pixels[: window.shape[0], : window.shape[1]]] = label


def draw_mask(objects: tuple[SceneObject, ...], height: int, width: int) -> NDArray[np.int16]:
    """Paints the objects from back to front, and returns the number of each pixel's object."""
    mask = np.zeros((height, width), np.int16)
    for label, item in enumerate(objects, 1):
        paint(mask, stamp(item.shape, item.size), item.x, item.y, label)
    return mask


def flat_image(
    mask: NDArray[np.int16], objects: tuple[SceneObject, ...], background: Colour = BACKGROUND
) -> NDArray[np.uint8]:
    """Colours each pixel of a mask as its object, or as the background."""
    palette = np.array([background, *(item.colour for item in objects)], np.uint8)
    return palette.take(mask, axis=0)
