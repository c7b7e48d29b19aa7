"""Which scenes each step sees: a pure function of (seed, step), so a run can start anywhere."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from datamodules.draws import stable_hash
from datamodules.generated import ENDLESS


@dataclass
class StepBatches:
    """A batch sampler for one rank, from step `start` up to `stop`.

    A step's global batch is cut into `world_size` x `accumulate` equal parts, so the scenes
    of a step do not depend on how many devices or passes share it.
    """

    scenes: int
    batch_size: int
    seed: int
    start: int
    stop: int
    accumulate: int = 1
    rank: int = 0
    world_size: int = 1

    def __len__(self) -> int:
        return (self.stop - self.start) * self.accumulate

    def __iter__(self) -> Iterator[list[int]]:
        for step in range(self.start, self.stop):
            positions = range(step * self.batch_size, (step + 1) * self.batch_size)
            for part in range(self.accumulate):
                yield [self._index(position) for position in positions[self.rows(part)]]

    def rows(self, part: int) -> slice:
        """The rows of the global batch that this rank takes in its pass number `part`."""
        size = self.batch_size // (self.world_size * self.accumulate)
        first = (self.rank * self.accumulate + part) * size
        return slice(first, first + size)

    def _index(self, position: int) -> int:
        if self.scenes == ENDLESS:  # each seed reads its own stretch of the stream
            return (stable_hash("stream", self.seed) + position) % ENDLESS
        epoch, offset = divmod(position, self.scenes)
        return int(_permutation(self.scenes, self.seed, epoch)[offset])


@lru_cache(maxsize=2)
def _permutation(scenes: int, seed: int, epoch: int) -> NDArray[np.integer]:
    # RandomState's stream is frozen; Generator's may change with NumPy's version.
    return np.random.RandomState(stable_hash("order", seed, epoch) % 2**32).permutation(scenes)
