"""Decodes an HDF5 array of images, and its masks: ids, colours or layers."""

import os
import re
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datamodules.discovery.source import Source
from datamodules.manifest import Record, file_and_part
from datamodules.readers.base import Item, with_values
from datamodules.readers.images import MAX_PIXELS, to_rgb
from datamodules.readers.layers import layer_ids, with_layer_numbers
from datamodules.readers.masks import RawMask, object_ids, spread_over, with_mask_values
from datamodules.utils.errors import InputError, first_line, require

MAX_SCENES = 10**7
Row = tuple[int, ...]  # of an image; or of a video, and its frame


def address(text: str) -> tuple[str, str, Row]:
    """Parses an address: 'a.h5:/image[3]' is the file a.h5, the array /image and the row (3,)."""
    file, part = file_and_part(text)
    match = re.fullmatch(r":(/.*)\[(\d+(?:, ?\d+)?)\]", part)
    if match is None:
        raise InputError(f"{text}: not of the form FILE.h5:/ARRAY[ROW] or [VIDEO, FRAME]")
    return file, match[1], tuple(map(int, match[2].split(",")))


@lru_cache(maxsize=16)
def _open(path: Path, _changed: int, _process: int) -> h5py.File:
    return h5py.File(path, "r", locking=False)


def open_file(path: Path) -> h5py.File:
    """Opens a file once in each process, since a handle does not survive the fork of a loader's
    worker.
    """
    try:
        return _open(path, path.stat().st_mtime_ns, os.getpid())
    except OSError as error:
        raise InputError(f"{path}: cannot read it as HDF5 ({first_line(error)})") from error


class Hdf5Arrays:
    """One array of images and its masks, by their names in `file`."""

    def __init__(self, source: Source, file: str, images: str, masks: str | None) -> None:
        self.source = source
        self.file = file
        self.path = source.root / file
        self.images = images
        self.masks = masks
        arrays = [open_file(self.path).get(name) for name in filter(None, [images, masks])]
        require(
            all(isinstance(array, h5py.Dataset) for array in arrays),
            f"{self.path}: has no array {' or '.join(filter(None, [images, masks]))}",
        )
        require(
            not _is_single_image(arrays[0]),
            f"{self.path}: {images} has shape {arrays[0].shape}, which is a single image; groups "
            "of one image each are not read, so stack the images into one array N x H x W x 3",
        )
        lead = arrays[0].shape[: 2 if arrays[0].ndim == 5 else 1]
        for array in arrays:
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
        shapes = arrays[0].parent.get("shape")
        self.shapes = shapes.name if getattr(shapes, "shape", ())[:-1] == lead[:1] else None
        self._is_stack = arrays[-1].ndim - len(lead) == 4  # K x H x W x 1

    @cached_property
    def size(self) -> tuple[int, int]:
        return self.image(self.rows[0]).size[::-1]

    @cached_property
    def is_layered(self) -> bool:
        sample = list(map(self._planes, spread_over(self.rows)))
        stated = self.source.options.planes
        if stated == "auto":
            is_layered = self._is_stack or _are_layers(sample)
        else:
            is_layered = stated == "layers"
        if len(sample[0]) in (3, 4):
            self.source.guess("planes", "layers" if is_layered else "colours")
        require(
            is_layered or len(sample[0]) in (1, 3, 4),
            f"data.planes: the {len(sample[0])} planes of a mask in {self.path} are no colours",
        )
        return is_layered

    def completed(self, records: list[Record]) -> list[Record]:
        def planes(record: Record) -> NDArray[Any]:
            return self._planes(address(record.mask)[2])

        if self.masks is None:
            return records
        background = self._stated_background()
        if self.is_layered:
            return with_layer_numbers(self.source, records, planes, background)
        if background and len(planes(records[0])) == 1:
            values = list(map(str, background))
            records = with_values(self.source, records, "background", lambda: values)
        return with_mask_values(self.source, records, lambda record: self._raw(planes(record)))

    def _stated_background(self) -> range | None:
        """Returns the entities that are background in a multi-object set. They come first."""
        group = open_file(self.path)[self.images].parent
        if "visibility" in group and "num_actual_objects" in group:
            count = np.sum(group["visibility"][0]) - np.sum(group["num_actual_objects"][0])
            if count > 1:
                return range(int(count))
        is_room = "objects_room" in str(self.path).lower().replace("-", "_")
        return range(4) if is_room else None

    def get(self, name: str, row: Row) -> NDArray[Any]:
        try:
            return np.asarray(open_file(self.path)[name][row])
        except (OSError, ValueError, TypeError, IndexError) as error:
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
        """Returns a row's mask as K x H x W."""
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

    def read(self, record: Record) -> Item:
        row = address(record.mask)[2]
        planes = self._planes(row)
        if self.is_layered:
            ids = layer_ids(planes, record)
        else:
            ids = object_ids(self._raw(planes), record)

        # The multi-object sets give each entity's shape in the order of its layer, or by its id.
        is_numbered = self.shapes and (self.is_layered or len(planes) == 1)
        shapes = self.get(str(self.shapes), row[:1]).tolist() if is_numbered else []
        classes = {number: str(shape) for number, shape in enumerate(shapes, 1)}
        return Item(self.image(address(record.image)[2]), ids, classes=classes)


def _is_single_image(array: h5py.Dataset) -> bool:
    """Says whether an array is H x W x C, or is 3 x H x W in a numbered group."""
    is_in_numbered_group = re.search(r"\d$", array.parent.name)
    return array.ndim == 3 and bool(
        array.shape[2] in (1, 3, 4) or (array.shape[0] == 3 and is_in_numbered_group)
    )


def _are_layers(sample: list[NDArray[Any]]) -> bool:
    """Returns whether a mask's planes are one for each object.

    Three or four planes are colours, unless each pixel is in one alone, or shared out.
    """
    if len(sample[0]) not in (3, 4):
        return len(sample[0]) > 1
    planes = np.concatenate([x.reshape(len(x), -1) for x in sample], 1).astype(float)
    totals = planes.sum(0)
    if not totals.any():
        return True
    return bool(np.isclose(totals[totals > 0], planes.max(), rtol=0.02).mean() >= 0.999)
