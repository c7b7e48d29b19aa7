"""Which scenes each batch holds: a pure function of seed and step, so a run can start anywhere."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from lightning import Trainer
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler

from datamodules.batches import FILLER
from datamodules.sample import ENDLESS
from datamodules.utils.errors import require
from datamodules.utils.random_streams import stable_hash

STREAM_EPOCH = 8000  # scenes of an endless stream that count as an epoch


class Positions(list[int]):
    """The scenes of a training batch. `keys` has one for each clip, which no other draw shares."""

    keys: list[tuple[int, int]]


class RankBatches(DistributedSampler[list[int]]):
    """One rank's batches. Lightning leaves a sampler of this class in place under DDP."""


@dataclass
class Order:
    """The scenes of a training run: one shuffled pass after another, or an endless stream.

    A step's global batch is cut into `world_size` x `accumulate` parts, so the scenes of a step
    do not depend on how many devices or passes share it.
    """

    scenes: int
    batch_size: int
    seed: int
    accumulate: int = 1
    rank: int = 0
    world_size: int = 1
    frames: int = 1  # above 1, `scenes` and `batch_size` count clips of so many scenes in a row

    def __post_init__(self) -> None:
        self.parts = self.accumulate * self.world_size
        require(
            self.batch_size >= self.parts,
            f"data.batch_size ({self.batch_size * self.frames}) is for a whole step, and cannot "
            f"be shared among {self.world_size} devices x {self.accumulate} accumulated passes",
        )

    def passes(self, first: int, count: int) -> Iterator[list[int]]:
        """Yields this rank's batches of the step that takes `count` scenes
        from place `first` on.
        """
        for part in range(self.rank * self.accumulate, (self.rank + 1) * self.accumulate):
            start = first + part * count // self.parts
            stop = first + (part + 1) * count // self.parts
            clips = [self._scene(place) % (ENDLESS // self.frames) for place in range(start, stop)]
            frames = range(self.frames)
            positions = Positions(clip * self.frames + frame for clip in clips for frame in frames)
            positions.keys = [(self.seed, place) for place in range(start, stop)]
            yield positions

    def _scene(self, place: int) -> int:
        if self.scenes == ENDLESS:  # each seed reads its own stretch of the stream
            return (stable_hash("stream", self.seed) + place) % ENDLESS
        epoch, offset = divmod(place, self.scenes)
        return int(_permutation(self.scenes, self.seed, epoch)[offset])


class StepBatches(RankBatches):
    """All of a Trainer's `max_steps` as one long epoch of full batches.

    It goes on from the Trainer's step. Its length is still that of the whole run, since Lightning
    counts the batches before a resume as fetched.
    """

    def __init__(self, order: Order, trainer: Trainer) -> None:
        self.order = order
        self.trainer = trainer

    def __len__(self) -> int:
        return self.trainer.max_steps * self.order.accumulate

    def __iter__(self) -> Iterator[list[int]]:
        for step in range(self.trainer.global_step, self.trainer.max_steps):
            yield from self.order.passes(step * self.order.batch_size, self.order.batch_size)


class EpochBatches(RankBatches):
    """Each scene once, in a new order for each epoch. A last batch too small to share is left out.

    Under a Trainer, its step says which epoch this is and how much of it is done. Lightning would
    not skip those batches by itself after a resume.
    """

    def __init__(self, order: Order, trainer: Trainer | None = None) -> None:
        self.order = order
        self.trainer = trainer
        self.epoch = 0
        self.epoch_size = STREAM_EPOCH if order.scenes == ENDLESS else order.scenes
        self.offsets = range(0, max(1, self.epoch_size - order.parts + 1), order.batch_size)

    def __len__(self) -> int:
        return len(self.offsets) * self.order.accumulate

    def __iter__(self) -> Iterator[list[int]]:
        epoch = self.epoch
        offsets = self.offsets
        if self.trainer is not None:
            batches = min(len(self), self.trainer.num_training_batches)  # limit_train_batches
            steps_per_epoch = max(1, math.ceil(batches / self.order.accumulate))
            epoch, steps_done = divmod(self.trainer.global_step, steps_per_epoch)
            offsets = offsets[steps_done:steps_per_epoch]
        self.epoch = epoch + 1
        for offset in offsets:
            count = max(self.order.parts, min(self.order.batch_size, self.epoch_size - offset))
            yield from self.order.passes(epoch * self.epoch_size + offset, count)


class ScoringBatches(RankBatches):
    """Each scene once. Ranks take whole batches in turn, so no scene is repeated as padding.

    A rank without a batch would skip the loop in which the others wait for it, so it gets a filler.
    """

    def __init__(self, scenes: int, batch_size: int, rank: int = 0, world_size: int = 1) -> None:
        self.batches = batches_in_order(scenes, batch_size)[rank::world_size] or [[FILLER]]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.batches)


def batches_in_order(scenes: int, batch_size: int) -> list[list[int]]:
    """Divides the positions of a split into batches, without shuffling them."""
    positions = range(scenes)
    return [list(positions[first : first + batch_size]) for first in positions[::batch_size]]


@lru_cache(maxsize=2)
def _permutation(scenes: int, seed: int, epoch: int) -> NDArray[np.integer]:
    # RandomState's stream is frozen; Generator's may change with NumPy's version.
    return np.random.RandomState(stable_hash("order", seed, epoch) % 2**32).permutation(scenes)
