"""HDF5 as object-centric benchmarks ship it: `image` and `mask`, or `<split>/imgs` and `masks`."""

import os
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datamodules.readers.images import MAX_PIXELS, to_rgb
from datamodules.readers.stored import Item, named_split
from datamodules.sample import IGNORE, Split
from datamodules.support.errors import InputError, first_line, require

SUFFIXES = (".h5", ".hdf5", ".hdf")
MAX_SCENES = 10**7
_IMAGES, _MASKS = ("image", "images", "imgs"), ("mask", "masks")


class _Table(NamedTuple):
    path: Path
    images: str
    masks: str | None


@lru_cache(maxsize=16)
def _open(path: Path, _changed: int, _process: int) -> h5py.File:
    return h5py.File(path, "r", locking=False)


def _file(path: Path) -> h5py.File:
    """One handle for each process: a handle does not survive the fork of a loader worker."""
    try:
        return _open(path, path.stat().st_mtime_ns, os.getpid())
    except OSError as error:
        raise InputError(f"{path}: cannot read it as HDF5 ({first_line(error)})") from error


class Hdf5:
    def __init__(self, paths: list[Path]) -> None:
        self.names: list[str] = []
        self.given_splits: list[Split | None] = []
        self._rows: list[tuple[_Table, int]] = []
        tables = [table for path in paths for table in _tables(path)]
        masked = {table.masks is not None for table in tables}
        require(len(masked) == 1, f"{paths[0]}: some splits have masks and others do not")
        self.description = f"HDF5 {'with' if True in masked else 'without'} masks"
        for table in tables:
            rows = range(len(_file(table.path)[table.images]))
            split = named_split([table.images, *([table.path.stem] if len(paths) > 1 else [])])
            self._rows += [(table, row) for row in rows]
            self.names += [f"{table.path.name}:{table.images}[{row}]" for row in rows]
            self.given_splits += [split] * len(rows)

    def signature(self, index: int) -> object:
        return zlib.crc32(self.read(index).image.tobytes()) if index % 256 == 0 else None

    def read(self, index: int) -> Item:
        table, row = self._rows[index]
        file = _file(table.path)
        try:
            image = _image(file[table.images][row])
            return Item(image, _ids(file[table.masks][row], image) if table.masks else None)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{table.path}: row {row}: {first_line(error)}") from error


def _tables(path: Path) -> list[_Table]:
    file, tables = _file(path), []
    for group in [file, *(item for item in file.values() if isinstance(item, h5py.Group))]:
        arrays = {key.lower(): item for key, item in group.items() if hasattr(item, "shape")}
        images = next((arrays[key] for key in _IMAGES if key in arrays), None)
        masks = next((arrays[key] for key in _MASKS if key in arrays), None)
        if images is None:
            continue
        for array in [images] if masks is None else [images, masks]:
            where = f"{path}: {array.name} has shape {array.shape}"
            require(array.ndim >= 3 and len(array) == len(images), f"{where}, not one per image")
            require(
                len(array) <= MAX_SCENES
                and np.prod(array.shape[1:], dtype=float) <= 3 * MAX_PIXELS,
                f"{where}, over the limit of {MAX_SCENES:,} images of {MAX_PIXELS:,} pixels",
            )
        tables.append(_Table(path, images.name, None if masks is None else masks.name))
    require(tables, f"{path}: has no 'image' or '<split>/imgs' array, only {list(file)[:8]}")
    return tables


def _image(array: NDArray[Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)  # channels came first
    if array.ndim > 3 or (array.ndim == 3 and array.shape[2] not in (1, 3, 4)):
        raise ValueError(f"shape {array.shape} is not an image")
    peak = 1 if array.dtype.kind in "fb" else 65535 if array.dtype == np.uint16 else 255
    if not 0 <= array.min() <= array.max() <= peak:
        raise ValueError(f"{array.dtype} pixels must be from 0 to {peak}")
    if array.dtype != np.uint8:
        array = np.rint(array.astype(np.float32) * (255 / peak)).astype(np.uint8)
    return to_rgb(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))


def _ids(array: NDArray[Any], image: Image.Image) -> NDArray[np.integer]:
    """From one id for each pixel, or from one layer for each entity, background first."""
    size, array = (image.height, image.width), array.squeeze()
    if array.shape == size:
        if (array != array.astype(np.int32)).any():
            raise ValueError("the mask holds fractions, not object ids")
        return np.where(array < 0, IGNORE, array.astype(np.int32))
    if array.ndim == 3 and size in (array.shape[1:], array.shape[:2]):
        layers = array if array.shape[1:] == size else array.transpose(2, 0, 1)
        if not layers.any(0).all():  # uncovered pixels: there is no background layer
            layers = np.concatenate([np.zeros_like(layers[:1]), layers])
        return np.asarray(layers.argmax(0))
    raise ValueError(f"the mask has shape {array.shape}, but the image is {size}")
