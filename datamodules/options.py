"""The `data` section of the config."""

from dataclasses import dataclass, field
from typing import Literal

from datamodules.support.errors import require
from datamodules.vocabulary import COLOURS, SHAPES, parse_colour


@dataclass
class DataOptions:
    """Which scenes to use, and how to batch them.

    Args:
        root: Read this folder or HDF5 file, and draw nothing.
        image_size: Side of the square images, in pixels.
        fit: How a stored image of another shape becomes square.
        kind: The family of drawn scenes.
        min_objects: Fewest objects in a drawn scene.
        max_objects: Most objects in a drawn scene.
        shapes: Shapes to draw from.
        colours: Colours to draw from, by name or as '#rrggbb'.
        same_colour: Give all objects of a scene one colour.
        overlap: Let objects cover each other.
        seed: Seed of the drawn scenes. Runs that share it share a test set.
        train_scenes: Size of the drawn training set; null for an endless stream.
        val_scenes: Number of validation scenes (at most, for stored data).
        test_scenes: Size of the drawn test set. A stored one is always scored whole.
        batch_size: Scenes in one optimiser step, over all devices.
        workers: Loader processes for each device; null for none on a CPU and up to 8 on a GPU.
    """

    root: str | None = None
    image_size: int = 64
    fit: Literal["stretch", "crop"] = "stretch"
    kind: Literal["simple", "textured", "tetrominoes"] = "simple"
    min_objects: int = 2
    max_objects: int = 4
    shapes: list[str] = field(default_factory=lambda: list(SHAPES[:3]))
    colours: list[str] = field(default_factory=lambda: list(COLOURS))
    same_colour: bool = False
    overlap: bool = True
    seed: int = 0
    train_scenes: int | None = 8000
    val_scenes: int = 200
    test_scenes: int = 2000
    batch_size: int = 16
    workers: int | None = None

    def __post_init__(self) -> None:
        require(16 <= self.image_size <= 1024, "data.image_size must be from 16 to 1024")
        require(
            0 <= self.min_objects <= self.max_objects and 1 <= self.max_objects <= 64,
            f"data.min_objects ({self.min_objects}) and data.max_objects ({self.max_objects}) "
            "must be in order, with at most 64 objects and at least 1 allowed",
        )
        require(self.shapes and self.colours, "data.shapes and data.colours cannot be empty")
        for shape in self.shapes:
            require(shape in SHAPES, f"data.shapes: {shape!r} is not one of {', '.join(SHAPES)}")
        for colour in self.colours:
            parse_colour(colour)
        for name in ("train_scenes", "val_scenes", "test_scenes", "batch_size"):
            value = getattr(self, name)
            require(value is None or 1 <= value <= 10**7, f"data.{name} must be from 1 to 10^7")
        require(self.seed >= 0, "data.seed cannot be negative")
        require((self.workers or 0) >= 0, "data.workers cannot be negative")
