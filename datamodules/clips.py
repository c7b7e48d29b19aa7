"""Clips: drawn ones, the videos of a stored set, and a user's own files."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from datamodules.discovery.files import is_image, list_files
from datamodules.discovery.names import brief, folder_of
from datamodules.options import DataOptions
from datamodules.readers.base import Item, Reader
from datamodules.readers.images import read_frames, read_image
from datamodules.readers.stored import StoredData, StoredScenes
from datamodules.sample import Split
from datamodules.synthetic.moving import moving_scenes
from datamodules.utils.errors import InputError, first_line, require

Member = tuple[Reader, int]


class Clip(NamedTuple):
    """Its frames are read one at a time. An object has the same id in all of them."""

    name: str
    frames: Callable[[], Iterator[Item]]


def drawn_clips(options: DataOptions, split: Split, count: int) -> list[Clip]:
    options.require_drawn_clips()

    return [Clip(str(n), partial(_drawn_frames, options, split, n)) for n in range(count)]


def _drawn_frames(options: DataOptions, split: Split, index: int) -> Iterator[Item]:
    for scene in moving_scenes(options, split, index):
        yield Item(Image.fromarray(scene.image), scene.mask)


def stored_clips(data: StoredData, split: Split) -> list[Clip]:
    return [
        Clip(name, partial(map, frames[0][0].read, [index for _, index in frames]))
        for (_, name), frames in _videos(data.splits[split].members).items()
    ]


def require_video_masks(data: StoredData, split: Split) -> None:
    reader = data.reader
    require(
        reader.ids_last,
        f"{reader.root}: video scores need masks in which an object keeps its value from frame to "
        f"frame, as in DAVIS or MOVi; this is read as {reader.description}",
    )
    require(
        any(len(frames) > 1 for frames in _videos(data.splits[split].members).values()),
        f"{reader.root}: video scores need a folder of frames for each video",
    )


def stored_frames(data: StoredData, split: Split) -> StoredScenes:
    """One split of stored videos, as scenes.

    The training split cuts each video into clips of `data.frames` frames, of which the last may
    overlap the one before. The other splits hold the first frame of each video.
    """
    scenes = data.splits[split]
    length = scenes.options.frames
    by_name = _videos(scenes.members)
    videos = by_name.values()
    if split != "train":
        divided = by_name.keys() & _videos(data.splits["train"].members).keys()
        require(
            not divided,
            f"data.frames is {length}, but {scenes.reader.root} does not keep each video in a "
            "folder of its own and in one split; for loose images, set data.frames to 1",
        )
        return replace(scenes, members=[frames[0] for frames in videos])
    members = []
    for frames in (frames for frames in videos if len(frames) >= length):
        for first in range(0, len(frames), length):
            start = min(first, len(frames) - length)
            members += frames[start : start + length]
    require(
        members or not videos,
        f"data.frames: no training video of {scenes.reader.root} has {length} frames",
    )
    return replace(scenes, members=members)


def _videos(members: list[Member]) -> dict[tuple[str, str], list[Member]]:
    """The frames in order, by their root and the name of their video."""
    videos = defaultdict(list)
    for reader, index in sorted(members, key=lambda member: _in_order(member[0].names[member[1]])):
        videos[str(reader.root), reader.video_of(index)].append((reader, index))
    return dict(sorted(videos.items()))


def clip_at(path: Path) -> Clip:
    """A folder of frames, an animated image or a video file."""
    require(path.exists(), f"{path}: no such clip")
    if path.is_file():
        read = read_frames if is_image(path.name) else _video_frames
        return Clip(path.stem, lambda: map(Item, read(path)))
    names = sorted(filter(is_image, list_files(path)), key=_in_order)
    require(names, f"{path}: holds no frames")
    folders = list(dict.fromkeys(folder_of(name) or "." for name in names))
    require(len(folders) == 1, f"{path}: holds frames in {brief(folders)}; name each clip's folder")
    return Clip(path.resolve().name, lambda: (Item(read_image(path / name)) for name in names))


def _in_order(name: str) -> list[str | int]:
    """So that frame 10 comes after frame 9."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _video_frames(path: Path) -> Iterator[Image.Image]:
    try:
        import av
    except ImportError as error:
        raise InputError(f"{path}: reading videos needs `pip install 'mvba[video]'`") from error
    try:
        # Opened by us, so that a playlist cannot make the decoder fetch anything.
        with (
            path.open("rb") as file,
            av.open(file, "r", options={"protocol_whitelist": ""}) as video,
        ):
            require(video.streams.video, f"{path}: it has no video stream")
            for frame in video.decode(video=0):
                yield frame.to_image().rotate(frame.rotation, expand=True)  # type: ignore[no-untyped-call]
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"{path}: not a readable video ({first_line(error)})") from error
