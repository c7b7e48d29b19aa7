"""Follows each object through the frames of a manifest that has a mask file for each object."""

import re
from collections import defaultdict
from pathlib import Path

from datamodules.manifest import BLANK, Record
from datamodules.utils.errors import require

_PARTS = re.compile(r"\d+|\D+")


def with_objects_in_place(records: list[Record], manifest: Path) -> list[Record]:
    """Gives each object one place in the masks of all frames of its video, by its files' names.

    An object that a frame does not list gets `blank` there.
    """
    rows_by_video = defaultdict(list)
    for row, record in enumerate(records):
        if (
            record.video
            and record.masks
            and not record.layout
            and ".json#" not in "".join(record.masks)
        ):
            rows_by_video[record.video].append(row)

    records = list(records)
    for video, rows in rows_by_video.items():
        frames = [records[row].masks for row in rows]
        if max(map(len, frames)) == 1:
            continue
        in_place = _by_name(frames)
        require(
            in_place or len(set(map(len, frames))) == 1,
            f"{manifest}: the frames of {video} have unequal numbers of mask files, whose names do "
            f"not tell the objects apart; list each object in every frame, as {BLANK} if it is "
            "absent",
        )
        for row, masks in zip(rows, in_place or frames, strict=True):
            records[row] = records[row]._replace(masks=masks)
    return records


def _by_name(frames: list[tuple[str, ...]]) -> list[tuple[str, ...]] | None:
    """Orders each frame's masks by their objects' names.

    An object's name is the parts of its path that differ among the files of one frame.

    Returns None if the paths are of unlike form, or if no name occurs in two frames.
    """
    files = [[file for file in masks if file != BLANK] for masks in frames]
    parts = {file: _PARTS.findall(file) for own in files for file in own}
    lengths = set(map(len, parts.values()))
    if len(lengths) != 1 or any(BLANK in masks for masks in frames):
        return None
    places = [
        place
        for place in range(lengths.pop())
        if any(len({parts[file][place] for file in own}) > 1 for own in files)
    ]
    named = [{tuple(parts[file][place] for place in places): file for file in own} for own in files]
    objects = list(dict.fromkeys(name for own in named for name in own))
    if len(objects) == len(parts):
        return None
    return [tuple(own.get(name, BLANK) for name in objects) for own in named]
