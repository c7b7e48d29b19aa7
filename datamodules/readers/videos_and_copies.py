"""Finds the records that are frames of one video, or copies of one picture, by their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from datamodules.discovery.files import in_order_of_time
from datamodules.discovery.groups import called_frame, without_copy_ending, without_plain_folders
from datamodules.discovery.names import folder_of, is_plain, stem, words
from datamodules.discovery.source import Source
from datamodules.manifest import Record
from datamodules.readers.images import fit_image, read_image
from datamodules.sample import SPLIT_WORDS
from datamodules.utils.errors import InputError

_NUMBERED = re.compile(r"(.*?)[_. -]*(\d+)\D*")
_SEQUENCES_SAMPLED = 12
# In a video, neighbouring frames differ by less than this share of what distant pictures do.
_LIKENESS_IN_VIDEO = 0.5


def with_videos_and_groups(source: Source, records: list[Record]) -> list[Record]:
    """Gives a video and a group to the records that have none, where their files show one."""
    if source.options.group_by == "image" and source.options.frames == 1:
        return records

    names = [record.image for record in records if not record.video]
    sequence_of = video_of_each_frame(names)
    if source.options.frames == 1 and not _are_videos(source, sequence_of):
        sequence_of = {name: own for name, own in sequence_of.items() if called_frame(name)}
    groups = _divided_videos(sequence_of) | _copies(names)
    return [
        record._replace(
            video=record.video or sequence_of.get(record.image, ""),
            group=record.group or groups.get(record.image, ""),
        )
        for record in records
    ]


def as_videos(records: list[Record]) -> list[Record]:
    """Gives each record without a video the one that its name says.

    It is for data that is known to be videos.
    """
    sequence_of = video_of_each_frame([record.image for record in records if not record.video])
    return [record._replace(video=record.video or sequence_of[record.image]) for record in records]


def with_frame_numbers(records: list[Record]) -> list[Record]:
    """Numbers the frames of each video from 0, by their names or else in their records' order."""
    unnumbered = defaultdict(list)
    for record in records:
        if record.video and record.frame is None:
            unnumbered[record.video].append(record.image)
    numbers = {
        name: number
        for names in unnumbered.values()
        for number, name in enumerate(in_order_of_time(names))
    }
    return [x._replace(frame=numbers[x.image]) if x.image in numbers else x for x in records]


def video_of_each_frame(names: Sequence[str]) -> dict[str, str]:
    """Returns the video that each file would be a frame of.

    That is its folder, if the folder has a name of its own among others. Otherwise, or if the
    file is called a frame, it is the part of its path before the number.
    """
    has_several_folders = len(set(map(folder_of, names))) > 1
    sequence_of = {}
    for name in names:
        folder, _, file = stem(name).rpartition("/")
        own_folder = any(not is_plain(part) for part in folder.split("/") if part)
        numbered = _NUMBERED.fullmatch(file)
        if frame := called_frame(name):
            sequence_of[name] = frame[0]
        elif (own_folder and has_several_folders) or not (numbered and numbered[1]):
            sequence_of[name] = folder or "."
        else:
            sequence_of[name] = f"{folder}/{numbered[1]}".removeprefix("/")
    return sequence_of


def _distinctive_name(sequence_of: str) -> str:
    """Strips a video's name of split and role: 'train/images/bear' and 'test/images/bear' are both
    'bear'.
    """
    parts = [part for part in sequence_of.split("/") if not is_plain(part)]
    return " ".join(word for part in parts for word in words(part) if word not in SPLIT_WORDS)


def _are_videos(source: Source, sequence_of: dict[str, str]) -> bool:
    """Returns whether numbered files in several folders are videos, and not classes.

    Their pictures tell which.
    """
    by_sequence = defaultdict(list)
    for name, own in sequence_of.items():
        by_sequence[own].append(name)
    long_ones = [names for names in by_sequence.values() if len(names) > 1]
    are_several = len(set(map(_distinctive_name, by_sequence))) > 1
    are_numbered = all(_NUMBERED.fullmatch(name.rpartition("/")[2]) for name in sequence_of)
    if not (are_several and are_numbered and len(long_ones) > len(by_sequence) / 2):
        return False

    def thumbnail(name: str) -> NDArray[np.floating]:
        return fit_image(read_image(source.root / name), 32).astype(float)

    sample = long_ones[:: max(1, len(long_ones) // _SEQUENCES_SAMPLED)][:_SEQUENCES_SAMPLED]
    try:
        first, second, last = (
            np.stack([thumbnail(names[place]) for names in sample]) for place in (0, 1, -1)
        )
    except InputError:  # the bad file is named where it is used
        return False

    def gap(others: NDArray[np.floating]) -> float:
        return float(np.median(np.abs(first - others).mean((1, 2, 3))))

    of_another_sequence = np.roll(last, 1, axis=0)
    return gap(second) < _LIKENESS_IN_VIDEO * max(gap(last), gap(of_another_sequence))


def _divided_videos(sequence_of: dict[str, str]) -> dict[str, str]:
    """Joins sequences of one name, such as train/bear and test/bear, that share no frame number."""
    numbers_by_name: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    distinctive_names = {own: _distinctive_name(own) for own in set(sequence_of.values())}
    for name, own in sequence_of.items():
        if numbered := _NUMBERED.fullmatch(without_copy_ending(name).rpartition("/")[2]):
            numbers_by_name[distinctive_names[own]][own].add(int(numbered[2]))

    divided: set[str] = set()
    for distinctive_name, by_sequence in numbers_by_name.items():
        numbers = list(by_sequence.values())
        share_none = sum(map(len, numbers)) == len(set().union(*numbers))
        if distinctive_name and len(numbers) > 1 and share_none:
            divided |= by_sequence.keys()
    return {name: distinctive_names[own] for name, own in sequence_of.items() if own in divided}


def _copies(names: Sequence[str]) -> dict[str, str]:
    """Joins a picture and the files named as its copies, unless several could be that picture."""
    paths = {name: without_plain_folders(name) for name in names if not called_frame(name)}
    originals = {name: without_copy_ending(path) for name, path in paths.items()}
    unchanged = Counter(own for name, own in originals.items() if own == stem(paths[name]))
    sizes = Counter(originals.values())
    return {name: own for name, own in originals.items() if sizes[own] > 1 and unchanged[own] < 2}
