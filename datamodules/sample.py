"""What data sets yield: scenes, and pairs of images."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
SPLIT_WORDS: dict[str, Split] = {"train": "train", "training": "train", "trainval": "train"}
SPLIT_WORDS |= {"val": "val", "valid": "val", "validation": "val"}
SPLIT_WORDS |= {"test": "test", "testing": "test"}
Colour = tuple[int, int, int]
Properties = Mapping[str, str | float | Colour]
SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}  # as prose has them
ENDLESS = 2**62
"""The length of a stream of scenes."""
IGNORE = -1
"""The mask value of pixels that no segmentation score counts."""


class SceneObject(NamedTuple):
    """One synthetic object. Its box is from (x, y) to (x + size, y + size), ends included."""

    shape: str
    colour: Colour
    x: int
    y: int
    size: int

    @property
    def properties(self) -> Properties:
        return {"colour": self.colour, "shape": self.shape, "size": float(self.size)}


@dataclass(frozen=True)
class Scene:
    """Holds one image, with its true mask and its objects where those are known."""

    image: NDArray[np.uint8]  # H x W x 3
    mask: NDArray[np.int16] | None  # H x W: 0 is background, i is objects[i - 1]; or IGNORE
    objects: tuple[SceneObject, ...] = ()  # back to front; empty where attributes are unknown
    classes: tuple[str, ...] = ()  # the class of each object; empty where the data names none
    properties: tuple[Properties, ...] = ()  # of each object, where a stored set states them


class SceneSet(Protocol):
    """The scenes of one split, by their index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Scene: ...


class Pairs(NamedTuple):
    """Rows of an image pool. Pairs of one `group` share images, and are resampled together."""

    a: NDArray[np.integer]
    b: NDArray[np.integer]
    same: NDArray[np.integer]
    group: NDArray[np.integer]


def image_and_mask(item: Any) -> tuple[Any, Any]:
    """Unpacks what a user's Dataset or loader gives: an image, a pair, or a mapping."""
    if isinstance(item, Mapping):
        return item.get("image", item.get("images")), item.get("mask", item.get("masks"))
    if isinstance(item, tuple | list) and item:
        return item[0], item[1] if len(item) > 1 else None
    return item, None
