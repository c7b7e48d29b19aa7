"""Turns what `data.root` or `data.dataset` names into records, and opens them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import datamodules.manifest as manifest
from datamodules.discovery.files import list_files, unread_pictures
from datamodules.discovery.source import Doubt, Source
from datamodules.manifest import Record
from datamodules.options import OF_FILES, DataOptions
from datamodules.readers.base import Reader
from datamodules.readers.dataset import OwnDataset
from datamodules.readers.folder import Folder
from datamodules.readers.hdf5 import SUFFIXES as HDF5_SUFFIXES
from datamodules.readers.inventory import account_for_the_rest
from datamodules.readers.object_files import with_objects_in_place
from datamodules.readers.splits import Splitter
from datamodules.readers.stored import StoredData
from datamodules.readers.table import LAYOUTS
from datamodules.readers.videos_and_copies import (
    as_videos,
    with_frame_numbers,
    with_videos_and_groups,
)
from datamodules.utils.errors import InputError, require

_OPTIONS_OF_SOME_LAYOUTS = "images masks background ignore masks_on planes overlaps crowds"
_OTHER_WAY = (
    "Any layout can be given as a manifest: a CSV file with the columns image, mask and split, "
    "passed as data.root"
)


def open_stored(
    options: DataOptions, is_draft: bool = False, dataset_reader: type[OwnDataset] = OwnDataset
) -> StoredData:
    """Opens the data that the options name, which is not synthetic."""
    if options.root is not None:
        return open_data(Path(options.root).expanduser(), options, is_draft)

    reader = dataset_reader(
        Source(Path(), [], options, is_draft, settled=set(OF_FILES) - {"ignore"})
    )
    records = Splitter(reader, reader.records(), states_videos=True).split_up()
    records += unlabelled_records(reader.source)
    reader.source.found.forget_stated_splits(reader.splits_given)
    return StoredData(reader.source, records, reader.description, {reader.layout: reader})


def open_data(root: Path, options: DataOptions, is_draft: bool = False) -> StoredData:
    """Opens stored data as a list of records.

    With `is_draft`, a reader that is unsure goes on with its best guess, and says so.
    """
    require(root.exists(), f"data.root: {root} does not exist")
    if is_manifest(root):
        data = _open_manifest(root, options, is_draft)
    else:
        data = _open_layout(source_at(root, options, is_draft))

    taken = {option for reader in data.labelled_readers() for option in reader.takes.split()}
    if is_manifest(root):
        taken -= {"images", "masks"}
    elif not taken:
        taken = {"images", "masks"}
    for option in sorted(set(_OPTIONS_OF_SOME_LAYOUTS.split()) - taken):
        data.source.settled.add(option)  # no guess is made of it
        if getattr(options, option) != getattr(DataOptions(), option):
            data.source.warn(option, f"data.{option} has no effect on {data.description}")
    return data


def open_records(
    root: Path, options: DataOptions, records: list[Record], description: str
) -> StoredData:
    """Opens records that have their splits already, such as those that a run keeps."""
    source = Source(root, [], options, settled=set(OF_FILES))
    source.found.has_named_splits = True
    return StoredData(source, _as_clips_need(records, options), description, {})


def is_manifest(root: Path) -> bool:
    """Says whether `data.root` names a manifest file."""
    return root.suffix.lower() in manifest.SUFFIXES and not root.is_dir()


def folder_of_data(root: Path) -> Path:
    """Returns the folder at which the paths of the records start."""
    if is_manifest(root):
        return manifest.common_folder(manifest.read_manifest(root, is_checked=False))
    if root.is_dir() or not root.exists():
        return root
    folder = root.absolute().parent
    is_listing = root.suffix.lower() == ".json" and folder.name.lower() in ("annotations", "scenes")
    return folder.parent if is_listing else folder


# Layouts.


def source_at(root: Path, options: DataOptions, is_draft: bool = False) -> Source:
    """Lists the files that `data.root` names, for a reader."""
    folder = folder_of_data(root)
    suffix = "" if root.is_dir() else root.suffix.lower()
    if suffix in HDF5_SUFFIXES:
        return Source(folder, [root.name], options, is_draft)
    if suffix == ".json":  # one annotation file, with the images in or next to its folder
        options = replace(options, masks=[root.absolute().relative_to(folder).as_posix()])
    require(
        root.is_dir() or suffix in (".json", ".yaml", ".yml"),  # YOLO's describes its folder
        f"data.root: {root} is not a folder, a manifest (.csv), an HDF5 file or a COCO JSON file; "
        "unpack an archive first, and save a spreadsheet as CSV",
    )
    return Source(folder, list_files(folder), options, is_draft)


def list_layout(source: Source) -> tuple[str, Reader, list[Record]]:
    """Returns the name of the layout, its reader, and all that it lists."""
    name = source.options.layout
    if name == "auto":
        name = next(name for name, kind in LAYOUTS.items() if kind.recognises(source))
    require(name in LAYOUTS, f"data.layout: {name!r} is not auto or one of {', '.join(LAYOUTS)}")
    if not source.images and name != "hdf5":
        raise _no_images(source)

    source.guess("layout", name)
    reader = LAYOUTS[name](source)
    records = [x if x.layout else x._replace(layout=name) for x in _advising(reader.records)]
    if not records:
        raise _no_images(source)
    return name, reader, records


def splitter_for(reader: Reader, records: list[Record]) -> Splitter:
    """Returns what divides a reader's records into splits, keeping videos and groups whole."""
    states_videos = any(record.video for record in records)
    if reader.names_tell:
        records = with_frame_numbers(with_videos_and_groups(reader.source, records))
    return Splitter(reader, records, states_videos)


def _open_layout(source: Source) -> StoredData:
    name, reader, records = list_layout(source)
    records = _advising(splitter_for(reader, records).split_up)
    records += unlabelled_records(source)
    data = StoredData(source, records, reader.description, {name: reader})
    account_for_the_rest(source, {record.image for record in records}, set(data.mask_files()))
    data.complete()
    return data


def _advising(work: Callable[[], list[Record]]) -> list[Record]:
    """Calls `work`, and tells a user whose layout is not understood the way out."""
    try:
        return work()
    except Doubt:
        raise
    except InputError as error:
        if str(error).startswith(("data.", "--")):  # a mistake in an option
            raise
        raise InputError(f"{error}. {_OTHER_WAY}") from error


def _no_images(source: Source) -> InputError:
    for name in source.files:
        if reason := unread_pictures(name):
            return InputError(f"data.root: {source.root} holds no images, and {name}: {reason}")
    return InputError(f"data.root: {source.root} holds no images")


def unlabelled_records(source: Source) -> list[Record]:
    """Returns the images of `data.unlabelled`, with absolute paths."""
    records = []
    for given in source.options.unlabelled or []:
        folder = Path(given).expanduser()
        require(folder.is_dir(), f"data.unlabelled: {folder} is not a folder")
        options = DataOptions(root=given, masks=[])
        extra = Source(folder, list_files(folder), options, settled=set(OF_FILES))
        require(extra.images, f"data.unlabelled: {folder} holds no images")
        listed = Folder(extra).records()
        account_for_the_rest(extra, {record.image for record in listed}, set())
        for kind, text in extra.found.warnings.items():
            source.warn(f"{kind} in {folder}", f"in {folder}, {text}")

        prefix = manifest.as_prefix(folder)
        own = [Record(prefix + x.image, split="train", layout="folder") for x in listed]
        records += _as_clips_need(own, source.options)
    return records


# Manifests.


class _Listed(Reader):
    """Stands for the rows of a manifest while they are split."""

    names_tell = False


def _open_manifest(path: Path, options: DataOptions, is_draft: bool) -> StoredData:
    records = with_objects_in_place(manifest.read_manifest(path), path)
    root = manifest.common_folder(records)
    records = [_with_layout(x, options, path) for x in manifest.relative_to(root, records)]
    source = Source(root, [], options, is_draft, settled={"images", "masks"})
    source.settled |= {name for name in ("background", "ignore") if _is_stated(records, name)}
    if any(record.has_class_mask for record in records):
        source.warn("classes", f"{path} names masks of classes, so a class counts as one object")

    records = _as_clips_need(records, options)
    states_videos = any(record.video or record.group for record in records)
    stated_splits = {record.split for record in records}
    records = Splitter(_Listed(source), records, states_videos).split_up()
    source.found.forget_stated_splits(stated_splits)
    return StoredData(source, [*records, *unlabelled_records(source)], "a manifest", {})


def _is_stated(records: Sequence[Record], name: str) -> bool:
    return all(getattr(record, name) is not None for record in records if record.masks)


def _with_layout(record: Record, options: DataOptions, path: Path) -> Record:
    """Gives a record its layout.

    Without a `layout`, the kind of the mask's file says how it is decoded.
    """
    layout = record.layout if options.layout == "auto" else options.layout
    if layout:
        known = ", ".join(LAYOUTS)
        require(layout in LAYOUTS, f"{path}: the layout {layout!r} is not one of {known}")
        return record if layout == record.layout else record._replace(layout=layout)

    mask_file = manifest.file_and_part(record.mask)[0].lower()
    if manifest.file_and_part(record.image)[0].lower().endswith(HDF5_SUFFIXES):
        return record._replace(layout="hdf5")
    if mask_file.endswith(".json"):
        return record._replace(layout="panoptic" if len(record.masks) == 2 else "coco")
    if mask_file.endswith(".txt"):
        return record._replace(layout="yolo")
    if len(record.masks) > 1:
        return record._replace(layout="movi", background=record.background or ())
    return record._replace(layout="folder")


def _as_clips_need(records: list[Record], options: DataOptions) -> list[Record]:
    """Gives every image file a video and a frame number, if `data.frames` asks for clips."""
    if options.frames == 1 or any(record.layout == "hdf5" for record in records):
        return records
    return with_frame_numbers(as_videos(records))
