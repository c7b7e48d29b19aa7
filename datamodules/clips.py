"""Clips: synthetic ones, and the videos of a stored set."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from PIL import Image

from datamodules.discovery.files import natural_key
from datamodules.options import DataOptions
from datamodules.readers.base import Item
from datamodules.readers.stored import StoredData, StoredScenes
from datamodules.sample import Split
from datamodules.synthetic.moving import moving_scenes
from datamodules.utils.errors import require


class Clip(NamedTuple):
    """Its frames are read one at a time. An object has the same id in all of them."""

    name: str
    frames: Callable[[], Iterator[Item]]
    rows: Sequence[int] = ()  # of its frames, in a stored set
    frame_names: Sequence[str] = ()  # if its frames are files


def synthetic_clips(options: DataOptions, split: Split, count: int) -> list[Clip]:
    """Returns the first `count` synthetic clips of a split."""
    options.require_synthetic_clips()

    return [Clip(str(n), partial(_synthetic_frames, options, split, n)) for n in range(count)]


def _synthetic_frames(options: DataOptions, split: Split, index: int) -> Iterator[Item]:
    for scene in moving_scenes(options, split, index):
        yield Item(Image.fromarray(scene.image), scene.mask)


def stored_clips(data: StoredData, split: Split) -> list[Clip]:
    """Returns a clip for each stored video of a split."""
    videos = _videos(data, split)
    return [Clip(name, partial(map, data.item, rows), rows) for name, rows in videos.items()]


def require_video_masks(data: StoredData, split: Split) -> None:
    """Raises unless the data's masks give an object one value in all frames."""
    origin = data.options.origin
    for reader in data.labelled_readers():
        require(
            reader.ids_last,
            f"{origin}: video scores need masks in which an object keeps its value from frame to "
            f"frame, as in DAVIS or MOVi; this is read as {reader.description}",
        )
    videos = _videos(data, split).values()
    if not videos:
        return
    require(
        any(len(rows) > 1 for rows in videos),
        f"{origin}: video scores need a folder of frames for each video, or a manifest with the "
        "columns video and frame",
    )
    mask_counts = [sum(bool(data.records[row].masks) for row in rows) for rows in videos]
    require(
        max(mask_counts) != 1,
        f"{origin}: no {split} video has masks on more than one frame, so none can score tracking",
    )


def stored_frames(data: StoredData, split: Split) -> StoredScenes:
    """Returns one split of stored videos, as scenes.

    The training split cuts each video into clips of `data.frames` frames, of which the last may
    overlap the one before. The other splits hold each video's first frame with a mask.
    """
    length = data.options.frames
    videos = _videos(data, split)
    if split != "train":
        require(
            not videos or videos.keys() - _videos(data, "train").keys(),
            f"data.frames is {length}, but every {split} video of {data.root} is trained on too; "
            "give each video a folder of its own, or for loose images set data.frames to 1",
        )
        return StoredScenes(data, [_first_with_mask(data, rows) for rows in videos.values()])

    clip_rows = []
    for rows in (rows for rows in videos.values() if len(rows) >= length):
        for first in range(0, len(rows), length):
            start = min(first, len(rows) - length)
            clip_rows += rows[start : start + length]
    require(
        clip_rows or not videos,
        f"data.frames: no training video of {data.options.origin} has {length} frames",
    )
    return StoredScenes(data, clip_rows)


def _first_with_mask(data: StoredData, rows: list[int]) -> int:
    return next((row for row in rows if data.records[row].masks), rows[0])


def _videos(data: StoredData, split: Split) -> dict[str, list[int]]:
    """Returns the rows of each video's frames, in the order of time."""
    videos = defaultdict(list)
    for row in data.splits[split].rows:
        record = data.records[row]
        videos[record.video or record.image].append(row)

    def time_of(row: int) -> tuple[int, list[str]]:
        return data.records[row].frame or 0, natural_key(data.records[row].image)

    return {name: sorted(videos[name], key=time_of) for name in sorted(videos)}
