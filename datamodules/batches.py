"""Scenes as batches of tensors."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from datamodules.sample import Scene, SceneSet

FILLER = -1
"""The position of a scene that is there only to give a rank something to do. No score counts it."""
_KEPT_BYTES = 256 * 2**20


def as_floats(pixels: Tensor) -> Tensor:
    """B x H x W x 3, uint8 -> B x 3 x H x W, float in [0, 1]."""
    return pixels.permute(0, 3, 1, 2) / 255


class Batch(NamedTuple):
    position: Tensor  # B: each scene's index in its split
    pixels: Tensor  # B x H x W x 3, uint8: a quarter of the bytes of floats on the way to a GPU
    masks: Tensor | None  # B x H x W, int16

    @property
    def images(self) -> Tensor:
        return as_floats(self.pixels)


class Numbered(Dataset[tuple[int, Scene]]):
    """Scenes with their positions. A split that is small enough is kept in memory once read."""

    def __init__(self, scenes: SceneSet, side: int) -> None:
        self.scenes = scenes
        self._fits = len(scenes) * side * side * 5 <= _KEPT_BYTES
        self._kept: dict[int, Scene] = {}

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, position: int) -> tuple[int, Scene]:
        scene = self._kept.get(position) or self.scenes[0 if position == FILLER else position]
        if self._fits:
            self._kept[position] = scene
        return position, scene


class Batched(Dataset[Batch]):
    """Indexed by a whole batch's positions, so that a sampler decides what a batch holds.

    A number stands for that batch of `size` scenes in their own order, as `overfit_batches` asks.
    """

    def __init__(self, scenes: Numbered, size: int = 1) -> None:
        self.scenes, self.size = scenes, size

    def __len__(self) -> int:
        return -(-len(self.scenes) // self.size)

    def __getitem__(self, positions: Iterable[int] | int) -> Batch:
        if isinstance(positions, int):
            positions = range(len(self.scenes))[positions * self.size :][: self.size]
        return collate([self.scenes[position] for position in positions])


def collate(items: Sequence[tuple[int, Scene]]) -> Batch:
    masks = [scene.mask for _, scene in items if scene.mask is not None]
    return Batch(
        torch.tensor([position for position, _ in items]),
        torch.from_numpy(np.stack([scene.image for _, scene in items])),
        torch.from_numpy(np.stack(masks)) if masks else None,
    )
