"""Paints a layout so that colour alone does not give the objects away.

Only +, -, x, / and floor are used: unlike sin or exp they round alike on every processor,
so a test set has the same content hash everywhere.
"""

import numpy as np
from numpy.typing import NDArray

from datamodules.sample import Colour, SceneObject
from datamodules.utils.random_streams import RandomStream

Field = NDArray[np.floating]


def textured_image(
    rng: RandomStream,
    mask: NDArray[np.int16],
    objects: tuple[SceneObject, ...],
    palette: list[Colour],
) -> NDArray[np.uint8]:
    """Paints shaded, patterned objects, a quarter of them in two colours,
    on a muted wavy gradient.
    """
    side = mask.shape[0]
    unit = side / 64
    y = np.arange(side)[:, None] / unit
    x = np.arange(side)[None, :] / unit
    near, far = (_muted(rng) for _ in range(2))
    blend = 0.5 + _ramp(rng, x - 32, y - 32) / 128
    ripple = 1 + 0.12 * (_wave(_ramp(rng, x, y) / rng.uniform(4, 12)) - 0.5)
    image = (near + (far - near) * blend[..., None]) * ripple[..., None]
    for label, item in enumerate(objects, 1):
        rows, columns = np.nonzero(mask == label)
        u = (columns - item.x - item.size / 2) / unit
        v = (rows - item.y - item.size / 2) / unit
        pattern = _pattern(rng, u, v)[:, None]
        main = np.array(item.colour)
        second = np.array(rng.choice(palette)) if rng.uniform() < 0.25 else main * 0.6
        shade = 0.8 + 0.2 * _ramp(rng, u, v) * unit / item.size
        image[rows, columns] = (main + (second - main) * pattern) * shade[:, None]
    return np.asarray(image.clip(0, 255), np.uint8)


def _muted(rng: RandomStream) -> Field:
    grey = rng.uniform(90, 210)
    return np.array([grey + rng.uniform(-30, 30) for _ in range(3)])


def _ramp(rng: RandomStream, x: Field, y: Field) -> Field:
    """Returns the distance along a random direction."""
    a = rng.uniform(-1, 1)
    return a * x + rng.choice((-1, 1)) * (1 - abs(a)) * y


def _wave(phase: Field) -> Field:
    """Returns a triangle wave of period 1, in [0, 1]."""
    return np.abs(2 * (phase - np.floor(phase)) - 1)


def _pattern(rng: RandomStream, u: Field, v: Field) -> Field:
    """Returns where the second colour shows: stripes, checks or dots."""
    period = rng.uniform(3, 6)
    kind = rng.integer(0, 2)
    if kind == 0:
        return _wave(_ramp(rng, u, v) / period).round()
    across = _wave(u / period)
    down = _wave(v / period)
    return np.abs(across.round() - down.round()) if kind == 1 else (across * down).round()
