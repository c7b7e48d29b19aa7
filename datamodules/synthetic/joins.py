"""The three ways in which a probing image joins a colour to a shape.

In `filled`, the colour touches the shape's edge, so a count of small blocks of pixels reads their
pairing. In `cored` and `tethered`, a colour is a square that touches only grey. Exchanging two
colours then changes no such count, and a model must relate parts that lie apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import ndimage

from datamodules.synthetic.stimuli import (
    Canvas,
    Look,
    Placed,
    SyntheticImages,
    place,
    render,
    scattered,
    shape_pixels,
)
from datamodules.utils.errors import require
from datamodules.utils.random_streams import RandomStream
from datamodules.vocabulary import BACKGROUND, parse_colour

GREY = "#808080"
# In pixels of an image of 112.
_SIDE = 112
_CORE = 8
_TETHERED_SQUARE = 14
_CORD = 4
_MOST_GAP = 8  # between the middle of the image and a tethered object's box


class Spot(NamedTuple):
    """Where an object will be drawn."""

    corner: tuple[int, int]
    cord_end: tuple[int, int] = (0, 0)


@dataclass
class Filled:
    """Shapes that are filled with their colour, as in the paper.

    Args:
        canvas: The images' size, colours and shapes.
        room_for: Objects are small enough for this many.
    """

    canvas: Canvas
    room_for: int
    sizes = (0.5, 1.0)  # shares of the largest area

    @property
    def box(self) -> int:
        """The side of the box that holds one shape."""
        return self.canvas.box(self.room_for)

    def layout(self, rng: RandomStream, count: int) -> list[Spot]:
        """Chooses the places of `count` objects."""
        return list(map(Spot, scattered(rng, self.canvas.side, self.box, count)))

    def placed(
        self, rng: RandomStream, looks: Sequence[Look], spots: list[Spot]
    ) -> tuple[Placed, ...]:
        """Puts each object on its spot, with an area that is drawn afresh."""
        return tuple(
            place(rng, look, spot.corner, self.box, self.sizes)._replace(cord_end=spot.cord_end)
            for look, spot in zip(looks, spots, strict=True)
        )

    def images(self) -> SyntheticImages:
        """Returns an empty set of images that are drawn in this way."""
        return SyntheticImages(self.canvas.side, [], self.draw)

    def draw(self, objects: Sequence[Placed], side: int) -> NDArray[np.uint8]:
        """Draws one image, H x W x 3."""
        return render(objects, side)


class Cored(Filled):
    """Grey shapes, each with a coloured square inside that touches no edge."""

    sizes = (0.7, 1.0)

    def __init__(self, canvas: Canvas, room_for: int) -> None:
        super().__init__(canvas, room_for)
        smallest = round(0.9 * self.sizes[0] * (self.box - 2) ** 2 / 2)  # with some to spare
        nudges = [(x, y) for x in (-0.5, 0.0, 0.5) for y in (-0.5, 0.0, 0.5)]
        room = min(
            _largest_square(Placed(Look(GREY, shape), 0, 0, self.box, smallest, nudge))[0]
            for shape in canvas.shapes
            for nudge in nudges
        )
        self.core = min(round(_CORE * canvas.side / _SIDE), room - 2)
        require(self.core >= 2, "stimuli: cored needs a larger image_size, or fewer objects")

    def draw(self, objects: Sequence[Placed], side: int) -> NDArray[np.uint8]:
        """Draws one image, H x W x 3."""
        image = render(list(map(_in_grey, objects)), side)
        for item in objects:
            room, top, left = _largest_square(item)
            y = item.y + top + (room - self.core) // 2
            x = item.x + left + (room - self.core) // 2
            image[y : y + self.core, x : x + self.core] = parse_colour(item.look.colour)
        return image


class Tethered(Filled):
    """Two grey shapes, each tied by a straight grey cord to a coloured square in a grey frame.

    The shapes lie on one diagonal and the squares on the other, so nearness says nothing.
    """

    sizes = (0.7, 1.0)

    @property
    def box(self) -> int:
        """The side of the box that holds one shape."""
        return self.canvas.box(3)

    def layout(self, rng: RandomStream, count: int) -> list[Spot]:
        """Chooses the places of two objects."""
        middle = self.canvas.side // 2
        most_gap = max(1, round(_MOST_GAP * self.canvas.side / _SIDE))

        def start(is_second_half: int) -> int:
            gap = rng.integer(1, most_gap)
            return middle + gap if is_second_half else middle - gap - self.box

        def corner_in(column: int, row: int) -> tuple[int, int]:
            return start(column), start(row)

        is_rising = rng.integer(0, 1)
        quarters = [(0, is_rising), (1, 1 - is_rising)]
        shapes = [corner_in(column, row) for column, row in quarters]
        squares = rng.shuffled([corner_in(column, 1 - row) for column, row in quarters])
        ends = [(x + self.box // 2, y + self.box // 2) for x, y in squares]
        return rng.shuffled(list(map(Spot, shapes, ends)))

    def draw(self, objects: Sequence[Placed], side: int) -> NDArray[np.uint8]:
        """Draws one image, H x W x 3."""
        picture = Image.new("RGB", (side, side), BACKGROUND)
        pen = ImageDraw.Draw(picture)
        cord = max(1, round(_CORD * side / _SIDE))
        reach = round(_TETHERED_SQUARE * side / _SIDE / 2)
        frame = max(1, cord // 2)
        for item in objects:
            x, y = item.cord_end
            pen.line([(item.x + item.box // 2, item.y + item.box // 2), (x, y)], GREY, cord)
            for half, colour in (reach + frame, GREY), (reach, parse_colour(item.look.colour)):
                pen.rectangle([x - half, y - half, x + half - 1, y + half - 1], colour)
        shapes = render(list(map(_in_grey, objects)), side)
        return np.where(shapes != np.array(BACKGROUND), shapes, np.asarray(picture))


def joined_as(stimuli: str, canvas: Canvas, room_for: int) -> Filled:
    """Returns what lays out and draws the stimuli of this name, with room for so many objects."""
    kinds = {"filled": Filled, "cored": Cored, "tethered": Tethered}
    require(stimuli in kinds, f"stimuli: {stimuli!r} is not one of {', '.join(kinds)}")
    require(stimuli != "tethered" or room_for == 2, "stimuli: tethered has just two objects")
    has_grey = parse_colour(GREY) in map(parse_colour, canvas.colours)
    require(stimuli == "filled" or not has_grey, f"colours: {GREY} is the grey of {stimuli} shapes")
    return kinds[stimuli](canvas, room_for)


def _in_grey(item: Placed) -> Placed:
    return item._replace(look=item.look._replace(colour=GREY))


def _largest_square(item: Placed) -> tuple[int, int, int]:
    """Returns the side, the top and the left of a largest square of odd side inside a shape."""
    is_inside = np.zeros((item.box + 2, item.box + 2), bool)
    rows, columns = shape_pixels(item)
    is_inside[rows + 1, columns + 1] = True
    depths = ndimage.distance_transform_cdt(is_inside, "chessboard")[1:-1, 1:-1]
    depth = int(depths.max())
    deepest = np.argwhere(depths == depth)
    row, column = deepest[len(deepest) // 2].tolist()
    return 2 * depth - 1, row - depth + 1, column - depth + 1
