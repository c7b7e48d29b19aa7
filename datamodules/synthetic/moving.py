"""Synthetic clips: objects move, pass behind each other and come back."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from datamodules.options import SYNTHETIC_FRAMES, DataOptions
from datamodules.sample import ENDLESS, Scene, SceneObject, Split
from datamodules.synthetic.shapes import draw_mask, flat_image
from datamodules.utils.random_streams import RandomStream
from datamodules.vocabulary import parse_colour

_COLOURS = 3  # in a clip, so that colour alone does not tell its objects apart
_SPEEDS = 0.015, 0.04  # of the image's side, in a frame


class _Motion(NamedTuple):
    """An object's box is at `anchor` in the frame `time`, and bounces off the image's edges."""

    look: SceneObject
    anchor: tuple[float, float]
    velocity: tuple[float, float]
    time: int

    def at(self, frame: int, side: int) -> SceneObject:
        room = side - 1 - self.look.size
        straight = np.add(self.anchor, np.multiply(self.velocity, frame - self.time))
        x, y = np.rint(room - np.abs(straight % (2 * room) - room)).astype(int).tolist()
        return self.look._replace(x=x, y=y)


def moving_scenes(
    options: DataOptions, split: Split, index: int, frames: Iterable[int] = range(SYNTHETIC_FRAMES)
) -> Iterator[Scene]:
    """Yields the frames of a synthetic clip.

    A clip is a pure function of the seed, the split and its index. An object keeps its label.

    The first object is small and at the back. Midway through, it meets the last, which is large
    and in front, and which usually hides it wholly.
    """
    rng = RandomStream("clip", options.seed, split, index)
    side = options.image_size
    count = rng.integer(options.min_objects, options.max_objects)
    palette = rng.shuffled(options.colours)[: 1 if options.same_colour else _COLOURS]
    meeting_time = rng.integer(SYNTHETIC_FRAMES // 3, 2 * SYNTHETIC_FRAMES // 3)
    meeting_place = [side * rng.uniform(0.3, 0.7) for _ in range(2)]
    motions = []
    for number in range(count):
        sizes = {0: (0.15, 0.18), count - 1: (0.3, 0.35)}.get(number, (0.15, 0.35))
        size = int(side * rng.uniform(*sizes))
        look = SceneObject(
            rng.choice(options.shapes), parse_colour(rng.choice(palette)), 0, 0, size
        )
        speed = side * rng.uniform(*_SPEEDS)
        angle = rng.uniform(0, 2 * np.pi)
        if number in (0, count - 1):
            x, y = (centre - size / 2 for centre in meeting_place)
        else:
            x, y = (rng.uniform(0, side - size) for _ in range(2))
        velocity = speed * np.cos(angle), speed * np.sin(angle)
        motions.append(_Motion(look, (x, y), velocity, meeting_time))
    for frame in frames:
        objects = tuple(motion.at(frame, side) for motion in motions)
        mask = draw_mask(objects, side, side)
        classes = tuple(item.shape for item in objects)
        yield Scene(flat_image(mask, objects), mask, objects, classes)


@dataclass
class MovingScenes:
    """One split of synthetic clips, as scenes.

    The training split holds `data.frames` frames of each clip, one after another, from a random
    moment on. The other splits hold the first frame of each clip.
    """

    options: DataOptions
    split: Split

    def __len__(self) -> int:
        return int(getattr(self.options, f"{self.split}_scenes") or ENDLESS)

    def __getitem__(self, index: int) -> Scene:
        if not 0 <= index < len(self):
            raise IndexError(index)
        if self.split != "train":
            return next(moving_scenes(self.options, self.split, index))
        clip, offset = divmod(index, self.options.frames)
        rng = RandomStream("first frame", self.options.seed, clip)
        first = rng.integer(0, SYNTHETIC_FRAMES - self.options.frames)
        return next(moving_scenes(self.options, "train", clip, [first + offset]))
