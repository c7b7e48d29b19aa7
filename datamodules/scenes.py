"""The LightningDataModule for scenes, synthetic or stored."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from datamodules.batches import FILLER, Batch, CachedSplit, NumberedScenes, collate
from datamodules.clips import (
    Clip,
    require_video_masks,
    stored_clips,
    stored_frames,
    synthetic_clips,
)
from datamodules.inspection import survey
from datamodules.leaks import OF_ANOTHER_ARM, LeakFinder
from datamodules.loading import BatchSet, scene_loader
from datamodules.options import PROTOCOLS, DataOptions, DatasetOptions
from datamodules.order import (
    EpochBatches,
    Order,
    Positions,
    ScoringBatches,
    StepBatches,
    batches_in_order,
)
from datamodules.readers.dataset import OwnDataset
from datamodules.readers.images import fit_image
from datamodules.readers.opening import open_stored
from datamodules.readers.signatures import DIGEST, Signatures, joined
from datamodules.readers.stored import StoredData, StoredScenes
from datamodules.sample import ENDLESS, SPLITS, SceneSet, Split
from datamodules.synthetic.generated import GeneratedScenes
from datamodules.synthetic.moving import MovingScenes
from datamodules.utils.errors import require
from datamodules.utils.plugins import ComponentSpec

# Pixels in a batch that is scored: what a processor's cache holds, or what keeps a GPU busy.
_CPU_SCORING_PIXELS = 20 * 64 * 64
_GPU_SCORING_PIXELS = 100 * 64 * 64


class SceneDataModule(LightningDataModule):
    """Serves synthetic or stored scenes, with their true masks, to a Trainer.

    Loaders yield a `Batch`, and `module.scenes("test")[0]` is a `Scene`. With `data.frames`, a
    training batch holds clips, one after another, and a validation or test scene is the first frame
    of a clip. A Trainer's test leaves out the training images, their copies and the frames of their
    videos.

    Args:
        options: Which scenes to generate or to read.
        seed: Seed of the order of the training scenes, which is new in each epoch.
        stored: Opened data, to take the place of what the options name.
        test_on: With "val", the validation scenes take the place of the test scenes, as they are.
        one_epoch: Give all of `trainer.max_steps` as one epoch of full batches.
        keeps_on_device: Under a Trainer on a GPU, keep the pixels of each split that `fits` there.
        spare_workers: The loader processes for a training split that is not kept there, unless the
            options give their number.
        shares_files: Whether all nodes see the same files, so that only the first inspects them.
    """

    def __init__(
        self,
        options: DataOptions | None = None,
        seed: int = 0,
        stored: StoredData | None = None,
        *,
        test_on: Split = "test",
        one_epoch: bool = False,
        keeps_on_device: bool = True,
        spare_workers: int = 0,
        shares_files: bool = False,
    ) -> None:
        super().__init__()
        self.options = options or DataOptions()
        self.seed = seed
        self.test_on = test_on
        self.one_epoch = one_epoch
        self.keeps_on_device = keeps_on_device
        self.prepare_data_per_node = not shares_files
        self.read_through(None)
        self.stored = stored or (None if self.options.is_synthetic else open_stored(self.options))
        self.leak_finder = LeakFinder(self.stored) if self.stored else None
        self.leaks: dict[str, str] = {}  # why each such test image was left out, by its name
        self._is_inspected = False
        self._seen: Signatures | None = None  # the digests that the test split was last checked for
        self._clips: dict[Split, list[Clip]] = {}
        self._splits = {split: self._open(split) for split in SPLITS}
        self.workers = self.options.workers or 0
        if self.options.workers is None and not (keeps_on_device and self.fits("train")):
            self.workers = spare_workers
        if self.stored and len(self.scenes("test")):
            self.clips("test")  # masks that cannot score a video are refused before any training

    def read_through(
        self,
        transform: Callable[[Batch], Any] | None,
        in_place_of_reading: Callable[[Positions], Any] | None = None,
    ) -> None:
        """Sets what the Trainer's loaders do to each batch, in their worker processes.

        Args:
            transform: Is applied to each batch.
            in_place_of_reading: Makes a training batch from its positions alone, or returns None
                to have it read.
        """
        self.transform = transform
        self.in_place_of_reading = in_place_of_reading

    def _source_of(self, split: Split) -> Split:
        return self.test_on if split == "test" else split

    def _open(self, split: Split) -> CachedSplit:
        split = self._source_of(split)
        sizes = self.options.image_size, self.options.true_mask_size
        if not self.stored:
            drawn = MovingScenes if self.options.frames > 1 else GeneratedScenes
            return CachedSplit(drawn(self.options, split), *sizes)

        scenes = self.stored.splits[split]
        if self.options.frames > 1:
            scenes = stored_frames(self.stored, split)
        varies = split == "train" and self.options.dataset.class_path is not None
        return CachedSplit(scenes, *sizes, draw=scenes.draw if varies else None)

    def scenes(self, split: Split) -> SceneSet:
        """Returns the scenes of the split "train", "val" or "test"."""
        return self._splits[split].scenes

    def clips(self, split: Split) -> list[Clip]:
        """Returns the whole clip of each validation or test scene, if `data.frames` is set and
        there are masks.
        """
        if self.options.frames == 1 or (self.stored and not self.stored.has_masks):
            return []
        if self.stored:
            require_video_masks(self.stored, self._source_of(split))
        return self._all_clips(split)

    def _all_clips(self, split: Split) -> list[Clip]:
        split = self._source_of(split)
        if split not in self._clips:
            if self.stored:
                self._clips[split] = stored_clips(self.stored, split)
            else:
                self._clips[split] = synthetic_clips(self.options, split, len(self.scenes(split)))
        return self._clips[split]

    def first_frames(self, split: Split, positions: Tensor) -> Tensor:
        """Returns as many frames of these clips as a training clip has, one clip after another.

        They are BT x H x W x 3. A clip that is too short ends in its last frame, repeated.
        """
        options = self.options
        clips = self._all_clips(split)
        pixels = []
        for position in positions.tolist():
            clip = clips[0 if position == FILLER else position]
            items = list(islice(clip.frames(), options.frames))
            items += items[-1:] * (options.frames - len(items))
            pixels += [fit_image(x.image, options.image_size, options) for x in items]
        return torch.from_numpy(np.stack(pixels))

    def batch(self, split: Split, indices: Iterable[int]) -> Batch:
        """Returns the scenes at these indices of a split, as one batch."""
        return self._splits[split].take(indices)

    def names(self, split: Split) -> list[str]:
        """Returns the names of stored scenes, and none for synthetic ones."""
        scenes = self.scenes(split)
        if not isinstance(scenes, StoredScenes):
            return []
        return [scenes.name(index) for index in range(len(scenes))]

    def classes(self, split: Split, positions: Tensor) -> list[tuple[str, ...]]:
        """Returns the classes of the objects in each of these scenes."""
        return [self._splits[split].classes(max(0, position)) for position in positions.tolist()]

    def fits(self, split: Split) -> bool:
        """Returns whether the split is small enough to be kept in memory."""
        return self._splits[split].fits

    def identity(self) -> str:
        """Returns text that changes with the options of the scenes, and with the files of stored
        ones.
        """
        options = replace(
            self.options,
            root=None,
            dataset=DatasetOptions(),
            batch_size=self.options.frames,
            eval_batch_size=None,
            augment=[],
            workers=None,
        )
        return repr((asdict(options), self.stored and self.stored.fingerprint()))

    def describe(self) -> str:
        """Says what was found, in one line."""
        shown = SPLITS if self.test_on == "test" else SPLITS[:2]
        sizes = {split: f"{len(self.scenes(split)):,}" for split in shown}
        if not self.stored and self.options.train_scenes is None:
            sizes["train"] = "endless"
        source = self.stored.description if self.stored else f"synthetic {self.options.kind} scenes"
        if self.options.frames > 1:
            units = {"train": "frames", "val": "clips", "test": "clips"}
            return f"{source}: " + ", ".join(f"{sizes[x]} {x} {units[x]}" for x in shown)
        if self.stored and (protocol := self.options.protocol):
            source += f" (protocol: {PROTOCOLS[protocol]}, at {self.options.true_mask_size} pixels)"
        return f"{source}: " + ", ".join(f"{size} {split}" for split, size in sizes.items())

    def inspect(self, splits: Iterable[Split] = SPLITS, is_whole: bool = True) -> Any:
        """Reads stored scenes, all or a sample, and prints each guess and what looks wrong.

        Returns a DataFrame of what was measured in the sample, or None for synthetic scenes.
        """
        self._is_inspected = True
        if self.stored is None or self.leak_finder is None:
            return None
        sample = survey(self.stored, self.leak_finder, splits, is_whole)
        findings = self.stored.found
        for option, text in findings.guesses.items():
            print(f"  guessed data.{option}: {text}")
        for reason, count in Counter(findings.left_out.values()).items():
            example = next(name for name, why in findings.left_out.items() if why == reason)
            print(f"  left out {count:,} files, such as {example}: {reason}")
        sys.stdout.flush()
        for text in findings.warnings.values():
            print(f"warning: {text}", file=sys.stderr, flush=True)
        return sample

    def prepare_data(self) -> None:
        if not self._is_inspected:
            self.inspect(is_whole=False)

    def setup(self, stage: str) -> None:
        if stage == "test" and self._seen is None:
            self.leave_out_leaks()

    @property
    def custom_classes(self) -> list[ComponentSpec]:
        """The user's Dataset, if that is what is read."""
        readers = self.stored.readers.values() if self.stored else []
        return [reader.spec for reader in readers if isinstance(reader, OwnDataset)]

    def training_images(self) -> Signatures | None:
        """Returns the signatures by which copies of the training images are known.

        Synthetic scenes need none.
        """
        return self.leak_finder.of_training() if self.leak_finder else None

    def leave_out_leaks(
        self,
        trained_on: Signatures | None = None,
        sources: Sequence[StoredData] = (),
        also: Collection[str] = (),
    ) -> None:
        """Takes out of the test split what was trained on.

        Args:
            trained_on: The signatures of further training images, beside this data's own.
            sources: The data sets that hold those images, as far as they are at hand.
            also: The names of test images to leave out in any case.
        """
        stored = self.stored
        if not (stored and self.leak_finder) or self.test_on != "test":
            return
        finders = list(map(LeakFinder, sources))
        seen = joined(
            [self.leak_finder.of_training(), trained_on, *(x.of_training() for x in finders)]
        )
        asked = joined([self.leak_finder.of_training(), trained_on])[:, DIGEST]
        if self._seen is not None and np.array_equal(asked, self._seen):
            return

        self._seen = asked
        reasons = {
            row: OF_ANOTHER_ARM for row in stored.rows_of("test") if stored.name(row) in also
        }
        reasons |= self.leak_finder.leaks(seen, finders)
        leaks = {stored.name(row): reason for row, reason in reasons.items()}
        if leaks == self.leaks:
            return

        self.leaks = leaks
        kept = [row for row in stored.rows_of("test") if row not in reasons]
        name, reason = next(iter(leaks.items()), ("", ""))
        require(
            kept,
            f"{self.options.origin}: no test image is left, since all {len(leaks):,} were trained "
            f"on: they are {reason}, such as {name}. Name other test images; or if these are "
            "no frames of videos, set data.group_by to image",
        )
        stored.splits["test"].rows = kept
        self._clips.pop("test", None)
        self._splits["test"] = self._open("test")
        if leaks and (self.trainer is None or self.trainer.is_global_zero):
            print(f"Left out {self.in_words(leaks)}", flush=True)

    def find_leaks(self) -> dict[str, str]:
        """Returns what `leave_out_leaks` would take out, with the reason for each."""
        if not (self.stored and self.leak_finder):
            return {}
        reasons = self.leak_finder.leaks(self.leak_finder.of_training())
        return {self.stored.name(row): reason for row, reason in reasons.items()}

    def in_words(self, leaks: dict[str, str]) -> str:
        """Describes the test images that are left out, for a message."""
        assert self.stored
        total = len(self.stored.rows_of("test"))
        clauses = []
        for reason, count in Counter(leaks.values()).items():
            example = next(name for name, why in leaks.items() if why == reason)
            clauses.append(f"{count:,} that are {reason}, such as {example}")
        return f"{len(leaks):,} of {total:,} test images: {'; '.join(clauses)}."

    @property
    def order(self) -> EpochBatches | StepBatches:
        """The positions of each training batch."""
        trainer = self.trainer
        frames = self.options.frames
        count = self._count("train")
        clips = count if count == ENDLESS else count // frames
        order = Order(clips, self.options.batch_size // frames, self.seed, frames=frames)
        if trainer is None:
            return EpochBatches(order)
        order = replace(
            order,
            accumulate=trainer.accumulate_grad_batches,
            rank=trainer.global_rank,
            world_size=trainer.world_size,
        )
        epochs = EpochBatches(order, trainer)
        counts_steps = trainer.max_steps > 0 and trainer.max_epochs == -1
        interval = trainer.val_check_interval
        # Lightning refuses to validate at an interval that is longer than an epoch.
        needs_long_epoch = isinstance(interval, int) and interval > len(epochs)
        if counts_steps and (self.one_epoch or needs_long_epoch):
            return StepBatches(order, trainer)
        return epochs

    def reached(self, split: Split) -> Sequence[int]:
        """Returns the positions that the Trainer will read.

        A short run misses some training scenes.
        """
        count = len(self.scenes(split))
        steps = self.trainer.max_steps if self.trainer else -1
        if split != "train" or not 0 < steps * self.options.batch_size < count < ENDLESS:
            return range(count)

        of_all_ranks = replace(self.order.order, accumulate=1, rank=0, world_size=1)
        return sorted(next(of_all_ranks.passes(0, steps * of_all_ranks.batch_size)))

    def train_dataloader(self) -> DataLoader[Batch]:
        return self._trainer_loader("train", self.order, self.workers)

    def val_dataloader(self) -> DataLoader[Batch]:
        return self._scoring_loader("val")

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._scoring_loader("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        """Returns the test split. Lightning shares it among the ranks, with no padding."""
        self._count("test")
        scenes = NumberedScenes(self.scenes("test"))
        return DataLoader(scenes, batch_size=self._scoring_size(), collate_fn=collate)

    def in_order(
        self, split: Split, rank: int = 0, world_size: int = 1, limit: int | None = None
    ) -> DataLoader[Batch]:
        """Returns a split, or its first `limit` scenes, on the CPU.

        Ranks take whole batches in turn.
        """
        count = len(range(self._count(split))[:limit])
        return self.loader(split, batches_in_order(count, self._scoring_size())[rank::world_size])

    def loader(
        self, split: Split, batches: Iterable[list[int]], workers: int = 0
    ) -> DataLoader[Batch]:
        """Returns the scenes at these positions, on the CPU."""
        self._count(split)
        return scene_loader(
            BatchSet(self._splits[split], self.options.batch_size), batches, workers
        )

    def _scoring_loader(self, split: Split) -> DataLoader[Batch]:
        ranks = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        batches = ScoringBatches(self._count(split), self._scoring_size(), *ranks)
        return self._trainer_loader(split, batches)

    def _trainer_loader(
        self, split: Split, batches: Iterable[list[int]], workers: int = 0
    ) -> DataLoader[Batch]:
        gpu = self._gpu()
        stays_on_gpu = self.keeps_on_device and self.fits(split) and not (workers or self.transform)
        device = gpu if stays_on_gpu else None
        batch_set = BatchSet(
            self._splits[split],
            self.options.batch_size,
            device,
            self.transform,
            self.options.augment,
            self.in_place_of_reading,
        )
        return scene_loader(batch_set, batches, workers, pin_memory=bool(gpu and not device))

    def _gpu(self) -> torch.device | None:
        device = self.trainer.strategy.root_device if self.trainer else None
        return device if device and device.type == "cuda" else None

    def _scoring_size(self) -> int:
        pixels = _GPU_SCORING_PIXELS if self._gpu() else _CPU_SCORING_PIXELS
        return self.options.eval_batch_size or max(1, pixels // self.options.image_size**2)

    def _count(self, split: Split) -> int:
        require(len(self.scenes(split)), f"{self.options.origin} has no {split} images")
        return len(self.scenes(split))
