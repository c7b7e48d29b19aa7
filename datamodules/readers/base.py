"""The contract of a reader, and the record of what it guessed."""

import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datamodules.discovery.names import matcher
from datamodules.options import DataOptions
from datamodules.readers.images import is_image
from datamodules.sample import SceneObject, Split
from datamodules.utils.errors import require


@dataclass
class Findings:
    guesses: dict[str, str] = field(default_factory=dict)  # by the option that overrides each
    left_out: dict[str, str] = field(default_factory=dict)  # why, by file
    warnings: dict[str, str] = field(default_factory=dict)  # one of each kind


@dataclass
class Source:
    """What a reader is given: a folder, the files below it, and what the user said of them."""

    root: Path
    files: list[str]
    options: DataOptions
    found: Findings = field(default_factory=Findings)

    @cached_property
    def images(self) -> list[str]:
        return list(filter(is_image, self.files))

    def chosen(self, option: str, among: Sequence[str]) -> list[str] | None:
        """Those that the option names; None if it is not set."""
        if (patterns := getattr(self.options, option)) is None:
            return None
        for pattern in patterns:
            require(
                any(map(matcher([self.relative(pattern)]).match, among)),
                f"data.{option}: {pattern} matches no file of that kind below {self.root}",
            )
        return list(filter(matcher(map(self.relative, patterns)).match, among))

    def relative(self, pattern: str) -> str:
        """A path may also be given whole, or from the working folder."""
        whole, root = Path(os.path.abspath(Path(pattern).expanduser())), os.path.abspath(self.root)
        is_inside = whole.is_relative_to(root) and not os.path.exists(self.root / pattern)
        is_inside |= Path(pattern).is_absolute() and whole.is_relative_to(root)
        return whole.relative_to(root).as_posix() if is_inside else pattern

    def guess(self, option: str, text: str) -> None:
        if getattr(self.options, option) in (None, "auto"):
            self.found.guesses[option] = text

    def leave_out(self, names: Iterable[str], why: str) -> None:
        self.found.left_out |= {name: why for name in names if name not in self.found.left_out}

    def warn(self, kind: str, text: str) -> None:
        self.found.warnings.setdefault(kind, text)


class Item(NamedTuple):
    """A scene at its stored size."""

    image: Image.Image
    ids: NDArray[np.integer] | None = None  # 0 for the background, IGNORE, or any id of an object
    objects: tuple[SceneObject, ...] = ()
    classes: Mapping[int, str] = {}  # by id


class Reader:
    """One way of storing scenes. It lists them at once and reads them on demand.

    Lists other than `names` may stay empty. Splits then come from the names.
    """

    description: str
    takes = "images masks"  # the options that act on it, besides those of size and splits
    names: list[str]  # unique, and unchanged when other scenes are added
    given_splits: Sequence[Split | None] = ()  # what the format itself says
    origins: Sequence[str] = ()  # the annotation file or HDF5 group of each
    videos: Sequence[str] = ()  # the video that each is a frame of
    lots: Sequence[str] = ()  # what is hashed to hold one out, if not its path
    has_masks = True

    def __init__(self, source: Source) -> None:
        self.source, self.root = source, source.root

    @classmethod
    def recognises(cls, source: Source) -> bool:
        raise NotImplementedError

    def read(self, index: int) -> Item:
        raise NotImplementedError

    def signature(self, index: int) -> object:
        """Something cheap that changes with the image, such as the file's size."""
        return (self.root / self.names[index]).stat().st_size

    def annotations(self) -> Iterable[str]:
        """The files that the masks come from."""
        return ()

    def mask_digests(self) -> Mapping[str, int | None]:
        return {name: self.mask_digest(name) for name in self.annotations()}

    def mask_digest(self, name: str) -> int | None:
        path = self.root / name
        return zlib.crc32(path.read_bytes()) if path.is_file() else None
