"""Which scenes must stay on one side when a split is held out: frames and copies of one source."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence

from datamodules.discovery.names import folder_of, is_plain, stem
from datamodules.discovery.source import Source
from datamodules.manifest import Record
from datamodules.utils.errors import require

# What Roboflow, augmentation scripts and file managers add to the name of a copy.
_COPY_ENDING = re.compile(
    r"(\.rf\.[0-9a-f]{8,}|[ _-]+(aug(mented)?|copy|[hv]?flip(ped)?|rot(ated?)?)[ _-]*\d*)+$",
    re.IGNORECASE,
)
_FRAME = re.compile(r"(.+?)[_/ -]*frame[_ -]?(\d+)\D*", re.IGNORECASE)
_ROBOFLOW_FRAME = re.compile(r"(.+_(?:mp4|mov|avi|mkv))-(\d+)_\w+", re.IGNORECASE)


def group_names(source: Source, records: Sequence[Record], states_videos: bool) -> list[str]:
    """Returns the name of each record's group. With `states_videos`, its video is no guess.

    A name leaves out the folders that say nothing of the image, so that it is the same from
    whichever level the data is opened.
    """
    paths = distinctive_paths([record.image for record in records])
    if source.options.group_by == "image":
        return paths
    if source.options.group_by == "folder":
        folders = list(map(folder_of, paths))
        require(len(set(folders)) > 1, "data.group_by: all training images are in one folder")
        return folders

    as_listed = list(map(_listed_group, records, paths))
    guessed = {"videos": videos_by_name(paths), "pictures": list(map(original_of, paths))}
    for kind, groups in [] if states_videos else guessed.items():
        keeps_listed_whole = len(set(zip(as_listed, groups, strict=True))) == len(set(as_listed))
        if 1 < len(set(groups)) < len(paths) and keeps_listed_whole:
            source.guess("group_by", f"{len(set(groups)):,} {kind}, each kept in one split")
            return groups
    if 1 < len(set(as_listed)) < len(paths):
        source.guess("group_by", f"{len(set(as_listed)):,} groups, each kept in one split")
        return as_listed
    source.guess("group_by", "image")
    return paths


def _listed_group(record: Record, path: str) -> str:
    if record.video and record.video == folder_of(record.image):
        return record.group or folder_of(path)
    return record.group or record.video or path


def distinctive_paths(names: Sequence[str]) -> list[str]:
    """Leaves out folders such as `images` and `train`, and those that all the names share."""
    distinctive_parts = [without_plain_folders(name).split("/") for name in names]
    shared = posixpath.commonprefix([parts[:-1] for parts in distinctive_parts] or [[]])  # type: ignore[arg-type]
    return ["/".join(parts[len(shared) :]) for parts in distinctive_parts]


def without_plain_folders(name: str) -> str:
    """Removes folders with generic names, such as images/, from a path."""
    *folders, file = name.split("/")
    return "/".join([*(folder for folder in folders if not is_plain(folder)), file])


def without_copy_ending(name: str) -> str:
    """Strips the extension and the ending of an augmented copy: 'a_flipped.png' gives 'a'."""
    return _COPY_ENDING.sub("", stem(name))


def called_frame(name: str) -> tuple[str, int] | None:
    """Returns the video and the number, if a name says that it is a frame, as 'bear_frame_3.png'
    does.
    """
    original = without_copy_ending(name)
    match = _ROBOFLOW_FRAME.fullmatch(original) or _FRAME.fullmatch(original)
    match = match or _FRAME.fullmatch(f"./{original}")  # its video is the root
    return (match[1], int(match[2])) if match else None


def original_of(name: str) -> str:
    """Returns the name of the picture or video that a file is a copy or a frame of, or else its
    own.
    """
    frame = called_frame(name)
    return frame[0] if frame else without_copy_ending(name)


def videos_by_name(paths: list[str]) -> list[str]:
    """Returns each path's video, or else the path.

    Frames are called so, or have like numbers in many folders, as the images of classes do not.
    """
    called_frames = [match[1] for match in map(_FRAME.fullmatch, paths) if match]
    if len(called_frames) == len(paths):
        return called_frames
    folders = list(map(folder_of, paths))
    file_names = Counter(path.rpartition("/")[2] for path in paths)
    names_recur = sum(count for count in file_names.values() if count > 1) > len(paths) / 2
    are_padded = all(re.search(r"(?<!\d)\d{3,}", name) for name in file_names)
    are_numbered = all(re.search(r"\d|vid|seq|clip", folder.lower()) for folder in set(folders))
    return folders if names_recur and (are_padded or are_numbered) else paths
