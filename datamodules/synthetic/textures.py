"""Paints a layout so that colour alone does not give the objects away.

Only +, -, x, / and floor are used: unlike sin or exp they round alike on every processor,
so a test set has the same content hash everywhere.
"""

import numpy as np
from numpy.typing import NDArray

from datamodules.sample import Colour, SceneObject
from datamodules.utils.draws import Draws

Field = NDArray[np.floating]


def textured_image(
    draws: Draws, mask: NDArray[np.int16], objects: tuple[SceneObject, ...], palette: list[Colour]
) -> NDArray[np.uint8]:
    """Shaded, patterned objects, a quarter of them in two colours, on a muted wavy gradient."""
    side = mask.shape[0]
    unit = side / 64
    y = np.arange(side)[:, None] / unit
    x = np.arange(side)[None, :] / unit
    near, far = (_muted(draws) for _ in range(2))
    blend = 0.5 + _ramp(draws, x - 32, y - 32) / 128
    ripple = 1 + 0.12 * (_wave(_ramp(draws, x, y) / draws.uniform(4, 12)) - 0.5)
    image = (near + (far - near) * blend[..., None]) * ripple[..., None]
    for label, item in enumerate(objects, 1):
        rows, columns = np.nonzero(mask == label)
        u = (columns - item.x - item.size / 2) / unit
        v = (rows - item.y - item.size / 2) / unit
        pattern = _pattern(draws, u, v)[:, None]
        main = np.array(item.colour)
        second = np.array(draws.choice(palette)) if draws.uniform() < 0.25 else main * 0.6
        shade = 0.8 + 0.2 * _ramp(draws, u, v) * unit / item.size
        image[rows, columns] = (main + (second - main) * pattern) * shade[:, None]
    return np.asarray(image.clip(0, 255), np.uint8)


def _muted(draws: Draws) -> Field:
    grey = draws.uniform(90, 210)
    return np.array([grey + draws.uniform(-30, 30) for _ in range(3)])


def _ramp(draws: Draws, x: Field, y: Field) -> Field:
    """Distance along a random direction."""
    a = draws.uniform(-1, 1)
    return a * x + draws.choice((-1, 1)) * (1 - abs(a)) * y


def _wave(phase: Field) -> Field:
    """A triangle wave of period 1, in [0, 1]."""
    return np.abs(2 * (phase - np.floor(phase)) - 1)


def _pattern(draws: Draws, u: Field, v: Field) -> Field:
    """Where the second colour shows: stripes, checks or dots."""
    period = draws.uniform(3, 6)
    kind = draws.integer(0, 2)
    if kind == 0:
        return _wave(_ramp(draws, u, v) / period).round()
    across = _wave(u / period)
    down = _wave(v / period)
    return np.abs(across.round() - down.round()) if kind == 1 else (across * down).round()
