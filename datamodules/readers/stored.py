"""What all stored layouts share: splitting, sizing and checking."""

import hashlib
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datamodules.options import DataOptions
from datamodules.readers.images import fit_image, fit_mask
from datamodules.sample import SPLITS, Scene, SceneObject, Split
from datamodules.support.cores import usable_cores
from datamodules.support.draws import stable_hash
from datamodules.support.errors import InputError

_SPLIT_WORDS: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


class Item(NamedTuple):
    """A scene at its stored size."""

    image: Image.Image
    ids: NDArray[np.integer] | None = None
    objects: tuple[SceneObject, ...] = ()


class Layout(Protocol):
    """One way of storing scenes. It lists them at once and reads them on demand."""

    description: str
    names: list[str]  # unique, and unchanged when other scenes are added
    given_splits: list[Split | None]  # None where the data does not say

    def read(self, index: int) -> Item: ...

    def signature(self, index: int) -> object:
        """Something cheap that changes with the content, such as the file's size."""


def named_split(names: Iterable[str]) -> Split | None:
    """The split that the first such name stands for: 'train', 'val2017', 'instances_test'."""
    for name in names:
        words = re.findall("[a-z]+", name.lower())
        for word in words[-1:] + words[:1]:
            if word in _SPLIT_WORDS:
                return _SPLIT_WORDS[word]
    return None


@dataclass
class StoredScenes:
    layout: Layout
    members: list[int]
    options: DataOptions

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> Scene:
        image, ids, objects = self.layout.read(self.members[index])
        side, fit = self.options.image_size, self.options.fit
        if objects and ids is not None and image.size == (side, side):
            return Scene(np.array(image), ids.astype(np.int16), objects)
        mask = None if ids is None else fit_mask(ids, side, fit, self.name(index))
        return Scene(fit_image(image, side, fit), mask)

    def name(self, index: int) -> str:
        return self.layout.names[self.members[index]]


@dataclass
class StoredData:
    description: str
    splits: dict[Split, StoredScenes]

    def fingerprint(self) -> str:
        """Changes when a scene is added, removed, replaced or moved to another split."""
        digest = hashlib.sha256()
        for split, scenes in self.splits.items():
            for member in scenes.members:
                name, signature = scenes.layout.names[member], scenes.layout.signature(member)
                digest.update(f"{split}/{name}/{signature}\n".encode(errors="replace"))
        return digest.hexdigest()

    def check(self, splits: Iterable[Split] = SPLITS) -> None:
        """Read every scene once, so that a bad file is named now and not hours into a run."""

        def read(job: tuple[StoredScenes, int]) -> None:
            scenes, first = job
            for index in range(first, min(first + 64, len(scenes))):
                scenes[index]

        chosen = [self.splits[split] for split in splits]
        jobs = [(scenes, first) for scenes in chosen for first in range(0, len(scenes), 64)]
        pool = ThreadPoolExecutor(min(8, usable_cores()))
        try:
            list(pool.map(read, jobs))
        finally:
            pool.shutdown(cancel_futures=True)


def split_up(layout: Layout, options: DataOptions) -> StoredData:
    """Respect the splits that exist, and make the missing ones from a hash of each name.

    A scene's split then depends on its own name alone, so adding files moves no other.
    Without a test split, a validation split serves as one, as the benchmarks use it.
    """
    members: dict[Split | None, list[int]] = {split: [] for split in (*SPLITS, None)}
    for index, given in enumerate(layout.given_splits):
        members[given].append(index)
    notes = []
    if members["val"] and not members["test"]:
        members["test"], members["val"] = members["val"], []
        notes.append("its validation split is the test set")
    pool = sorted(members["train"] + members[None])
    lots = {index: stable_hash("split", layout.names[index]) / 2**63 for index in pool}
    held_out: list[tuple[Split, float, float]] = [("test", 0.0, 0.1), ("val", 0.1, 0.125)]
    for split, low, high in held_out:
        if members[split] or len(pool) < 2:
            continue
        # A handful of images may draw no such lot; then the nearest one is taken.
        taken = [index for index in pool if low <= lots[index] < high]
        members[split] = taken or [min(pool, key=lambda index: lots[index])]
        pool = sorted(set(pool) - set(members[split]))
        notes.append(f"{split} held out by name")
    members["train"] = pool
    by_lot = sorted(members["val"], key=lambda index: stable_hash("val", layout.names[index]))
    members["val"] = sorted(by_lot[: options.val_scenes])
    if not layout.names:
        raise InputError(f"data.root: {options.root} holds no images")
    return StoredData(
        layout.description + (f" ({'; '.join(notes)})" if notes else ""),
        {split: StoredScenes(layout, members[split], options) for split in SPLITS},
    )
