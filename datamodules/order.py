"""Which scenes each batch holds: a pure function of seed and step, so a run can start anywhere."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler

from datamodules.batches import FILLER
from datamodules.sample import ENDLESS
from datamodules.support.draws import stable_hash
from datamodules.support.errors import require

STREAM_EPOCH = 8000  # scenes of an endless stream that count as an epoch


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

    def __post_init__(self) -> None:
        self.parts = self.accumulate * self.world_size
        require(
            self.batch_size >= self.parts,
            f"data.batch_size ({self.batch_size}) is for a whole step, and cannot be shared among "
            f"{self.world_size} devices x {self.accumulate} accumulated passes",
        )

    def passes(self, first: int, count: int) -> Iterator[list[int]]:
        """This rank's batches of the step that takes `count` scenes from place `first` on."""
        for part in range(self.rank * self.accumulate, (self.rank + 1) * self.accumulate):
            start, stop = (first + at * count // self.parts for at in (part, part + 1))
            yield list(map(self._scene, range(start, stop)))

    def _scene(self, place: int) -> int:
        if self.scenes == ENDLESS:  # each seed reads its own stretch of the stream
            return (stable_hash("stream", self.seed) + place) % ENDLESS
        epoch, offset = divmod(place, self.scenes)
        return int(_permutation(self.scenes, self.seed, epoch)[offset])


@dataclass
class StepBatches(RankBatches):
    """The steps from `start` up to `stop` as one long epoch of full batches."""

    order: Order
    start: int
    stop: int

    def __len__(self) -> int:
        return (self.stop - self.start) * self.order.accumulate

    def __iter__(self) -> Iterator[list[int]]:
        for step in range(self.start, self.stop):
            yield from self.order.passes(step * self.order.batch_size, self.order.batch_size)


class EpochBatches(RankBatches):
    """Each scene once, in a new order for each epoch. A last batch too small to share is left out.

    `progress` gives the Trainer's epoch and step: on a resume, Lightning starts the loader before
    it calls `set_epoch`, and does not skip the batches of that epoch that are done.
    """

    def __init__(self, order: Order, progress: Callable[[], tuple[int, int]] | None = None) -> None:
        self.order, self.progress, self.epoch = order, progress, 0
        self.size = STREAM_EPOCH if order.scenes == ENDLESS else order.scenes
        self.firsts = range(0, max(1, self.size - order.parts + 1), order.batch_size)

    def __len__(self) -> int:
        return len(self.firsts) * self.order.accumulate

    def __iter__(self) -> Iterator[list[int]]:
        epoch, step = self.progress() if self.progress else (self.epoch, 0)
        if (done := step - epoch * len(self.firsts)) == len(self.firsts):
            epoch += 1
        self.epoch = epoch + 1
        for first in self.firsts[done if 0 < done < len(self.firsts) else 0 :]:
            count = max(self.order.parts, min(self.order.batch_size, self.size - first))
            yield from self.order.passes(epoch * self.size + first, count)


class ScoringBatches(RankBatches):
    """Each scene once. Ranks take whole batches in turn, so no scene is repeated as padding.

    A rank without a batch would skip the loop in which the others wait for it: it gets a filler.
    """

    def __init__(self, scenes: int, batch_size: int, rank: int = 0, world_size: int = 1) -> None:
        firsts = range(0, scenes, batch_size)[rank::world_size]
        self.batches = [list(range(at, min(at + batch_size, scenes))) for at in firsts]
        self.batches = self.batches or [[FILLER]]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.batches)


@lru_cache(maxsize=2)
def _permutation(scenes: int, seed: int, epoch: int) -> NDArray[np.integer]:
    # RandomState's stream is frozen; Generator's may change with NumPy's version.
    return np.random.RandomState(stable_hash("order", seed, epoch) % 2**32).permutation(scenes)
