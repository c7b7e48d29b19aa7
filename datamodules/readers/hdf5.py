"""HDF5 as object-centric benchmarks ship it: `image` and `mask`, or `SPLIT/imgs` and `masks`."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import h5py
from PIL import Image

from datamodules.discovery.names import brief, named_split, splits_in, stem, words
from datamodules.discovery.source import Source
from datamodules.manifest import Record
from datamodules.readers.base import Item, Reader
from datamodules.readers.hdf5_arrays import Hdf5Arrays, address, open_file
from datamodules.sample import SPLIT_WORDS, Split
from datamodules.utils.errors import require

SUFFIXES = (".h5", ".hdf5", ".hdf")
_ARRAYS = {
    "images": ("image", "images", "imgs", "video"),
    "masks": ("mask", "masks", "segmentations"),
}
_FURTHER_ARRAYS = {  # which count only if they have the axes of pictures
    "images": ("img", "x", "rgb", "frames", "videos"),
    "masks": ("segmentation", "seg", "segs", "instances"),
}


def _contents(file: h5py.File) -> list[Any]:
    """Returns every group and array of a file."""
    items: list[Any] = []
    file.visititems(lambda _name, item: items.append(item))
    return items


def _stated_split(array: Any) -> Split | None:
    """Returns what the attribute `split` of an array, its group or its file says."""
    for holder in (array, array.parent, array.file):
        value = holder.attrs.get("split")
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        if isinstance(text, str) and text.lower() in SPLIT_WORDS:
            return SPLIT_WORDS[text.lower()]
    return None


def _split_in(name: str) -> Split | None:
    return next((SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS), None)


def _without_split(name: str) -> str:
    """Removes the split from a name: 'test_images' gives 'images'."""
    return "_".join(word for word in words(name) if word not in SPLIT_WORDS)


class Hdf5(Reader):
    """Reads arrays of images and masks from HDF5 files."""

    description = "HDF5"
    takes = "images masks background ignore planes"
    ids_last = True
    names_tell = False

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._opened: dict[tuple[str, str, str | None], Hdf5Arrays] = {}
        self._origins: dict[Hdf5Arrays, str] = {}

    # Listing.

    @classmethod
    def recognises(cls, source: Source) -> bool:
        """Returns whether the data is in HDF5 files.

        Beside image files, an HDF5 file is something else, such as their features.
        """
        previews = [name for name in source.images if "/" not in name][:3]
        return previews == source.images and any(n.lower().endswith(SUFFIXES) for n in source.files)

    def records(self) -> list[Record]:
        source = self.source
        files = [name for name in source.files if name.lower().endswith(SUFFIXES)]
        require(files, f"data.layout: no HDF5 file is below {self.root}")
        tables = [table for name in files for table in self._tables(name)]
        splits = dict(zip(tables, self._splits_of(tables), strict=True))
        has_masks = any(table.masks for table in tables)
        for table in tables if has_masks else ():
            require(
                table.masks or splits[table] == "train",
                f"{table.path}: {table.images} has no masks, though other splits do",
            )

        self.description = f"HDF5 {'with' if has_masks else 'without'} masks"
        self._origins = {table: table.file + table.images.rpartition("/")[0] for table in tables}
        if len(set(self._origins.values())) < len(tables):  # a group holds several arrays of images
            self._origins = {table: table.file + table.images for table in tables}
        source.guess("images", brief(table.images for table in tables))
        source.guess("masks", brief(table.masks or "none" for table in tables))
        source.leave_out(source.images, "a preview beside HDF5 files", is_expected=True)
        source.use_as_metadata(files, "it holds the arrays")
        self._account_for_arrays(files, tables)

        records = []
        for table in tables:
            for row in table.rows:
                image = f"{table.file}:{table.images}{list(row)}"
                masks = (f"{table.file}:{table.masks}{list(row)}",) if table.masks else ()
                record = Record(image, masks, splits[table] or "")
                if len(row) == 2:
                    video = f"{table.file}:{table.images}[{row[0]}]"
                    record = record._replace(video=video, frame=row[1])
                records.append(record)
        return records

    def origin_of(self, record: Record) -> str:
        return self._origins[self._arrays_of(record)]

    def group_of(self, record: Record) -> str:
        file, array, row = address(record.image)
        return f"{file.rpartition('/')[2]}:{array}[{row[0]}]"

    def _splits_of(self, tables: list[Hdf5Arrays]) -> list[Split | None]:
        """Takes an attribute `split`, or else the name of the array, group, folder or file."""
        by_path = splits_in([f"{stem(table.file)}/data.h5" for table in tables])
        return [
            _stated_split(open_file(table.path)[table.images])
            or named_split(table.images.split("/"))
            or folders_split
            or _split_in(table.path.stem)
            for table, folders_split in zip(tables, by_path, strict=True)
        ]

    def _tables(self, name: str) -> list[Hdf5Arrays]:
        file = open_file(self.root / name)
        groups = [file, *(item for item in _contents(file) if isinstance(item, h5py.Group))]
        tables = []
        for group in groups:
            arrays = {key.lower(): item for key, item in group.items() if hasattr(item, "shape")}
            masks_by_split = self._arrays_for("masks", arrays)
            for split, images in self._arrays_for("images", arrays).items():
                masks = masks_by_split.get(split)
                require(
                    masks is not None or not self.source.options.masks,
                    f"data.masks: {self.root / name} has no such array for {images.name}",
                )
                tables.append(self._open(name, images.name, None if masks is None else masks.name))
        require(
            tables,
            f"{self.root / name}: has no array of images such as 'image' or 'SPLIT/imgs', only "
            f"{list(file)[:8]}; name it with data.images",
        )
        return tables

    def _arrays_for(self, option: str, arrays: dict[str, Any]) -> dict[Split | None, Any]:
        """Returns a group's arrays of images or of masks, by the split that their names hold, if
        any.
        """
        stated = getattr(self.source.options, option)
        wanted = _ARRAYS[option] if stated is None else [x.lower().split("/")[-1] for x in stated]
        keys = [key for key in wanted if key in arrays]
        if stated is None:
            for usual in (*wanted, *_FURTHER_ARRAYS[option]):
                keys += [k for k in arrays if _without_split(k) == usual and arrays[k].ndim >= 3]
        by_split: dict[Split | None, Any] = {}
        for key in keys:
            by_split.setdefault(_split_in(key), arrays[key])
        return by_split

    def _account_for_arrays(self, files: list[str], tables: list[Hdf5Arrays]) -> None:
        used = {f"{x.file}:{name}" for x in tables for name in (x.images, x.masks)}
        shapes = [f"{table.file}:{table.shapes}" for table in tables if table.shapes]
        self.source.use_as_metadata(shapes, "it names the classes")
        options = self.source.options
        is_chosen = options.images is not None or options.masks is not None
        for file in files:
            for item in _contents(open_file(self.root / file)):
                name = f"{file}:{item.name}"
                if not isinstance(item, h5py.Dataset) or name in used or name in shapes:
                    continue
                if sum(length >= 16 for length in (item.shape or ())[1:]) >= 2:
                    reason = "it may hold images or masks; data.images and data.masks choose arrays"
                    self.source.leave_out([name], reason, is_expected=is_chosen)
                    if _split_in(item.name.rpartition("/")[2]) and not is_chosen:
                        self.source.doubt("images", f"{name} is named for a split, and {reason}")
                else:
                    self.source.leave_out([name], "not an array of pictures", is_expected=True)

    # Decoding.

    def _open(self, file: str, images: str, masks: str | None) -> Hdf5Arrays:
        if (file, images, masks) not in self._opened:
            self._opened[file, images, masks] = Hdf5Arrays(self.source, file, images, masks)
        return self._opened[file, images, masks]

    def _arrays_of(self, record: Record) -> Hdf5Arrays:
        file, images, _ = address(record.image)
        if not record.masks:
            return self._open(file, images, None)
        file_of_mask, masks, _ = address(record.mask)
        require(file_of_mask == file, f"{record.image}: its mask must be in the same HDF5 file")
        return self._open(file, images, masks)

    def completed(self, records: list[Record]) -> list[Record]:
        by_arrays = defaultdict(list)
        for record in records:
            by_arrays[self._arrays_of(record)].append(record)
        done = {x.image: x for arrays, own in by_arrays.items() for x in arrays.completed(own)}
        return [done[record.image] for record in records]

    def image(self, record: Record) -> Image.Image:
        return self._arrays_of(record).image(address(record.image)[2])

    def read(self, record: Record) -> Item:
        return self._arrays_of(record).read(record)

    def knows_instances(self, record: Record) -> bool:
        return self._arrays_of(record).is_layered

    # Telling whether the data has changed. A pass over all rows would take minutes at every start.

    def image_fingerprints(self, records: Sequence[Record]) -> list[object]:
        return [
            zlib.crc32(self.image(record).tobytes()) if index % 256 == 0 else None
            for index, record in enumerate(records)
        ]

    def mask_files(self, record: Record) -> Iterable[str]:
        return [mask.rpartition("[")[0] for mask in record.masks]

    def mask_digests(self, records: Sequence[Record]) -> dict[str, int | None]:
        digests: dict[str, int | None] = {}
        for record in records[:: max(1, len(records) // 1000)]:
            if record.masks:
                _, array, row = address(record.mask)
                mask = self._arrays_of(record).get(array, row)
                digests[f"mask of {record.image}"] = zlib.crc32(mask.tobytes())
        return digests
