"""Scenes as batches of tensors."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from datamodules.sample import Scene, SceneSet

FILLER = -1
"""The position of a scene that is there only to give a rank something to do. No score counts it."""
_KEPT_BYTES = 2**30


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
    """Scenes with their positions."""

    def __init__(self, scenes: SceneSet) -> None:
        self.scenes = scenes

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, position: int) -> tuple[int, Scene]:
        return position, self.scenes[0 if position == FILLER else position]


class Shelf:
    """A split's batches. A split that is small enough is read once, and kept in one block."""

    def __init__(self, scenes: SceneSet, side: int, mask_side: int) -> None:
        self.scenes = scenes
        self.fits = len(scenes) * (3 * side**2 + 2 * mask_side**2) <= _KEPT_BYTES
        count = len(scenes) * self.fits
        self._pixels = np.empty((count, side, side, 3), np.uint8)
        self._masks = np.empty((count, mask_side, mask_side), np.int16)
        self._is_read, self._has_masks = np.zeros(count, bool), False
        self._resident: Tensor | None = None
        self._classes: dict[int, tuple[str, ...]] = {}

    def take(self, positions: Iterable[int], device: torch.device | None = None) -> Batch:
        """With a `device`, the whole block goes there once, and the pixels are taken from it."""
        if not self.fits:
            return collate([Numbered(self.scenes)[position] for position in positions])
        given = np.array(list(positions), np.int64)
        rows = np.maximum(given, 0)  # a filler is the first scene
        self._read(rows)
        masks = torch.from_numpy(self._masks[rows]) if self._has_masks else None
        if device is None:
            return Batch(torch.from_numpy(given), torch.from_numpy(self._pixels[rows]), masks)
        if self._resident is None or self._resident.device != device:
            self._read(np.arange(len(self.scenes)))
            with torch.inference_mode(False):
                self._resident = torch.from_numpy(self._pixels).to(device)
        index = torch.from_numpy(rows)
        index = (index.pin_memory() if device.type == "cuda" else index).to(
            device, non_blocking=True
        )
        return Batch(torch.from_numpy(given), self._resident.index_select(0, index), masks)

    def classes(self, position: int) -> tuple[str, ...]:
        if position not in self._classes:
            self._classes[position] = self.scenes[position].classes
        return self._classes[position]

    def _read(self, rows: NDArray[np.int64]) -> None:
        for row in rows[~self._is_read[rows]].tolist():
            scene = self.scenes[row]
            self._pixels[row], self._classes[row] = scene.image, scene.classes
            self._is_read[row] = True
            if scene.mask is not None:
                self._masks[row], self._has_masks = scene.mask, True


class Batched(Dataset[Batch]):
    """Indexed by a whole batch's positions, so that a sampler decides what a batch holds.

    A number stands for that batch of `size` scenes in their own order, as `overfit_batches` asks.
    """

    def __init__(self, shelf: Shelf, size: int, device: torch.device | None) -> None:
        self.shelf, self.size, self.device = shelf, size, device

    def __len__(self) -> int:
        return -(-len(self.shelf.scenes) // self.size)

    def __getitem__(self, positions: Iterable[int] | int) -> Batch:
        if isinstance(positions, int):
            positions = range(len(self.shelf.scenes))[positions * self.size :][: self.size]
        return self.shelf.take(positions, self.device)


def collate(items: Sequence[tuple[int, Scene]]) -> Batch:
    masks = [scene.mask for _, scene in items if scene.mask is not None]
    return Batch(
        torch.tensor([position for position, _ in items]),
        torch.from_numpy(np.stack([scene.image for _, scene in items])),
        torch.from_numpy(np.stack(masks)) if masks else None,
    )
