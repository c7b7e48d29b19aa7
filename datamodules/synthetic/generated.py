"""Scenes generated on the fly, each a pure function of (seed, split, index)."""

import zlib
from dataclasses import replace

from datamodules.options import DataOptions
from datamodules.sample import ENDLESS, Colour, Scene, SceneObject, Split
from datamodules.synthetic.outlines import outline_scene
from datamodules.synthetic.shapes import draw_mask, flat_image
from datamodules.synthetic.tetrominoes import tetromino_scene
from datamodules.synthetic.textures import textured_image
from datamodules.utils.errors import InputError
from datamodules.utils.random_streams import RandomStream
from datamodules.vocabulary import parse_colour

_ATTEMPTS = 2000
_PALETTE = 8  # random colours for each scene, so that objects share one as often as by default
_OWNERS: tuple[Split, ...] = ("train",) * 6 + ("val", "test")


class GeneratedScenes:
    """One split of a synthetic data set.

    Every possible image belongs to one split, by a checksum of its pixels, and a scene is drawn
    again until it is one of ours. So splits share no image even where few scenes are possible.
    """

    def __init__(self, options: DataOptions, split: Split) -> None:
        self.options = options
        self.split = split
        self._colours = [parse_colour(name) for name, _ in options.looks()]
        self._shapes = {parse_colour(name): shapes for name, shapes in options.looks()}

    def __len__(self) -> int:
        return int(getattr(self.options, f"{self.split}_scenes") or ENDLESS)

    def __getitem__(self, index: int) -> Scene:
        if not 0 <= index < len(self):
            raise IndexError(index)
        rng = RandomStream(self.options.seed, self.split, index)
        # Drawn once, or crowded scenes, which fail more often, would be too rare.
        count = rng.integer(self.options.min_objects, self.options.max_objects)
        # Textures are continuous and never repeat; the one empty scene cannot be kept to a split.
        exempt = self.options.kind == "textured" or count == 0
        for _ in range(_ATTEMPTS):
            scene = self._draw(rng, count)
            if scene and (exempt or _owner(scene) == self.split):
                return replace(scene, classes=tuple(item.shape for item in scene.objects))
        raise InputError(
            f"data.max_objects: cannot fit {count} separate objects into "
            f"{self.options.image_size} pixels; ask for fewer"
        )

    def _draw(self, rng: RandomStream, count: int) -> Scene | None:
        side = self.options.image_size
        palette = self._colours
        if self.options.any_colour:
            palette = [_any_colour(rng) for _ in range(_PALETTE)]
        palette = [rng.choice(palette)] if self.options.same_colour else palette
        colours = [rng.choice(palette) for _ in range(count)]
        if self.options.kind == "tetrominoes":
            return tetromino_scene(rng, colours, side)
        if self.options.kind == "outlines":
            return outline_scene(rng, colours, self.options.shapes, side)
        objects = self._place(rng, colours)
        if objects is None:
            return None
        mask = draw_mask(objects, side, side)
        if self.options.kind == "textured":
            return Scene(textured_image(rng, mask, objects, palette), mask, objects)
        return Scene(flat_image(mask, objects), mask, objects)

    def _place(self, rng: RandomStream, colours: list[Colour]) -> tuple[SceneObject, ...] | None:
        side = self.options.image_size
        placed = list[SceneObject]()
        for colour in colours:
            shape = rng.choice(self._shapes.get(colour, self.options.shapes))
            size = int(side * rng.uniform(0.15, 0.35))
            for _ in range(30):
                x = rng.integer(0, side - size)
                y = rng.integer(0, side - size)
                item = SceneObject(shape, colour, x, y, size)
                if self.options.overlap or not any(_touch(item, other) for other in placed):
                    placed.append(item)
                    break
            else:
                return None
        return tuple(placed)


def _any_colour(rng: RandomStream) -> Colour:
    return rng.integer(0, 255), rng.integer(0, 255), rng.integer(0, 255)


def _owner(scene: Scene) -> Split:
    return _OWNERS[zlib.crc32(scene.image.data) % len(_OWNERS)]


def _touch(a: SceneObject, b: SceneObject) -> bool:
    return -a.size - 1 <= a.x - b.x <= b.size + 1 and -a.size - 1 <= a.y - b.y <= b.size + 1
