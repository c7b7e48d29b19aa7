"""Outlines on black that may cross, like the 2Shapes set of Löwe and others (2022)."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from datamodules.sample import IGNORE, Colour, Scene, SceneObject
from datamodules.synthetic.shapes import flat_image, stamp
from datamodules.utils.random_streams import RandomStream

# In pixels of an image of 32.
_SIDE = 32
_SIZE = 13
_TRIANGLE_HEIGHT = 9
_THICKNESS = 3


@lru_cache
def _outline(shape: str, side: int) -> NDArray[np.bool_]:
    scale = side / _SIDE
    filled = stamp(shape, round(_SIZE * scale) - 1)
    if shape == "triangle":
        height = round(_TRIANGLE_HEIGHT * scale)
        filled = np.abs(np.arange(1 - height, height)) <= np.arange(height)[:, None]
    inside = ndimage.binary_erosion(filled, iterations=round(_THICKNESS * scale))
    return np.asarray(filled & ~inside)


def outline_scene(
    rng: RandomStream, colours: list[Colour], shapes: Sequence[str], side: int
) -> Scene:
    """Draws one outline for each colour. Their shapes differ as far as they can.

    No score counts a pixel where two cross.
    """
    order = rng.shuffled(shapes)
    mask = np.zeros((side, side), np.int16)
    layers = np.zeros((side, side), int)
    objects = []
    for index, colour in enumerate(colours):
        shape = order[index % len(order)]
        pixels = _outline(shape, side)
        height, width = pixels.shape
        x = rng.integer(0, side - width)
        y = rng.integer(0, side - height)
        window = np.s_[y : y + height, x : x + width]
        mask[window][pixels] = index + 1
        layers[window] += pixels
        objects.append(SceneObject(shape, colour, x, y, max(height, width) - 1))
    image = flat_image(mask, tuple(objects), background=(0, 0, 0))
    mask[layers > 1] = IGNORE
    return Scene(image, mask, tuple(objects))
