"""The LightningDataModule for scenes, drawn or stored."""

import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from datamodules.batches import Batch, Batched, Numbered, Shelf, collate
from datamodules.drawn.generated import GeneratedScenes
from datamodules.options import DataOptions
from datamodules.order import EpochBatches, Order, RankBatches, ScoringBatches, StepBatches
from datamodules.readers import StoredData, open_data
from datamodules.readers.survey import survey
from datamodules.sample import SPLITS, SceneSet, Split
from datamodules.support.errors import require

_SCORING_PIXELS = 20 * 64 * 64


class SceneDataModule(LightningDataModule):
    """Scenes with true masks and attributes: `module.scenes("test")[0]` is a `Scene`.

    Loaders yield a `Batch`. `seed` orders the training scenes, anew in each epoch.
    """

    one_epoch = False
    """Give all of `trainer.max_steps` as one epoch of full batches, as `mvba train` does."""
    keeps_on_device = True
    """Under a Trainer on a GPU, keep the pixels of each split that `fits` there."""

    def __init__(self, options: DataOptions | None = None, seed: int = 0) -> None:
        super().__init__()
        self.options, self.seed = options or DataOptions(), seed
        self.workers = self.options.workers or 0
        self._is_inspected = False
        self._own_order: Iterable[list[int]] | None = None
        self.stored: StoredData | None = None
        if self.options.root is not None:
            self.stored = open_data(Path(self.options.root).expanduser(), self.options)
        self._sets = {
            split: Shelf(
                self.stored.splits[split] if self.stored else GeneratedScenes(self.options, split),
                self.options.image_size,
                self.options.mask_side,
            )
            for split in SPLITS
        }

    def scenes(self, split: Split) -> SceneSet:
        return self._sets[split].scenes

    def fits(self, split: Split) -> bool:
        """Whether it is small enough to be kept in memory."""
        return self._sets[split].fits

    def describe(self) -> str:
        """What was found, in one line."""
        sizes = {split: f"{len(self.scenes(split)):,}" for split in SPLITS}
        if not self.stored and self.options.train_scenes is None:
            sizes["train"] = "endless"
        source = self.stored.description if self.stored else f"drawn {self.options.kind} scenes"
        return f"{source}: " + ", ".join(f"{size} {split}" for split, size in sizes.items())

    def inspect(self, splits: Iterable[Split] = SPLITS, is_whole: bool = True) -> Any:
        """Read stored scenes, all or a sample. Print each guess about them and what looks wrong.

        Returns a DataFrame of what was measured in the sample, or None for drawn scenes.
        """
        self._is_inspected = True
        if self.stored is None:
            return None
        sample, found = survey(self.stored, splits, is_whole), self.stored.found
        for option, text in found.guesses.items():
            print(f"  guessed data.{option}: {text}")
        for why, count in Counter(found.left_out.values()).items():
            example = next(name for name, own in found.left_out.items() if own == why)
            print(f"  left out {count:,} files, such as {example}: {why}")
        sys.stdout.flush()
        for text in found.warnings.values():
            print(f"warning: {text}", file=sys.stderr, flush=True)
        return sample

    def prepare_data(self) -> None:
        if not self._is_inspected:
            self.inspect(is_whole=False)

    @property
    def order(self) -> Iterable[list[int]]:
        """The positions of each training batch. Set it to train in an order of your own."""
        return self._batches() if self._own_order is None else self._own_order

    @order.setter
    def order(self, batches: Iterable[list[int]]) -> None:
        self._own_order = batches

    def train_dataloader(self) -> DataLoader[Batch]:
        if self._own_order is not None:
            return self.loader("train", self._own_order, self.workers)
        return self._loader("train", self._batches(), self.workers)

    def _batches(self) -> RankBatches:
        trainer, scenes, size = self.trainer, self._count("train"), self.options.batch_size
        if trainer is None:
            return EpochBatches(Order(scenes, size, self.seed))
        order = Order(scenes, size, self.seed, trainer.accumulate_grad_batches, *self._place())
        epochs = EpochBatches(order, lambda: (trainer.current_epoch, trainer.global_step))
        by_steps = trainer.max_steps > 0 and trainer.max_epochs == -1
        interval = trainer.val_check_interval
        # Lightning refuses an interval that is longer than an epoch.
        if by_steps and (self.one_epoch or (type(interval) is int and interval > len(epochs))):
            return StepBatches(order, trainer.global_step, trainer.max_steps)
        return epochs

    def val_dataloader(self) -> DataLoader[Batch]:
        return self._scored("val")

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._scored("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        """The test split. Lightning shares it among the ranks, with no padding."""
        self._count("test")
        return DataLoader(
            Numbered(self.scenes("test")), batch_size=self._scoring_size(), collate_fn=collate
        )

    def in_order(
        self, split: Split, rank: int = 0, world_size: int = 1, limit: int | None = None
    ) -> DataLoader[Batch]:
        """A split, or its first `limit` scenes, on the CPU. Ranks take whole batches in turn."""
        indices, size = range(self._count(split))[:limit], self._scoring_size()
        batches = [list(indices[first : first + size]) for first in indices[::size]]
        return self.loader(split, batches[rank::world_size])

    def loader(
        self, split: Split, batches: Iterable[list[int]], workers: int = 0
    ) -> DataLoader[Batch]:
        """The scenes at these positions, on the CPU."""
        return DataLoader(
            cast(Any, range(self._count(split))),
            batch_sampler=batches,
            collate_fn=self._sets[split].take,
            num_workers=workers,
            worker_init_fn=_leave_signals_to_the_parent,
            generator=torch.Generator(),
        )

    def batch(self, split: Split, indices: Iterable[int]) -> Batch:
        return self._sets[split].take(indices)

    def classes(self, split: Split, positions: Tensor) -> list[tuple[str, ...]]:
        """Of the objects in these scenes."""
        return [self._sets[split].classes(max(0, at)) for at in positions.tolist()]

    def _gpu(self) -> torch.device | None:
        device = self.trainer.strategy.root_device if self.trainer else None
        return device if device and device.type == "cuda" else None

    def _scoring_size(self) -> int:
        """What a processor's cache holds, or what keeps a GPU busy."""
        return max(1, _SCORING_PIXELS * (12 if self._gpu() else 1) // self.options.image_size**2)

    def _scored(self, split: Split) -> DataLoader[Batch]:
        batches = ScoringBatches(self._count(split), self._scoring_size(), *self._place())
        return self._loader(split, batches)

    def _count(self, split: Split) -> int:
        require(len(self.scenes(split)), f"{self.options.root}: has no {split} images")
        return len(self.scenes(split))

    def _place(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _loader(self, split: Split, batches: RankBatches, workers: int = 0) -> DataLoader[Batch]:
        gpu = self._gpu()
        home = gpu if self.keeps_on_device and self.fits(split) and not workers else None
        return DataLoader(
            Batched(self._sets[split], self.options.batch_size, home),
            batch_size=None,
            sampler=batches,
            num_workers=workers,
            worker_init_fn=_leave_signals_to_the_parent,
            pin_memory=bool(gpu and not home),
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
    """At exit, Python signals a worker that an error has left behind, and waits for it."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)
