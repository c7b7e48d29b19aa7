"""Lists the files below a folder, and tells their kinds by their names."""

import os
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

_IMAGES = (
    *(".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm"),
    *(".jfif", ".jpe", ".jif", ".avif", ".pbm", ".pnm", ".jp2", ".tga"),
)
_UNREADABLE_PICTURES = (
    *(".heic", ".heif", ".jxl", ".svg", ".psd", ".exr", ".hdr", ".dcm", ".nii", ".nii.gz"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf"),
)
VIDEOS = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg")
_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_CONTAINERS = (".npy", ".npz", ".mat", ".pt", ".pkl", ".parquet", ".zip", ".tar", ".gz", ".tgz")


def natural_key(name: str) -> list[str]:
    """Sorts image_2 before image_10, the same on every system."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name]


def in_order_of_time(names: Sequence[str]) -> list[str]:
    """Sorts frames by the numbers in their names, such as 12 or 0.75, if only those differ.

    Frames that are named in any other way keep their order.
    """
    stems = {name: os.path.splitext(name)[0] for name in names}
    if len({_NUMBER.sub("0", stem) for stem in stems.values()}) > 1:
        return list(names)
    return sorted(names, key=lambda name: list(map(Decimal, _NUMBER.findall(stems[name]))))


def list_files(root: Path) -> list[str]:
    """Paths below `root`, relative and with '/', without hidden files and archive debris."""
    files: list[str] = []
    visited = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if os.path.realpath(folder) in visited:  # a link back up the tree
            subfolders.clear()
            continue
        visited.add(os.path.realpath(folder))
        subfolders[:] = sorted(x for x in subfolders if not x.startswith((".", "__MACOSX")))
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        files += [prefix + name for name in names if not name.startswith(".")]
    return sorted(files, key=natural_key)


def is_image(name: str) -> bool:
    """Says whether a file's ending is that of an image which can be read."""
    return name.lower().endswith(_IMAGES)


def is_unreadable_picture(name: str) -> bool:
    """Says whether a file's ending is that of an image format which cannot be read."""
    return name.lower().endswith(_UNREADABLE_PICTURES)


def unread_pictures(name: str) -> str | None:
    """Says why a file that may hold pictures is not read, or returns None for any other file."""
    suffix = Path(name).suffix.lower()
    if is_unreadable_picture(name):
        return f"{suffix} pictures cannot be read; convert them to PNG"
    if suffix in VIDEOS:
        return f"{suffix} videos are read only by `mvba predict --video`; save their frames"
    if suffix in _CONTAINERS or ".tfrecord" in name.lower():
        return "arrays and archives of this kind are not read; save them as images or as HDF5"
    return None
