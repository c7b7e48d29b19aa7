"""Finds the records of a run that has no manifest, since it began under mvba 0.3 or before.

Such a run has only a fingerprint of its splits. Those releases listed and split files in a few
other ways than today's readers do. Each way is tried, and the one that gives the fingerprint is
the run's.
"""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from datamodules.discovery.groups import distinctive_paths, group_names, videos_by_name
from datamodules.discovery.names import folder_of, named_split, splits_in
from datamodules.manifest import UNUSED, Record
from datamodules.options import OF_FILES, DataOptions
from datamodules.readers.base import Reader
from datamodules.readers.coco import Coco
from datamodules.readers.migrate import DatasetWithOneSeed
from datamodules.readers.opening import (
    list_layout,
    open_records,
    open_stored,
    source_at,
    unlabelled_records,
)
from datamodules.readers.splits import Assignment, GroupNames, Splitter
from datamodules.readers.stored import StoredData, fingerprint_of
from datamodules.readers.videos_and_copies import with_frame_numbers, with_videos_and_groups
from datamodules.sample import SPLITS
from datamodules.utils.errors import InputError

_FORMATS_SINCE_0_3 = (".jfif", ".jpe", ".jif", ".avif", ".pbm", ".pnm", ".jp2", ".tga")
_LAYOUTS_OF_0_1 = {"folder", "voc", "clevrtex", "hdf5", "published", "coco_in_order"}


def data_as_it_was(
    options: DataOptions, fingerprint: str, damaged: Mapping[str, object] | None
) -> StoredData | None:
    """Returns None if no way gives the fingerprint, as when the files have changed."""
    with suppress(InputError):  # a lone checkpoint of mvba 0.4, whose files are listed as today
        if (data := open_stored(options)).fingerprint(damaged) == fingerprint:
            return data

    root = Path(str(options.root))
    for layout in dict.fromkeys([options.layout, "folder"]):  # some layouts have readers only now
        with suppress(InputError):
            source = source_at(root, replace(options, layout=layout))
            source.settled = set(OF_FILES)
            _, reader, listed = list_layout(source)
            unlabelled = unlabelled_records(source)
            for records in _listings(reader, listed):
                data = open_records(source.root, options, records + unlabelled, reader.description)
                for attempt in _splittings(reader, records):
                    data.records = attempt + unlabelled
                    if fingerprint in _fingerprints(data, damaged):
                        whole = _with_the_rest(reader, attempt, listed) + unlabelled
                        return open_records(source.root, options, whole, reader.description)
    return None


def dataset_as_it_was(options: DataOptions, fingerprint: str, damaged: Any) -> StoredData | None:
    """Returns a user's Dataset with the seeds of mvba 0.4, if those give the fingerprint."""
    data = open_stored(options, dataset_reader=DatasetWithOneSeed)
    return data if data.fingerprint(damaged) == fingerprint else None


def _listings(reader: Reader, records: list[Record]) -> Iterator[list[Record]]:
    yield records

    # Up to 0.2, fewer formats were read, and no images or arrays without masks beside others.
    has_masks = any(record.masks for record in records)
    fewer = [
        record
        for record in records
        if bool(record.masks) == has_masks and not record.image.lower().endswith(_FORMATS_SINCE_0_3)
    ]
    if len(fewer) < len(records):
        yield fewer

    if records[0].layout == "hdf5":  # and of the arrays in one group, only the usual one
        arrays = [record.image.rpartition("/")[2] for record in fewer]
        yield [x for x, array in zip(fewer, arrays, strict=True) if "_" not in array]

    if isinstance(reader, Coco):  # 0.1 kept the order of the images, and of their outlines
        listings = reader.listings(reader.source)
        masks = [f"{file}#{name}" for file in listings for name in reader.entries_of(file)]
        by_mask = {record.mask: record._replace(layout="coco_in_order") for record in fewer}
        yield [by_mask[mask] for mask in masks if mask in by_mask]

    if records[0].layout != "hdf5":  # 0.1 took the masks that it did not know for images
        names = [x for x in reader.source.images if not x.lower().endswith(_FORMATS_SINCE_0_3)]
        yield [Record(name, layout="folder") for name in names]


def _splittings(reader: Reader, records: list[Record]) -> Iterator[list[Record]]:
    states_videos = any(record.video for record in records)
    # Clips were chosen for validation by their folders.
    in_folders = [x._replace(video=x.video or folder_of(x.image)) for x in records]
    splitter = Splitter(reader, in_folders, states_videos)
    names = splitter.names

    def as_0_3(scenes: list[int]) -> list[str]:
        own = [records[index] for index in scenes]
        if reader.group_of(own[0]) and reader.source.options.group_by != "folder":
            return splitter.groups(scenes)
        return group_names(reader.source, own, states_videos)

    def as_0_2(scenes: list[int]) -> list[str]:  # it did not keep copies together
        return videos_by_name(distinctive_paths([names[index] for index in scenes]))

    def as_0_1(scenes: list[int]) -> list[str]:
        return [names[index] for index in scenes]

    groupings: list[GroupNames] = [as_0_3, as_0_2, as_0_1]
    for stated, groups in itertools.product(_stated_splits(splitter), groupings):
        split = splitter.held_out(splitter.with_options(stated, {}), groups)
        yield [x._replace(split=y.split) for x, y in zip(records, split, strict=True)]


def _stated_splits(splitter: Splitter) -> list[Assignment]:
    """Returns what the data says of its splits, from today's reading of it down to none."""
    names = splitter.names
    today = splitter.as_the_data_says()[0]
    readings: list[Assignment] = [
        today,
        ["" if split == UNUSED else split for split in today],  # 0.1 trained on what no list named
        [split or "" for split in splits_in(names)],
        [named_split(name.split("/")[:-1]) or "" for name in names],
        [""] * len(names),
    ]
    return [reading for place, reading in enumerate(readings) if reading not in readings[:place]]


def _fingerprints(data: StoredData, damaged: Mapping[str, object] | None) -> list[str]:
    """Returns the fingerprints that a run may have stored.

    mvba 0.1 left the masks out, and called a row of an HDF5 file by its group.
    """
    if not {record.layout for record in data.records} <= _LAYOUTS_OF_0_1:
        return [data.fingerprint(damaged)]

    def first_name(row: int) -> str:
        return data.reader_of(row).group_of(data.records[row]) or data.name(row)

    first_fingerprints = [
        (f"{split}/{first_name(row)}", data.image_fingerprints[row])
        for split in SPLITS
        for row in data.rows_of(split)
    ]
    return [data.fingerprint(damaged), fingerprint_of(first_fingerprints, damaged)]


def _with_the_rest(reader: Reader, records: list[Record], listed: list[Record]) -> list[Record]:
    """Adds the images that were not read then, and what is known today of videos and copies."""
    used = {record.image for record in records}
    records = records + [x._replace(split=UNUSED, masks=()) for x in listed if x.image not in used]
    return (
        with_frame_numbers(with_videos_and_groups(reader.source, records))
        if reader.names_tell
        else records
    )
