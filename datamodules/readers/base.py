"""The contract of a reader."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datamodules.discovery.names import folder_of
from datamodules.discovery.source import Source
from datamodules.sample import Properties, SceneObject, Split


class Item(NamedTuple):
    """A scene at its stored size."""

    image: Image.Image
    ids: NDArray[np.integer] | None = None  # 0 for the background, IGNORE, or any id of an object
    objects: tuple[SceneObject, ...] = ()
    classes: Mapping[int, str] = {}  # by id
    properties: Mapping[int, Properties] = {}  # by id


class Reader:
    """Reads one way of storing scenes. It lists them at once, and reads them on demand.

    Its constructor sets `names`. The other lists, which have an entry for each scene, may stay
    empty. It tells its `source` of each file that it leaves out or uses as metadata.
    """

    description: str
    takes = "images masks"  # the options that act on it, besides those of size and splits
    first_rules = 1  # runs that began under older rules do not have this reader
    has_masks = True
    ids_last = False  # whether an object has one id in all frames of a video
    knows_instances = True  # whether the format tells two objects of one class apart

    mask_arrays: Sequence[str] = ()  # inside files, for the inventory

    names: list[str]  # unique, and unchanged when other scenes are added
    given_splits: Sequence[Split | None] = ()  # what the format itself says
    origins: Sequence[str] = ()  # the annotation file or HDF5 group
    videos: Sequence[str] = ()  # the video that it is a frame of
    groups: Sequence[str] = ()  # what is hashed to hold it out, if that is not its path

    def __init__(self, source: Source) -> None:
        self.source = source
        self.root = source.root

    @classmethod
    def recognises(cls, source: Source) -> bool:
        raise NotImplementedError

    def read(self, index: int) -> Item:
        raise NotImplementedError

    def annotations(self) -> Iterable[str]:
        """The files that the masks come from."""
        return ()

    def file_of(self, index: int) -> str:
        """The file or array that holds a scene's image."""
        return self.names[index]

    def place_of(self, index: int) -> str:
        """Where a scene comes from, for messages."""
        return self.origins[index] if self.origins else f"{folder_of(self.names[index]) or '.'}/"

    def video_of(self, index: int) -> str:
        """The video that a scene is a frame of: what the layout says, or else its folder."""
        return self.videos[index] if self.videos else folder_of(self.names[index])

    def signature(self, index: int) -> object:
        """Something cheap that changes with the image, such as the file's size."""
        return (self.root / self.file_of(index)).stat().st_size

    def mask_digests(self) -> Mapping[str, int | None]:
        return {name: self.mask_digest(name) for name in self.annotations()}

    def mask_digest(self, name: str) -> int | None:
        path = self.root / name
        return zlib.crc32(path.read_bytes()) if path.is_file() else None
