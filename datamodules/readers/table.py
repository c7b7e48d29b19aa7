"""Recognises what `data.root` holds, and opens it. A new layout is a class, and a row here."""

from dataclasses import replace
from pathlib import Path

import datamodules.readers.release1 as release1
from datamodules.discovery.splits import split_up
from datamodules.options import DataOptions
from datamodules.readers.base import Reader, Source
from datamodules.readers.clevr import Clevr
from datamodules.readers.clevrtex import ClevrTex
from datamodules.readers.coco import Coco
from datamodules.readers.folder import Folder
from datamodules.readers.hdf5 import SUFFIXES, Hdf5
from datamodules.readers.images import list_files
from datamodules.readers.movi import Movi
from datamodules.readers.panoptic import Panoptic
from datamodules.readers.published import Published
from datamodules.readers.stored import StoredData, StoredScenes
from datamodules.readers.voc import Voc
from datamodules.readers.yolo import Yolo
from datamodules.sample import SPLITS
from datamodules.utils.errors import require

LAYOUTS: dict[str, type[Reader]] = {  # the first that recognises the data reads it
    "hdf5": Hdf5,
    "published": Published,
    "clevrtex": ClevrTex,
    "coco": Coco,
    "panoptic": Panoptic,
    "clevr": Clevr,
    "movi": Movi,
    "voc": Voc,
    "yolo": Yolo,
    "folder": Folder,
}
_OF_SOME_LAYOUTS = "images masks background ignore masks_on planes overlaps crowds"


def open_data(root: Path, options: DataOptions) -> StoredData:
    source, is_current = _source(root, options), options.rules > 1
    table, name = LAYOUTS if is_current else release1.LAYOUTS, str(options.layout)
    if name == "auto":
        name = next(name for name, kind in table.items() if kind.recognises(source))
    require(name in table, f"data.layout: {name} needs data.rules 2")
    require(source.images or name == "hdf5", f"data.root: {root} holds no images")
    source.guess("layout", name)
    layout = table[name](source)
    require(layout.names, f"data.root: {root} holds no images")
    for option in set(_OF_SOME_LAYOUTS.split()) - set(layout.takes.split()):
        if getattr(options, option) != getattr(DataOptions(), option):
            source.warn(option, f"data.{option} has no effect on {layout.description}")
    chosen = split_up(layout) if is_current else release1.split_up(layout)
    members = {split: [(layout, at) for at in chosen[split]] for split in SPLITS}
    for folder in map(Path, options.unlabelled or []):
        require(folder.expanduser().is_dir(), f"data.unlabelled: {folder} is not a folder")
        extra = Source(folder.expanduser(), list_files(folder.expanduser()), DataOptions(masks=[]))
        require(extra.images, f"data.unlabelled: {folder} holds no images")
        members["train"] += [
            (more, at) for more in [Folder(extra)] for at in range(len(more.names))
        ]
    if not is_current:
        source.warn(
            "rules",
            "this run began under mvba 0.1, and keeps the files and splits that it had then; "
            f"`mvba data --data.root {root}` shows how they are read today",
        )
    return StoredData(
        layout.description, {s: StoredScenes(layout, members[s], options) for s in SPLITS}
    )


def _source(root: Path, options: DataOptions) -> Source:
    require(root.exists(), f"data.root: {root} does not exist")
    if root.is_dir():
        return Source(root, list_files(root), options)
    if root.suffix.lower() in SUFFIXES:
        return Source(root.parent, [root.name], options)
    require(
        root.suffix.lower() == ".json",
        f"data.root: {root} is not a folder, an HDF5 file or a COCO JSON file; unpack an archive "
        "first",
    )
    # One annotation file, with the images in or next to its folder.
    folder = root.absolute().parent
    folder = folder.parent if folder.name.lower() in ("annotations", "scenes") else folder
    return _source(folder, replace(options, masks=[root.absolute().relative_to(folder).as_posix()]))
