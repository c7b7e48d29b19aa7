"""Which scenes must stay on one side when a split is held out: frames and copies of one source."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence

from datamodules.discovery.names import folder_of, is_plain, stem
from datamodules.discovery.source import Source
from datamodules.utils.errors import require

# What Roboflow, augmentation scripts and file managers add to the name of a copy.
_COPY_ENDING = re.compile(
    r"(\.rf\.[0-9a-f]{8,}|[ _-]+(aug(mented)?|copy|[hv]?flip(ped)?|rot(ated?)?)[ _-]*\d*)+$",
    re.IGNORECASE,
)
_FRAME = re.compile(r"(.+?)[_/ -]*frame[_ -]?\d+\D*", re.IGNORECASE)
_ROBOFLOW_FRAME = re.compile(r"(.+_(?:mp4|mov|avi|mkv))-\d+_\w+", re.IGNORECASE)


def group_names(source: Source, names: Sequence[str], videos: Sequence[str]) -> list[str]:
    """Returns the name of each scene's group. `videos` are those that the layout itself gives.

    A name leaves out the folders that say nothing of the image, so that it is the same from
    whichever level the data is opened.
    """
    telling_parts = []
    for name in names:
        *folders, file = name.split("/")
        telling_parts.append([*(folder for folder in folders if not is_plain(folder)), file])
    shared = posixpath.commonprefix([parts[:-1] for parts in telling_parts] or [[]])  # type: ignore[arg-type]
    paths = ["/".join(parts[len(shared) :]) for parts in telling_parts]

    if source.options.group_by == "image":
        return paths
    if source.options.group_by == "folder":
        folders = list(map(folder_of, paths))
        require(len(set(folders)) > 1, "data.group_by: all training images are in one folder")
        return folders

    groups = list(videos) or _videos(paths)
    if videos and all(video == folder_of(name) for video, name in zip(videos, names, strict=True)):
        groups = list(map(folder_of, paths))
    if 1 < len(set(groups)) < len(paths):
        source.guess("group_by", f"{len(set(groups)):,} videos, each kept in one split")
        return groups
    originals = [original_of(path) for path in paths]
    if source.has_newest_rules and 1 < len(set(originals)) < len(paths):
        source.guess("group_by", f"{len(set(originals)):,} pictures, each kept with its copies")
        return originals
    source.guess("group_by", "image")
    return paths


def original_of(name: str) -> str:
    """The name of the picture or video that a file is a copy or a frame of, or else its own."""
    original = _COPY_ENDING.sub("", stem(name))
    frame = _ROBOFLOW_FRAME.fullmatch(original) or _FRAME.fullmatch(original)
    return frame[1] if frame else original


def _videos(paths: list[str]) -> list[str]:
    """Frames are called so, or have like numbers in many folders. Classes are not numbered."""
    called_frames = [match[1] for match in map(_FRAME.fullmatch, paths) if match]
    if len(called_frames) == len(paths):
        return called_frames
    folders = list(map(folder_of, paths))
    file_names = Counter(path.rpartition("/")[2] for path in paths)
    names_recur = sum(count for count in file_names.values() if count > 1) > len(paths) / 2
    are_padded = all(re.search(r"(?<!\d)\d{3,}", name) for name in file_names)
    are_numbered = all(re.search(r"\d|vid|seq|clip", folder.lower()) for folder in set(folders))
    return folders if names_recur and (are_padded or are_numbered) else paths
