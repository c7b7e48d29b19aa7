"""A user's own clips to track: a video file, an animated image, or a folder of frames."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from datamodules.clips import Clip
from datamodules.discovery.files import (
    in_order_of_time,
    is_image,
    is_unreadable_picture,
    list_files,
    unread_pictures,
)
from datamodules.discovery.names import MASK_WORDS, PASS_WORDS, brief, folder_of, stem, words
from datamodules.readers.base import Item
from datamodules.readers.images import MAX_PIXELS, read_frames, read_image
from datamodules.utils.errors import InputError, first_line, require

_SECONDS_OF_SLACK = 0.25  # by which a file's stated length may pass that of its content


def clip_at(path: Path) -> Clip:
    """Opens a video file, an animated image or a folder of frames as a clip."""
    require(path.exists(), f"{path}: no such clip")
    if path.is_file():
        read = read_frames if is_image(path.name) else _video_frames
        return Clip(path.stem, lambda: map(Item, read(path)))
    names = _frame_files(path)
    return Clip(
        path.resolve().name,
        lambda: (Item(read_image(path / name)) for name in names),
        frame_names=[stem(name.rpartition("/")[2]) for name in names],
    )


def _frame_files(folder: Path) -> list[str]:
    """Returns the frames in the order of time, without the masks and render passes beside them."""
    pictures = [x for x in list_files(folder) if is_image(x) or is_unreadable_picture(x)]
    frames = [name for name in pictures if not (MASK_WORDS | PASS_WORDS) & set(words(name))]
    frames = frames or pictures
    require(frames, f"{folder}: holds no frames")
    for name in frames:
        require(is_image(name), f"{folder / name}: {unread_pictures(name)}")

    folders = list(dict.fromkeys(folder_of(name) or "." for name in frames))
    require(
        len(folders) == 1, f"{folder}: holds frames in {brief(folders)}; name each clip's folder"
    )
    first_by_pattern = {}
    for name in reversed(frames):
        first_by_pattern[re.sub(r"\d+", "0", stem(name).lower())] = name
    require(
        len(first_by_pattern) == 1 or len(first_by_pattern) == len(frames),
        f"{folder}: {brief(sorted(first_by_pattern.values()))} are named unlike, so the order of "
        "the frames is unclear; keep one clip's frames in a folder of their own",
    )
    stems = list(map(stem, frames))
    require(len(set(stems)) == len(stems), f"{folder}: holds some frames in two formats")
    return in_order_of_time(frames)


def _video_frames(path: Path) -> Iterator[Image.Image]:
    try:
        import av
    except ImportError as error:
        raise InputError(f"{path}: reading videos needs `pip install av`") from error

    # We open the file ourselves, so that a playlist cannot make the decoder fetch anything.
    options = {"protocol_whitelist": "", "max_pixels": str(MAX_PIXELS)}
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", options=options, metadata_errors="ignore") as video,
        ):
            is_cover = av.stream.Disposition.attached_pic
            streams = [x for x in video.streams.video if not x.disposition & is_cover]
            require(streams, f"{path}: it has no video stream")
            yield from _decoded(path, video, streams[0])
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"{path}: not a readable video ({first_line(error)})") from error


def _decoded(path: Path, video: Any, stream: Any) -> Iterator[Image.Image]:
    """Yields the frames of one stream. A file that holds less than it says is an error."""
    _require_size(path, stream)
    packets = 0
    last_second = 0.0  # of any stream, since the sound may outlast the pictures
    for packet in video.demux():
        time = packet.dts if packet.pts is None else packet.pts
        if packet.size and time is not None:
            last_second = max(
                last_second, float((time + (packet.duration or 0)) * packet.time_base)
            )
        if packet.stream is not stream:
            continue

        require(
            not packet.is_corrupt, f"{path}: it ends early or is damaged, after {packets} frames"
        )
        packets += bool(packet.size)
        if video.format.name == "avi" and packet.dts is not None:  # it counts dropped frames too
            packets = max(packets, packet.dts + 1)
        for frame in packet.decode():
            _require_size(path, frame)
            require(not frame.is_corrupt, f"{path}: it is damaged, near frame {packets}")
            yield _as_shown(frame, stream)

    advice = "was it copied or downloaded whole?"
    require(
        packets >= stream.frames,
        f"{path}: it ends early, after {packets:,} of {stream.frames:,} frames; {advice}",
    )
    seconds = (video.duration or 0) / 10**6
    require(
        stream.frames or not last_second or last_second + _SECONDS_OF_SLACK >= seconds,
        f"{path}: it ends early, after {last_second:.1f} of {seconds:.1f} seconds; {advice}",
    )


def _require_size(path: Path, frame: Any) -> None:
    require(
        frame.width * frame.height <= MAX_PIXELS,
        f"{path}: its frames of {frame.width} x {frame.height} are over the limit of "
        f"{MAX_PIXELS:,} pixels",
    )


def _as_shown(frame: Any, stream: Any) -> Image.Image:
    """Converts a frame as a player shows it.

    Its `info` has its `duration` in milliseconds, and the `pixel_aspect`, width over height.
    """
    pixels = frame.to_ndarray(format="rgb24")
    aspect = float(stream.sample_aspect_ratio or 1)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is not None:
        # A player shows the point (x, y) at (a x + c y, b x + d y).
        (a, b), (c, d) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2].tolist()
        if abs(b) > abs(a):
            pixels = pixels.swapaxes(0, 1)
            aspect = 1 / aspect
            a, d = c, b
        if a < 0:
            pixels = pixels[:, ::-1]
        if d < 0:
            pixels = pixels[::-1]

    image = Image.fromarray(np.ascontiguousarray(pixels))
    image.info["pixel_aspect"] = aspect
    if rate := stream.average_rate or stream.guessed_rate:
        image.info["duration"] = 1000 / float(rate)
    return image
