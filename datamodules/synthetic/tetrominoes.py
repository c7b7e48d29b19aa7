"""Scenes like the Tetrominoes benchmark: bevelled pieces on black that touch but never overlap."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from datamodules.sample import Colour, Scene, SceneObject
from datamodules.synthetic.shapes import flat_image, paint
from datamodules.utils.random_streams import RandomStream

_PIECES = {
    "I": ["####"],
    "O": ["##", "##"],
    "T": ["###", ".#."],
    "S": [".##", "##."],
    "Z": ["##.", ".##"],
    "L": ["###", "#.."],
    "J": ["###", "..#"],
}


@lru_cache
def _brightness(name: str, turns: int, cell: int) -> NDArray[np.floating]:
    """Returns the piece's pixels, 0 outside it."""
    bevel = np.full((cell, cell), 0.85)
    bevel[0] = 1.0
    bevel[:, 0] = 1.0
    bevel[-1] = 0.55
    bevel[:, -1] = 0.55
    cells = np.array([[mark == "#" for mark in row] for row in _PIECES[name]], float)
    return np.kron(np.rot90(cells, turns), bevel)


def tetromino_scene(rng: RandomStream, colours: list[Colour], side: int) -> Scene | None:
    """Draws one piece for each colour, or returns None if they did not fit."""
    mask = np.zeros((side, side), np.int16)
    light = np.zeros((side, side))
    objects = []
    for label, colour in enumerate(colours, 1):
        name = rng.choice(list(_PIECES))
        piece = _brightness(name, rng.integer(0, 3), side // 7)
        height, width = piece.shape
        for _ in range(30):
            x = rng.integer(0, side - width)
            y = rng.integer(0, side - height)
            if not mask[y : y + height, x : x + width][piece > 0].any():
                break
        else:
            return None
        paint(mask, piece > 0, x, y, label)
        light[y : y + height, x : x + width] += piece
        objects.append(SceneObject(name, colour, x, y, max(height, width) - 1))
    image = flat_image(mask, tuple(objects)) * light[..., None]
    return Scene(image.astype(np.uint8), mask, tuple(objects))
