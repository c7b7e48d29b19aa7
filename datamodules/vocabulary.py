"""The colours and shapes that scenes are drawn from."""

import re

from datamodules.sample import Colour
from datamodules.utils.errors import InputError

BACKGROUND: Colour = (240, 240, 240)
COLOURS: dict[str, Colour] = {
    "red": (255, 0, 0),
    "green": (0, 255, 0),
    "blue": (0, 0, 255),
    "yellow": (255, 255, 0),
    "magenta": (255, 0, 255),
    "cyan": (0, 255, 255),
    "orange": (255, 128, 0),
    "purple": (128, 0, 255),
}
SHAPES = ("circle", "square", "triangle", "diamond", "cross")
STIMULI = ("filled", "cored", "tethered")
"""The ways in which a probing image joins a colour to a shape."""


def parse_colour(name: str, option: str = "data.colours") -> Colour:
    """Returns the RGB values of a colour's name or of '#rrggbb'. A refusal names `option`."""
    if name.lower() in COLOURS:
        return COLOURS[name.lower()]
    if re.fullmatch("#[0-9a-fA-F]{6}", name):
        red, green, blue = bytes.fromhex(name[1:])
        return red, green, blue
    raise InputError(f"{option}: {name!r} is not '#rrggbb' or one of {', '.join(COLOURS)}")
