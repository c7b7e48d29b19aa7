"""Scenes as batches of tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from datamodules.sample import Scene, SceneSet

FILLER = -1
"""The position of a scene that is there only to give a rank something to do. No score counts it."""
_MAX_BYTES_IN_MEMORY = 2**30


def as_floats(pixels: Tensor) -> Tensor:
    """Converts uint8 pixels B x H x W x 3 to floats B x 3 x H x W in [0, 1]."""
    return pixels.permute(0, 3, 1, 2) / 255


class Batch(NamedTuple):
    """Holds B scenes as tensors."""

    position: Tensor  # B: each scene's index in its split
    pixels: Tensor  # B x H x W x 3, uint8: a quarter of the bytes of floats on the way to a GPU
    masks: Tensor | None  # B x H x W, int16

    @property
    def images(self) -> Tensor:
        return as_floats(self.pixels)


class NumberedScenes(Dataset[tuple[int, Scene]]):
    """Scenes with their positions."""

    def __init__(self, scenes: SceneSet) -> None:
        self.scenes = scenes

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, position: int) -> tuple[int, Scene]:
        return position, self.scenes[0 if position == FILLER else position]


def collate(items: Sequence[tuple[int, Scene]]) -> Batch:
    """Stacks scenes, each with its index in its split, into a batch."""
    masks = [scene.mask for _, scene in items if scene.mask is not None]
    return Batch(
        torch.tensor([position for position, _ in items]),
        torch.from_numpy(np.stack([scene.image for _, scene in items])),
        torch.from_numpy(np.stack(masks)) if masks else None,
    )


class CachedSplit:
    """Gives the batches of one split. A split that is small enough is read only once.

    `draw` is for scenes that vary from one draw to the next. It takes a position and a key.
    """

    def __init__(
        self,
        scenes: SceneSet,
        image_size: int,
        mask_size: int,
        draw: Callable[[int, object], Scene] | None = None,
    ) -> None:
        self.scenes = scenes
        self.draw = draw
        bytes_per_scene = 3 * image_size**2 + 2 * mask_size**2
        self.fits = draw is None and len(scenes) * bytes_per_scene <= _MAX_BYTES_IN_MEMORY
        count = len(scenes) if self.fits else 0
        self._pixels = np.empty((count, image_size, image_size, 3), np.uint8)
        self._masks = np.empty((count, mask_size, mask_size), np.int16)
        self._is_read = np.zeros(count, bool)
        self._has_masks = False
        self._on_device: Tensor | None = None
        self._classes: dict[int, tuple[str, ...]] = {}

    def take(self, positions: Iterable[int], device: torch.device | None = None) -> Batch:
        """Returns the scenes at these positions.

        With a `device`, all pixels go there once, and the batch is taken from that copy.
        """
        if not self.fits:
            return collate([NumberedScenes(self.scenes)[position] for position in positions])
        wanted = np.array(list(positions), np.int64)
        rows = np.maximum(wanted, 0)  # a filler is the first scene
        self._read(rows)
        masks = torch.from_numpy(self._masks[rows]) if self._has_masks else None
        if device is None:
            pixels = torch.from_numpy(self._pixels[rows])
        else:
            index = torch.from_numpy(rows)
            if device.type == "cuda":  # so that the copy does not make the host wait
                index = index.pin_memory().to(device, non_blocking=True)
            pixels = self._all_pixels_on(device).index_select(0, index)
        return Batch(torch.from_numpy(wanted), pixels, masks)

    def take_draws(self, positions: Sequence[int], keys: Sequence[object]) -> Batch:
        """Returns scenes under their random transforms.

        The frames of a clip follow each other, and share one of the `keys`.
        """
        assert self.draw is not None
        frames = len(positions) // len(keys)
        return collate([(x, self.draw(x, keys[i // frames])) for i, x in enumerate(positions)])

    def classes(self, position: int) -> tuple[str, ...]:
        if position not in self._classes:
            self._classes[position] = self.scenes[position].classes
        return self._classes[position]

    def _all_pixels_on(self, device: torch.device) -> Tensor:
        if self._on_device is None or self._on_device.device != device:
            self._read(np.arange(len(self.scenes)))
            with torch.inference_mode(False):
                self._on_device = torch.from_numpy(self._pixels).to(device)
        return self._on_device

    def _read(self, rows: NDArray[np.int64]) -> None:
        for row in rows[~self._is_read[rows]].tolist():
            scene = self.scenes[row]
            self._pixels[row] = scene.image
            self._classes[row] = scene.classes
            self._is_read[row] = True
            if scene.mask is not None:
                self._masks[row] = scene.mask
                self._has_masks = True
