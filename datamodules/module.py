"""The LightningDataModule for scenes, drawn or stored."""

import signal
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from datamodules.errors import InputError
from datamodules.generated import GeneratedScenes
from datamodules.options import DataOptions
from datamodules.order import StepBatches
from datamodules.readers import StoredData, open_data
from datamodules.scene import SPLITS, Scene, SceneSet, Split

_KEPT_BYTES = 256 * 2**20
_SCORING_PIXELS = 20 * 64 * 64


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


class _Kept(Dataset[tuple[int, Scene]]):
    """Numbered scenes; a split small enough is kept in memory once read."""

    def __init__(self, scenes: SceneSet, side: int) -> None:
        self.scenes = scenes
        self._fits = len(scenes) * side * side * 5 <= _KEPT_BYTES
        self._kept: dict[int, Scene] = {}

    def __getitem__(self, index: int) -> tuple[int, Scene]:
        scene = self._kept.get(index) or self.scenes[index]
        if self._fits:
            self._kept[index] = scene
        return index, scene


def collate(items: Sequence[tuple[int, Scene]]) -> Batch:
    masks = [scene.mask for _, scene in items if scene.mask is not None]
    return Batch(
        torch.tensor([index for index, _ in items]),
        torch.from_numpy(np.stack([scene.image for _, scene in items])),
        torch.from_numpy(np.stack(masks)) if masks else None,
    )


class SceneDataModule(LightningDataModule):
    """Scenes with true masks and attributes: `module.scenes("test")[0]` is a `Scene`.

    Loaders yield a `Batch`. Training is one long epoch, in the order that `order` gives.
    """

    def __init__(self, options: DataOptions | None = None, seed: int = 0) -> None:
        super().__init__()
        self.options, self.seed = options or DataOptions(), seed
        self.stored: StoredData | None = None
        if self.options.root is not None:
            self.stored = open_data(Path(self.options.root).expanduser(), self.options)
        self._sets = {
            split: _Kept(
                self.stored.splits[split] if self.stored else GeneratedScenes(self.options, split),
                self.options.image_size,
            )
            for split in SPLITS
        }

    def scenes(self, split: Split) -> SceneSet:
        return self._sets[split].scenes

    def describe(self) -> str:
        """What was found, in one line."""
        sizes = {split: f"{len(self.scenes(split)):,}" for split in SPLITS}
        if not self.stored and self.options.train_scenes is None:
            sizes["train"] = "endless"
        source = self.stored.description if self.stored else f"drawn {self.options.kind} scenes"
        return f"{source}: " + ", ".join(f"{size} {split}" for split, size in sizes.items())

    @cached_property
    def order(self) -> StepBatches:
        """Replace this to start at another step; by default it covers `trainer.max_steps`."""
        scenes, size, trainer = len(self.scenes("train")), self.options.batch_size, self.trainer
        if trainer is None:
            return StepBatches(scenes, size, self.seed, 0, min(scenes // size, 10**9))
        steps = trainer.max_steps if trainer.max_steps > 0 else scenes // size
        parts = trainer.accumulate_grad_batches, trainer.global_rank, trainer.world_size
        return StepBatches(scenes, size, self.seed, trainer.global_step, steps, *parts)

    def train_dataloader(self) -> DataLoader[tuple[int, Scene]]:
        return self.loader("train", self.order, self.options.workers or 0)

    def val_dataloader(self) -> DataLoader[tuple[int, Scene]]:
        return self.in_order("val")

    def test_dataloader(self) -> DataLoader[tuple[int, Scene]]:
        return self.in_order("test")

    def in_order(
        self, split: Split, rank: int = 0, world_size: int = 1, limit: int | None = None
    ) -> DataLoader[tuple[int, Scene]]:
        """Each scene once. Ranks take whole batches in turn, so none is padded or repeated."""
        indices = range(len(self.scenes(split)))[:limit]
        size = max(1, _SCORING_PIXELS // self.options.image_size**2)
        batches = [list(indices[first : first + size]) for first in indices[::size]]
        return self.loader(split, batches[rank::world_size])

    def batch(self, split: Split, indices: Iterable[int]) -> Batch:
        return collate([self._sets[split][index] for index in indices])

    def loader(
        self, split: Split, batches: Iterable[list[int]], workers: int = 0
    ) -> DataLoader[tuple[int, Scene]]:
        if not len(self.scenes(split)):
            raise InputError(f"{self.options.root}: has no {split} images")
        return DataLoader(
            self._sets[split],
            batch_sampler=batches,
            collate_fn=collate,
            num_workers=workers,
            worker_init_fn=_leave_signals_to_the_parent,
            pin_memory=bool(self.trainer and self.trainer.strategy.root_device.type == "cuda"),
            generator=torch.Generator(),  # or starting a loader would draw from the global stream
        )


def _leave_signals_to_the_parent(_worker: int) -> None:
    """Schedulers signal every process of a job, and a dead worker would abort the last save."""
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
