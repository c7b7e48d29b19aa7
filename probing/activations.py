"""Measures activations that were computed elsewhere."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.readers.labelled import read_feature_labels
from datamodules.utils.errors import InputError, first_line, require
from probing.measures.arrays import Repeats, balanced_design, row_digests
from probing.options import Files, ProbeOptions
from probing.result import Result
from probing.tasks.base import Progress, Task
from probing.tasks.objects import ObjectTask, layer_rows

MAX_LAYER_BYTES = 2 * 2**30
_WITHOUT_IMAGES = (
    "These activations came without images, so there are no baselines and no pair probe."
)


class _Layers(Mapping[str, Any]):
    """The arrays of an .npz file in their stored order, read one at a time and never unpickled."""

    def __init__(self, path: Path, wanted: list[str] | None) -> None:
        require(path.is_file(), f"{path}: no such file")
        require(zipfile.is_zipfile(path), f"{path}: not an .npz file; write it with numpy.savez")
        with zipfile.ZipFile(path) as archive:
            sizes = {i.filename.removesuffix(".npy"): i.file_size for i in archive.infolist()}
        require(sizes, f"{path}: holds no arrays")
        for name in wanted or []:
            require(name in sizes, f"layers: {path} has no {name!r}; it has {', '.join(sizes)}")
        self.path = path
        self.names = [name for name in sizes if not wanted or name in wanted]
        for name in self.names:
            require(sizes[name] <= MAX_LAYER_BYTES, f"{path}: {name} is over the limit of 2 GiB")

    def __getitem__(self, name: str) -> Any:
        try:
            with np.load(self.path, allow_pickle=False) as file:
                return file[name]
        except (ValueError, OSError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{self.path}: cannot read {name} ({first_line(error)})") from error

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


class ActivationTask(ObjectTask):
    """The task `objects` on an .npz file, which has no images to show."""

    def __init__(self, path: Path, labels: Path, options: ProbeOptions) -> None:
        Task.__init__(self, options, Files())
        self.path = path
        self.layers = _Layers(path, options.layers)
        columns = options.concepts, options.groups
        concepts, stimuli, spare, notes = read_feature_labels(labels, *columns)
        digests = row_digests(self.layers, f"{path.name}, layer")
        repeats = Repeats(stimuli, {**spare, "features": digests})
        self.design = balanced_design(concepts, options.seed, labels, repeats)
        self.concepts = list(concepts)
        self.notes = [*notes, *self.design.notes(), _WITHOUT_IMAGES]

    def result(self, progress: Progress) -> Result:
        """Measures each array of the file."""
        rows = layer_rows(self.path.name, self.layers, self.design, self.options, progress)
        self.judge(rows)
        return Result.of({self.table: rows}, self.notes)

    def samples(self) -> dict[str, Any]:
        return {}
