"""A torch Dataset of the user's, as records. Its items are what a user's loader may give."""

import itertools
import pickle
import random
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from datamodules.discovery.source import Source
from datamodules.manifest import Record
from datamodules.readers.base import Item, Reader, with_values
from datamodules.readers.masks import RawMask, guess_void, spread_over
from datamodules.readers.signatures import shows_the_same
from datamodules.sample import IGNORE, SPLITS, image_and_mask
from datamodules.utils.errors import InputError, first_line, require
from datamodules.utils.plugins import ComponentSpec
from datamodules.utils.random_streams import stable_hash

_MAX_ITEMS = 10**7
_COMPARED = 3  # the first items of two splits
_MARKED = 32  # the records that the fingerprint reads
_FORM = (
    "an item must be a float image 3 x H x W in [0, 1], (image, mask), or a mapping with `image` "
    "and `mask`; a mask is H x W whole numbers, and a clip has an axis of time before these"
)
_GLOBAL_GENERATORS = threading.Lock()


class _Frames(NamedTuple):
    """One item. An image is a clip of one frame."""

    pixels: NDArray[np.uint8]  # T x H x W x 3
    masks: NDArray[np.integer] | None  # T x H x W
    is_clip: bool

    def checksum(self) -> int:
        masks = b"" if self.masks is None else self.masks.tobytes()
        return zlib.crc32(self.pixels.tobytes() + masks)


@contextmanager
def _seeded(*key: object) -> Iterator[None]:
    """Seeds torch's, NumPy's and Python's generators, and puts their states back afterwards."""
    seed = stable_hash("dataset", *key) % 2**32
    with _GLOBAL_GENERATORS:
        states = torch.get_rng_state(), np.random.get_state(), random.getstate()
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            torch.set_rng_state(states[0])
            np.random.set_state(states[1])
            random.setstate(states[2])


def _state_of_generators() -> bytes:
    return torch.get_rng_state().numpy().tobytes() + pickle.dumps(
        (np.random.get_state(), random.getstate())
    )


class OwnDataset(Reader):
    """A record is called train[3], or train[3, 0] if it is a frame of a clip.

    Each item is read under a seed of its own. In training that is new for each draw, so random
    transforms vary as usual, and a resumed run sees what an unbroken one would.
    """

    layout = "dataset"
    takes = "ignore"
    ids_last = True
    names_tell = False
    is_random = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        given = source.options.dataset
        # It comes before `_sets`, since a worker must import the class before it unpickles them.
        self.spec = ComponentSpec("data.dataset", str(given.class_path), Dataset, given.init_args)
        self.description = f"the Dataset {self.spec.kind.__name__}"
        require("split" not in given.init_args, "data.dataset.init_args: `split` is set by mvba")
        self._sets: dict[str, Any] = {}
        self._build_splits()
        self.splits_given = [split for split in SPLITS if len(self._sets[split])]
        require(self.splits_given, f"{self.spec.title} is empty in every split")
        self._unrepeatable: set[str] = set()
        # The last item is kept, since a clip's frames are asked for in turn.
        self._last: tuple[object, _Frames | None] = None, None

    def _build_splits(self) -> None:
        """Gives each split's constructor a seed of its own, unless they divide one pool.

        A constructor that divides a pool, as `random_split` does, needs one seed for all splits. It
        shows that: under one seed, two splits draw just the same numbers, and get different scenes.
        """
        built = {split: self._build(split, "train") for split in SPLITS}
        self._sets = {split: dataset for split, (dataset, _) in built.items()}
        with _seeded(self.source.options.seed):
            if all(state == _state_of_generators() for _, state in built.values()):
                return
        for first, second in itertools.combinations([x for x in SPLITS if len(self._sets[x])], 2):
            if built[first][1] == built[second][1] and not self._start_alike(first, second):
                return
        self._sets |= {split: self._build(split, split)[0] for split in ("val", "test")}

    def _start_alike(self, first: str, second: str) -> bool:
        """Returns whether two splits begin with the same scenes, up to any noise that training
        adds.
        """

        def is_same(index: int) -> bool:
            a, b = (self._item(split, index, seed_of="train") for split in (first, second))
            if a.masks is not None and b.masks is not None:
                return np.array_equal(a.masks, b.masks)
            return shows_the_same(Image.fromarray(a.pixels[0]), Image.fromarray(b.pixels[0]))

        return any(
            map(is_same, range(min(_COMPARED, len(self._sets[first]), len(self._sets[second]))))
        )

    def _seed_of(self, split: str) -> tuple[object, ...]:
        """Returns what sets the random numbers of this split apart from those of the others."""
        seed = self.source.options.seed
        return (seed,) if split == "train" else (seed, split)

    def _build(self, split: str, seed_of: str) -> tuple[Any, bytes]:
        """Builds a split's Dataset, and also returns the state in which its constructor left the
        global generators.
        """
        with _seeded(*self._seed_of(seed_of)):
            dataset = self.spec.build(
                "a constructor that takes split='train', 'val' or 'test'; a split may be empty",
                split=split,
            )
            state = _state_of_generators()
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise self.spec.error("needs __len__ and __getitem__, so that a run can be resumed")
        if len(dataset) > _MAX_ITEMS:
            raise self.spec.error(f"has more {split} items than the limit of {_MAX_ITEMS:,}")
        return dataset, state

    def records(self) -> list[Record]:
        return [record for split in self.splits_given for record in self._records_of(split)]

    def _records_of(self, split: str) -> Iterator[Record]:
        first = self._item(split, 0)
        self._check_repeatable(split, first)
        wants_clips = self.source.options.frames > 1
        if first.is_clip and not wants_clips:
            raise self.spec.error("gives clips; set data.frames, or evaluate with --video")
        if wants_clips and not first.is_clip:
            raise self.spec.error("gives single images, and data.frames asks for clips")

        for index in range(len(self._sets[split])):
            name = f"{split}[{index}]"
            masks = () if first.masks is None else (name,)
            if not first.is_clip:
                yield Record(name, masks, split, layout=self.layout)
                continue
            # Training clips are taken to be of one length, which saves a pass at each start.
            clip = first if split == "train" else self._item(split, index)
            for frame in range(len(clip.pixels)):
                image = f"{split}[{index}, {frame}]"
                yield Record(image, masks, split, video=name, frame=frame, layout=self.layout)

    def _check_repeatable(self, split: str, first: _Frames) -> None:
        if self._item(split, 0).checksum() == first.checksum():
            return
        problem = f"gives another {split} item each time, from a generator of its own"
        advice = "draw from the global one of torch, NumPy or `random`"
        if split != "train":
            raise self.spec.error(f"{problem}, so no score would repeat; {advice}")
        self._unrepeatable.add(split)
        self.source.warn("noise", f"{self.spec.title} {problem}; for an exact resume, {advice}")

    def _item(self, split: str, index: int, key: object = None, seed_of: str = "") -> _Frames:
        try:
            with _seeded(*self._seed_of(seed_of or split), index, key):
                return _as_frames(self._sets[split][index])
        except Exception as error:  # a user's code may raise anything
            where = f"{self.spec.title}, item {index} of {split}"
            if isinstance(error, InputError):
                raise InputError(f"{where}: {error}") from error
            raise InputError(f"{where}: {type(error).__name__} ({first_line(error)})") from error

    def _frames_of(self, record: Record, key: object = None) -> _Frames:
        wanted = (*_split_and_index(record), key)
        last_wanted, frames = self._last  # read once, since threads share it
        if frames is None or last_wanted != wanted:
            frames = self._item(*wanted)
            self._last = wanted, frames
        return frames

    def draw(self, record: Record, key: object = None) -> Item:
        frames = self._frames_of(record, key)
        frame = record.frame or 0
        if frames.is_clip and _split_and_index(record)[0] == "train":
            length = len(self._first_training_clip.pixels)
            require(
                len(frames.pixels) == length,
                f"{self.spec.title}: {record.video} has {len(frames.pixels)} frames, and train[0] "
                f"has {length}; training clips must have one length",
            )
        image = Image.fromarray(frames.pixels[frame])
        if frames.masks is None:
            return Item(image)
        mask = frames.masks[frame]
        return Item(image, np.where(RawMask(mask).where(record.ignore or ()), IGNORE, mask))

    def completed(self, records: list[Record]) -> list[Record]:
        """Finds the value that marks void, such as VOC's 255, as for masks in files."""

        def guess() -> list[str]:
            sample = spread_over([record for record in records if record.masks])
            masks = [self._frames_of(record).masks for record in sample]
            as_raw = [RawMask(x[0].clip(min=0)) for x in masks if x is not None]
            return guess_void(self.source, as_raw, are_classes=False)

        return with_values(self.source, records, "ignore", guess)

    @cached_property
    def _first_training_clip(self) -> _Frames:
        return self._item("train", 0)

    def image(self, record: Record) -> Image.Image:
        return self.draw(record).image

    def group_of(self, record: Record) -> str:
        return record.video or record.image

    def image_fingerprints(self, records: Sequence[Record]) -> list[object]:
        """Checksums of a few evenly spaced items, by which a resume knows the same Dataset."""
        file_fingerprints: list[object] = [None] * len(records)
        for number in range(0, len(records), max(1, len(records) // _MARKED)):
            split, _ = _split_and_index(records[number])
            if split not in self._unrepeatable:
                file_fingerprints[number] = self._frames_of(records[number]).checksum()
        return file_fingerprints

    def mask_files(self, record: Record) -> Iterable[str]:
        return ()


def _split_and_index(record: Record) -> tuple[str, int]:
    """Reads a record's split and index: both train[3] and train[3, 0] give ("train", 3)."""
    split, _, numbers = record.image.removesuffix("]").partition("[")
    return split, int(numbers.partition(",")[0])


def _as_frames(item: Any) -> _Frames:
    """Converts an item of the Dataset to arrays.

    A class label in the place of a mask, as torchvision's data sets give it, is left out.
    """
    image, mask = image_and_mask(item)
    is_array = isinstance(image, torch.Tensor | np.ndarray)
    require(is_array, f"its image is a {type(image).__name__}; {_FORM}")

    images = torch.as_tensor(image).detach().cpu()
    is_clip = images.ndim == 4
    has_colours = images.ndim in (3, 4) and images.shape[-3] == 3 and images.numel()
    require(has_colours, f"its image has shape {tuple(images.shape)}, not 3 x H x W")
    require(
        images.is_floating_point() and images.min() >= -0.01 and images.max() <= 1.01,
        "its image must be floats in [0, 1]; divide 8-bit pixels by 255, and do not normalise them",
    )
    images = images if is_clip else images[None]
    pixels = (255 * images.float().clamp(0, 1)).round().byte().permute(0, 2, 3, 1).contiguous()
    return _Frames(pixels.numpy(), _as_masks(mask, pixels.shape[:3]), is_clip)


def _as_masks(mask: Any, shape: torch.Size) -> NDArray[np.integer] | None:
    require(not isinstance(mask, Image.Image), "its mask is a PIL image, and must be a tensor")
    if not isinstance(mask, torch.Tensor | np.ndarray) or mask.ndim < 2:
        return None

    masks = torch.as_tensor(mask).cpu()
    expected = [length for length in shape if length > 1]
    require(
        list(masks.squeeze().shape) == expected and not masks.is_floating_point(),
        f"its mask must be whole numbers of shape {tuple(expected)}, with one for each object, "
        f"and not {masks.dtype} {tuple(masks.shape)}",
    )
    return masks.long().clamp(min=IGNORE).reshape(shape).numpy()
