"""The DataLoader of scenes, and its worker processes."""

import math
import os
import signal
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from datamodules.augment import augmented
from datamodules.batches import Batch, CachedSplit
from datamodules.order import Positions
from datamodules.utils.errors import UnreadableScene


@dataclass
class BatchSet(Dataset[Any]):
    """It is indexed by a whole batch's positions, so that a sampler decides what a batch holds.

    A number stands for that batch of `batch_size` scenes in their own order, as Lightning's
    `overfit_batches` asks for it.
    """

    split: CachedSplit
    batch_size: int
    device: torch.device | None = None
    transform: Callable[[Batch], Any] | None = None
    augment: Collection[str] = ()  # it acts on training batches alone
    in_place_of_reading: Callable[[Positions], Any] | None = None  # likewise; it may give None

    def __len__(self) -> int:
        return math.ceil(len(self.split.scenes) / self.batch_size)

    def __getitem__(self, positions: Iterable[int] | int) -> Any:
        if isinstance(positions, int):
            first = positions * self.batch_size
            positions = range(len(self.split.scenes))[first : first + self.batch_size]
        if self.in_place_of_reading and isinstance(positions, Positions):
            known = self.in_place_of_reading(positions)
            if known is not None:
                return known

        try:
            if self.split.draw and isinstance(positions, Positions):
                batch = self.split.take_draws(positions, positions.keys)
            else:
                batch = self.split.take(positions, self.device)
        except UnreadableScene as error:
            return error  # a worker that raised it would pass on only a traceback, as text
        if self.augment and isinstance(positions, Positions):
            batch = augmented(batch, self.augment, positions.keys)
        return self.transform(batch) if self.transform else batch


class SceneLoader(DataLoader[Any]):
    """Loads a `BatchSet`. Its sampler starts only when the first batch is asked for."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        for batch in super().__iter__():
            if isinstance(batch, UnreadableScene):
                raise batch
            yield batch


def scene_loader(
    batch_set: BatchSet, batches: Iterable[list[int]], workers: int = 0, pin_memory: bool = False
) -> SceneLoader:
    """Returns a DataLoader that yields the scenes at each list of positions in `batches`."""
    return SceneLoader(
        batch_set,
        batch_size=None,
        sampler=batches,
        num_workers=workers,
        worker_init_fn=_leave_signals_to_the_parent,
        pin_memory=pin_memory,
        generator=torch.Generator(),  # or starting a loader would draw from the global stream
    )


def _leave_signals_to_the_parent(_worker: int) -> None:
    """Schedulers signal every process of a job, and a dead worker would abort the last save."""
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_end_at_the_parents_signal, daemon=True).start()


def _end_at_the_parents_signal() -> None:
    """Ends a loader's worker when its parent signals it.

    At exit, Python signals a worker that an error has left behind, and waits for it.
    """
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)
