"""Recognises what `data.root` holds, and opens it. A new layout is one file and one row here."""

from dataclasses import replace
from pathlib import Path

import datamodules.readers.release1 as release1
from datamodules.discovery.files import list_files, unread_pictures
from datamodules.discovery.source import Source
from datamodules.options import DataOptions
from datamodules.readers.ade20k import Ade20k
from datamodules.readers.base import Reader
from datamodules.readers.cityscapes import Cityscapes
from datamodules.readers.clevr import Clevr
from datamodules.readers.clevrtex import ClevrTex
from datamodules.readers.coco import Coco
from datamodules.readers.folder import Folder
from datamodules.readers.hdf5 import SUFFIXES, Hdf5
from datamodules.readers.inventory import account_for_the_rest
from datamodules.readers.movi import Movi
from datamodules.readers.panoptic import Panoptic
from datamodules.readers.published import Published
from datamodules.readers.splits import split_up
from datamodules.readers.stored import StoredData, StoredScenes
from datamodules.readers.voc import Voc
from datamodules.readers.yolo import Yolo
from datamodules.sample import SPLITS
from datamodules.utils.errors import InputError, require

LAYOUTS: dict[str, type[Reader]] = {  # the first that recognises the data reads it
    "hdf5": Hdf5,
    "published": Published,
    "clevrtex": ClevrTex,
    "coco": Coco,
    "panoptic": Panoptic,
    "clevr": Clevr,
    "cityscapes": Cityscapes,
    "ade20k": Ade20k,
    "movi": Movi,
    "voc": Voc,
    "yolo": Yolo,
    "folder": Folder,
}
_OPTIONS_OF_SOME_LAYOUTS = "images masks background ignore masks_on planes overlaps crowds"


def open_data(root: Path, options: DataOptions) -> StoredData:
    source = _source(root, options)
    reader = _reader(source)
    if not reader.names:
        raise _no_images(source)
    for option in set(_OPTIONS_OF_SOME_LAYOUTS.split()) - set(reader.takes.split()):
        if getattr(options, option) != getattr(DataOptions(), option):
            source.warn(option, f"data.{option} has no effect on {reader.description}")

    indices = release1.split_up(reader) if options.rules == 1 else split_up(reader)
    members = {split: [(reader, index) for index in indices[split]] for split in SPLITS}
    for folder in options.unlabelled or []:
        extra = _unlabelled(Path(folder).expanduser(), options.rules)
        members["train"] += [(extra, index) for index in range(len(extra.names))]
        account_for_the_rest(extra)
        for kind, text in extra.source.found.warnings.items():
            source.warn(f"{kind} in {folder}", f"in {folder}, {text}")
    account_for_the_rest(reader)
    if options.rules == 1:
        source.warn(
            "rules",
            "this run began under mvba 0.1, and keeps the files and splits that it had then; "
            f"`mvba data --data.root {root}` shows how they are read today",
        )
    splits = {split: StoredScenes(reader, members[split], options) for split in SPLITS}
    return StoredData(reader.description, splits)


def _reader(source: Source) -> Reader:
    rules = source.options.rules
    layouts = release1.LAYOUTS if rules == 1 else LAYOUTS
    layouts = {name: kind for name, kind in layouts.items() if kind.first_rules <= rules}
    name = source.options.layout
    if name == "auto":
        name = next(name for name, kind in layouts.items() if kind.recognises(source))
    require(name in LAYOUTS, f"data.layout: {name!r} is not auto or one of {', '.join(LAYOUTS)}")
    require(name in layouts, f"data.layout: {name} needs newer data.rules than {rules}")
    if not source.images and name != "hdf5":
        raise _no_images(source)
    source.guess("layout", name)
    return layouts[name](source)


def _no_images(source: Source) -> InputError:
    for name in source.files:
        if reason := unread_pictures(name):
            return InputError(f"data.root: {source.root} holds no images, and {name}: {reason}")
    return InputError(f"data.root: {source.root} holds no images")


def _unlabelled(folder: Path, rules: int) -> Reader:
    require(folder.is_dir(), f"data.unlabelled: {folder} is not a folder")
    source = Source(folder, list_files(folder), DataOptions(masks=[], rules=max(rules, 2)))
    require(source.images, f"data.unlabelled: {folder} holds no images")
    return Folder(source)


def _source(root: Path, options: DataOptions) -> Source:
    require(root.exists(), f"data.root: {root} does not exist")
    if root.is_dir():
        return Source(root, list_files(root), options)
    if root.suffix.lower() in SUFFIXES:
        return Source(root.parent, [root.name], options)
    folder = root.absolute().parent
    if root.suffix.lower() in (".yaml", ".yml"):  # YOLO's description of the folder around it
        return _source(folder, options)
    require(
        root.suffix.lower() == ".json",
        f"data.root: {root} is not a folder, an HDF5 file or a COCO JSON file; unpack an archive "
        "first",
    )
    # One annotation file, with the images in or next to its folder.
    if folder.name.lower() in ("annotations", "scenes"):
        folder = folder.parent
    return _source(folder, replace(options, masks=[root.absolute().relative_to(folder).as_posix()]))
