"""HDF5 as object-centric benchmarks ship it: `image` and `mask`, or `SPLIT/imgs` and `masks`."""

import os
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datamodules.discovery.names import SPLIT_WORDS, brief, named_split, splits_in, stem, words
from datamodules.discovery.source import Source
from datamodules.readers.base import Item, Reader
from datamodules.readers.images import MAX_PIXELS, to_rgb
from datamodules.readers.layers import layer_code
from datamodules.readers.masks import RawMask, mask_code, spread_over
from datamodules.sample import Split
from datamodules.utils.errors import InputError, first_line, require

SUFFIXES = (".h5", ".hdf5", ".hdf")
MAX_SCENES = 10**7
_ARRAYS = {
    "images": ("image", "images", "imgs", "video"),
    "masks": ("mask", "masks", "segmentations"),
}
_FURTHER_ARRAYS = {  # under the newest rules
    "images": ("img", "x", "rgb", "frames", "videos"),
    "masks": ("segmentation", "seg", "segs", "instances"),
}
Row = tuple[int, ...]  # of an image; or of a video, and its frame


@lru_cache(maxsize=16)
def _open(path: Path, _changed: int, _process: int) -> h5py.File:
    return h5py.File(path, "r", locking=False)


def _file(path: Path) -> h5py.File:
    """One handle for each process: a handle does not survive the fork of a loader worker."""
    try:
        return _open(path, path.stat().st_mtime_ns, os.getpid())
    except OSError as error:
        raise InputError(f"{path}: cannot read it as HDF5 ({first_line(error)})") from error


def _contents(file: h5py.File) -> list[Any]:
    """Every group and array of a file."""
    items: list[Any] = []
    file.visititems(lambda _name, item: items.append(item))
    return items


class Hdf5Arrays:
    """One array of images and its masks, which have one encoding: ids, colours or layers."""

    def __init__(self, source: Source, file: str, images: Any, masks: Any) -> None:
        self.file = file
        self.path = source.root / file
        self.images = images.name
        self.masks = None if masks is None else masks.name
        lead = images.shape[: 2 if images.ndim == 5 else 1]
        for array in [images] if masks is None else [images, masks]:
            where = f"{self.path}: {array.name} has shape {array.shape}"
            require(
                array.ndim >= 3 and array.shape[: len(lead)] == lead, f"{where}, not one per image"
            )
            require(
                np.prod(lead, dtype=float) <= MAX_SCENES
                and np.prod(array.shape[len(lead) :], dtype=float) <= 3 * MAX_PIXELS,
                f"{where}, over the limit of {MAX_SCENES:,} images of {MAX_PIXELS:,} pixels",
            )
        self.rows: list[Row] = list(np.ndindex(lead))
        shapes = images.parent.get("shape")
        self.shapes = shapes.name if getattr(shapes, "shape", ())[:-1] == lead[:1] else None
        self.is_layered = False
        self.stated_split = _stated_split(images)
        if masks is None or not self.rows:
            return
        self.size = self.image(self.rows[0]).size[::-1]
        sample = list(map(self._planes, spread_over(self.rows)))
        is_stack = masks.ndim - len(lead) == 4  # K x H x W x 1
        stated = source.options.planes
        self.is_layered = (
            is_stack or _are_layers(sample) if stated == "auto" else stated == "layers"
        )
        if len(sample[0]) in (3, 4):
            source.guess("planes", "layers" if self.is_layered else "colours")
        require(
            self.is_layered or len(sample[0]) in (1, 3, 4),
            f"data.planes: the {len(sample[0])} planes of a mask in {self.path} are no colours",
        )
        if self.is_layered:
            is_room = "objects_room" in str(self.path).lower().replace("-", "_")
            self._layers = layer_code(source, sample, range(4) if is_room else None)
        else:
            self._code = mask_code(source, list(map(self._raw, sample)))

    def get(self, name: str, row: Row) -> NDArray[Any]:
        try:
            return np.asarray(_file(self.path)[name][row])
        except (OSError, ValueError, TypeError) as error:
            raise self._error(row, first_line(error)) from error

    def _error(self, row: Row, problem: str) -> InputError:
        return InputError(f"{self.path}: row {row[0]}: {problem}")

    def image(self, row: Row) -> Image.Image:
        array = self.get(self.images, row)
        if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
            array = array.transpose(1, 2, 0)  # channels came first
        if array.ndim > 3 or (array.ndim == 3 and array.shape[2] not in (1, 3, 4)):
            raise self._error(row, f"shape {array.shape} is not an image")
        peak = 65535 if array.dtype == np.uint16 else 255
        if array.dtype.kind in "fb":
            peak = 1
        if array.dtype.kind not in "biuf" or not 0 <= array.min() <= array.max() <= peak:
            raise self._error(row, f"{array.dtype} pixels must be from 0 to {peak}")
        if array.dtype != np.uint8:
            array = np.rint(array.astype(np.float32) * (255 / peak)).astype(np.uint8)
        return to_rgb(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))

    def _planes(self, row: Row) -> NDArray[Any]:
        """K x H x W."""
        array = self.get(str(self.masks), row).squeeze()
        if array.ndim in (2, 3) and array.dtype.kind in "biuf":
            if array.shape[-2:] == self.size:
                return array.reshape(-1, *self.size)
            if array.shape[:2] == self.size:
                return array.transpose(2, 0, 1)
        raise self._error(row, f"the mask has shape {array.shape}, but the image is {self.size}")

    def _raw(self, planes: NDArray[Any]) -> RawMask:
        if len(planes) > 1:
            scale = 255 if planes.dtype.kind in "fb" and planes.max() <= 1 else 1
            return RawMask.of_pixels(np.rint(scale * planes[:3].astype(float)).transpose(1, 2, 0))
        if (planes != planes.astype(np.int32)).any():
            raise InputError(f"{self.path}: {self.masks} holds fractions, not object ids")
        return RawMask(planes[0].astype(np.int32))

    def read(self, row: Row) -> Item:
        if self.masks is None:
            return Item(self.image(row))
        planes = self._planes(row)
        ids = self._layers.ids(planes) if self.is_layered else self._code.ids(self._raw(planes))
        # The multi-object sets give each entity's shape in the order of its layer, or by its id.
        is_numbered = self.shapes and (self.is_layered or len(planes) == 1)
        shapes = self.get(str(self.shapes), row[:1]).tolist() if is_numbered else []
        return Item(self.image(row), ids, classes={n: str(x) for n, x in enumerate(shapes, 1)})


def _stated_split(array: Any) -> Split | None:
    """What the attribute `split` of an array, its group or its file says."""
    for holder in (array, array.parent, array.file):
        value = holder.attrs.get("split")
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        if isinstance(text, str) and text.lower() in SPLIT_WORDS:
            return SPLIT_WORDS[text.lower()]
    return None


def _split_in(name: str) -> Split | None:
    return next((SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS), None)


def _without_split(name: str) -> str:
    """'test_images' -> 'images'."""
    return "_".join(word for word in words(name) if word not in SPLIT_WORDS)


def _are_layers(sample: list[NDArray[Any]]) -> bool:
    """Three or four planes are colours, unless each pixel is in one alone, or shared out."""
    if len(sample[0]) not in (3, 4):
        return len(sample[0]) > 1
    planes = np.concatenate([x.reshape(len(x), -1) for x in sample], 1).astype(float)
    totals = planes.sum(0)
    if not totals.any():
        return True
    return bool(np.isclose(totals[totals > 0], planes.max(), rtol=0.02).mean() >= 0.999)


class Hdf5(Reader):
    takes = "images masks background ignore planes"
    knows_instances = False

    @classmethod
    def recognises(cls, source: Source) -> bool:
        """Beside image files, an HDF5 file is something else, such as their features."""
        previews = [name for name in source.images if "/" not in name][:3]
        return previews == source.images and any(n.lower().endswith(SUFFIXES) for n in source.files)

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        files = [name for name in source.files if name.lower().endswith(SUFFIXES)]
        require(files, f"data.layout: no HDF5 file is below {self.root}")
        tables = [table for name in files for table in self._tables(name)]
        splits = dict(zip(tables, self.splits_of(tables), strict=True))
        self.has_masks = any(table.masks for table in tables)
        for table in tables if self.has_masks else ():
            require(
                table.masks or (splits[table] == "train" and source.has_newest_rules),
                f"{table.path}: {table.images} has no masks, though other splits do",
            )
        self.knows_instances = all(table.is_layered for table in tables if table.masks)
        self.description = f"HDF5 {'with' if self.has_masks else 'without'} masks"
        self._rows = [(table, row) for table in tables for row in table.rows]
        self.ids_last = all(len(row) == 2 for _, row in self._rows)
        groups = {table: table.file + table.images.rpartition("/")[0] for table in tables}
        if len(set(groups.values())) < len(tables):  # a group holds several arrays of images
            groups = {table: table.file + table.images for table in tables}
        self.names = [f"{table.file}:{table.images}{list(row)}" for table, row in self._rows]
        self.origins = [groups[table] for table, _ in self._rows]
        self.given_splits = [splits[table] for table, _ in self._rows]
        self.groups = [f"{table.path.name}:{table.images}[{row[0]}]" for table, row in self._rows]
        source.guess("images", brief(table.images for table in tables))
        source.guess("masks", brief(table.masks or "none" for table in tables))
        source.leave_out(source.images, "a preview beside HDF5 files", is_expected=True)
        source.use_as_metadata(files, "it holds the arrays")
        self.mask_arrays = [f"{table.file}:{table.masks}" for table in tables if table.masks]
        self._account_for_arrays(files, tables)

    def splits_of(self, tables: list[Hdf5Arrays]) -> list[Split | None]:
        """Takes an attribute `split`, or else the name of the array, group, folder or file."""
        by_path = splits_in([f"{stem(table.file)}/data.h5" for table in tables])
        splits = []
        for table, folders_split in zip(tables, by_path, strict=True):
            split = named_split(table.images.split("/"))
            if self.source.has_newest_rules:
                split = table.stated_split or split or folders_split or _split_in(table.path.stem)
            elif len({table.file for table in tables}) > 1:
                split = split or folders_split or named_split([table.path.stem])
            splits.append(split)
        return splits

    def _tables(self, name: str) -> list[Hdf5Arrays]:
        file = _file(self.root / name)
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
                tables.append(Hdf5Arrays(self.source, name, images, masks))
        require(
            tables,
            f"{self.root / name}: has no array of images such as 'image' or 'SPLIT/imgs', only "
            f"{list(file)[:8]}; name it with data.images",
        )
        return tables

    def _arrays_for(self, option: str, arrays: dict[str, Any]) -> dict[Split | None, Any]:
        """A group's arrays of images or of masks, by the split that their names hold, if any."""
        stated = getattr(self.source.options, option)
        wanted = _ARRAYS[option] if stated is None else [x.lower().split("/")[-1] for x in stated]
        keys = [key for key in wanted if key in arrays]
        if not self.source.has_newest_rules:
            return {None: arrays[keys[0]]} if keys else {}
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
            for item in _contents(_file(self.root / file)):
                name = f"{file}:{item.name}"
                if not isinstance(item, h5py.Dataset) or name in used or name in shapes:
                    continue
                if sum(length >= 16 for length in (item.shape or ())[1:]) >= 2:
                    reason = "it may hold images or masks; data.images and data.masks choose arrays"
                    self.source.leave_out([name], reason, is_expected=is_chosen)
                else:
                    self.source.leave_out([name], "not an array of pictures", is_expected=True)

    def file_of(self, index: int) -> str:
        table, _ = self._rows[index]
        return f"{table.file}:{table.images}"

    def video_of(self, index: int) -> str:
        return self.groups[index]  # one row of the array, whose second axis is time

    def signature(self, index: int) -> object:
        table, row = self._rows[index]
        return zlib.crc32(table.image(row).tobytes()) if index % 256 == 0 else None

    def mask_digests(self) -> dict[str, int]:
        """Of a sample: a pass over all would take minutes at every start."""
        digests = {}
        for index in range(0, len(self._rows), max(1, len(self._rows) // 1000)):
            table, row = self._rows[index]
            if table.masks:
                mask = table.get(table.masks, row)
                digests[f"mask of {self.names[index]}"] = zlib.crc32(mask.tobytes())
        return digests

    def read(self, index: int) -> Item:
        table, row = self._rows[index]
        return table.read(row)
