"""Images for probing, drawn so that no bag of features gives a binding away.

An object covers exactly the number of pixels asked for, whatever its shape, and every texture
darkens exactly half of them. Edges are not smoothed: blended pixels would count the perimeter.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from datamodules.utils.errors import require
from datamodules.utils.random_streams import RandomStream
from datamodules.vocabulary import BACKGROUND, COLOURS, SHAPES, parse_colour

TEXTURES = ("rows", "columns", "checks")
SIZES = {"small": (0.3, 0.45), "large": (0.75, 1.0)}  # shares of the largest area
POSITIONS = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}
CONCEPTS = ("colour", "shape", "size", "position", "texture")
_BOX = {1: 0.42, 2: 0.42, 3: 0.33, 4: 0.33, 5: 0.27, 6: 0.27}  # of the side, by object count


class Images(Protocol):
    """H x W x 3 images of one size, made or read on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> NDArray[np.uint8]: ...


class Look(NamedTuple):
    """One bound object."""

    colour: str
    shape: str
    texture: str = "plain"


class Placed(NamedTuple):
    """Holds an object's look, place and size."""

    look: Look
    x: int  # of its box's corner
    y: int
    box: int
    area: int
    nudge: tuple[float, float]  # a shift of under a pixel
    cord_end: tuple[int, int] = (0, 0)  # of a tethered object: the centre of its coloured square


@dataclass
class Canvas:
    """Says what probing stimuli are made of.

    Args:
        side: Side of the images, in pixels.
        colours: Colours, by name or as '#rrggbb'.
        shapes: Some of circle, square, triangle, diamond and cross.
        seed: Seed of the stimuli.
    """

    side: int = 112
    colours: Sequence[str] = field(default_factory=lambda: list(COLOURS))
    shapes: Sequence[str] = SHAPES[:3]
    seed: int = 0

    def __post_init__(self) -> None:
        require(32 <= self.side <= 1024, "image_size must be from 32 to 1024")
        for shape in self.shapes:
            require(shape in SHAPES, f"shapes: {shape!r} is not one of {', '.join(SHAPES)}")
        values = {
            "colours": [parse_colour(c, "colours") for c in self.colours],
            "shapes": self.shapes,
        }
        for name, listed in values.items():
            require(listed and len(set(listed)) == len(listed), f"{name}: list each one once")

    def box(self, objects: int) -> int:
        """Returns the side of an object's box in pixels, in a scene of this many objects."""
        return int(_BOX[objects] * self.side)

    def require_describable(self, task: str) -> None:
        """Raises unless the colours have names and there are enough to choose among, as a task with
        text needs.
        """
        require({*self.colours} <= {*COLOURS}, f"colours: {task} need colours that have names")
        has_enough = len(self.colours) >= 4 and len(self.shapes) >= 2
        require(has_enough, f"{task} need 4 colours and 2 shapes")


def place(
    rng: RandomStream, look: Look, corner: tuple[int, int], box: int, sizes: tuple[float, float]
) -> Placed:
    """Places an object in a box.

    Its area is sampled with no regard to the look, and a triangle of the largest just fits.
    """
    area = round(rng.uniform(*sizes) * (box - 2) ** 2 / 2)
    return Placed(look, *corner, box, area, (rng.uniform(-0.5, 0.5), rng.uniform(-0.5, 0.5)))


def scattered(rng: RandomStream, side: int, box: int, count: int) -> list[tuple[int, int]]:
    """Returns the corners of boxes that do not touch. One box fits all shapes, so it tells none."""
    while True:
        corners: list[tuple[int, int]] = []
        for _ in range(100):
            x = rng.integer(0, side - box)
            y = rng.integer(0, side - box)
            if all(max(abs(x - u), abs(y - v)) > box for u, v in corners):
                corners.append((x, y))
            if len(corners) == count:
                return rng.shuffled(corners)


def on_grid(
    rng: RandomStream, looks: Sequence[Look], side: int, across: int, box: int | None = None
) -> tuple[Placed, ...]:
    """Puts objects into random cells of a grid, so their size does not follow their number."""
    cell = side // across
    box = box or cell
    objects = []
    for look, number in zip(looks, rng.shuffled(range(across**2)), strict=False):
        row, column = divmod(number, across)
        x = column * cell + rng.integer(0, cell - box)
        y = row * cell + rng.integer(0, cell - box)
        objects.append(place(rng, look, (x, y), box, (0.7, 1.0)))
    return tuple(objects)


def _radius(shape: str, x: NDArray[np.floating], y: NDArray[np.floating]) -> NDArray[np.floating]:
    """Grows with the size at which the shape first covers (x, y)."""
    across = np.abs(x)
    down = np.abs(y)
    if shape == "circle":
        return x * x + y * y
    if shape == "square":
        return np.maximum(across, down)
    if shape == "triangle":
        return np.maximum(y, 2 * across - y)
    if shape == "diamond":
        return across + down
    return np.minimum(np.maximum(across, 3 * down), np.maximum(3 * across, down))


def shape_pixels(item: Placed) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    """Returns the rows and the columns that an object covers within its box."""
    steps = np.arange(item.box) - (item.box - 1) / 2
    radius = _radius(item.look.shape, steps - item.nudge[0], steps[:, None] - item.nudge[1])
    return np.divmod(np.argsort(radius, None, kind="stable")[: item.area], item.box)


def render(objects: Sequence[Placed], side: int) -> NDArray[np.uint8]:
    """Draws filled shapes on the background, as an image H x W x 3."""
    image = np.tile(np.array(BACKGROUND, np.uint8), (side, side, 1))
    for item in objects:
        rows, columns = shape_pixels(item)
        colour = np.array(parse_colour(item.look.colour), np.uint8)
        image[item.y + rows, item.x + columns] = colour
        if item.look.texture != "plain":
            band = max(1, item.box // 12)
            phase = {"rows": rows // band, "columns": columns // band}
            phase["checks"] = phase["rows"] + phase["columns"]
            dark = np.argsort(phase[item.look.texture] % 2, kind="stable")[: item.area // 2]
            image[item.y + rows[dark], item.x + columns[dark]] = colour // 2
    return image


@dataclass
class SyntheticImages:
    """Renders images of placed objects on demand."""

    side: int
    objects: list[tuple[Placed, ...]]
    draw: Callable[[Sequence[Placed], int], NDArray[np.uint8]] = render

    def __len__(self) -> int:
        return len(self.objects)

    def __getitem__(self, index: int) -> NDArray[np.uint8]:
        return self.draw(self.objects[index], self.side)


def single_objects(
    canvas: Canvas, concepts: Sequence[str], images: int
) -> tuple[SyntheticImages, dict[str, list[str]]]:
    """Returns about `images` one-object images, as many of each combination (at least 12), and
    their labels.
    """
    classes: dict[str, Sequence[str]] = {"colour": canvas.colours, "shape": canvas.shapes}
    classes |= {"size": list(SIZES), "position": list(POSITIONS), "texture": TEXTURES}
    for name in concepts:
        require(name in CONCEPTS, f"concepts: {name!r} is not one of {', '.join(CONCEPTS)}")
        require(len(classes[name]) > 1, f"concepts: {name} has only one class")
    combinations = list(itertools.product(*(classes[name] for name in concepts)))
    rounds = max(12, math.ceil(images / len(combinations)))
    box = canvas.box(1)
    objects = list[tuple[Placed, ...]]()
    room = canvas.side - box
    for index, values in enumerate(combinations * rounds):
        rng = RandomStream("single", canvas.seed, index)
        given = dict(zip(concepts, values, strict=True))
        look = Look(
            given.get("colour", rng.choice(canvas.colours)),
            given.get("shape", rng.choice(canvas.shapes)),
            given.get("texture", "plain"),
        )
        x = rng.uniform()
        y = rng.uniform()
        if "position" in given:
            right, low = POSITIONS[given["position"]]
            x = 0.6 * right + 0.4 * x
            y = 0.6 * low + 0.4 * y
        sizes = SIZES.get(given.get("size", ""), (0.5, 1.0))
        objects.append((place(rng, look, (round(x * room), round(y * room)), box, sizes),))
    labels = {
        name: [c[position] for c in combinations] * rounds for position, name in enumerate(concepts)
    }
    return SyntheticImages(canvas.side, objects), labels
