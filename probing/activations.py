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
from probing.options import ProbeOptions
from probing.result import Result
from probing.tasks.base import Progress
from probing.tasks.objects import layer_rows

MAX_LAYER_BYTES = 2 * 2**30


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


def probe_activations(
    path: Path, labels: Path, options: ProbeOptions, progress: Progress
) -> tuple[Result, list[str]]:
    """The result, and the concepts' names."""
    layers = _Layers(path, options.layers)
    concepts, stimuli, spare, notes = read_feature_labels(labels, options.concepts, options.groups)
    repeats = Repeats(stimuli, {**spare, "features": row_digests(layers, f"{path.name}, layer")})
    design = balanced_design(concepts, options.seed, labels, repeats)
    rows = layer_rows(path.name, layers, design, options, progress)
    note = "These activations came without images, so there are no baselines and no pair probe."
    return Result.of({"layers": rows}, [*notes, *design.notes(), note]), list(concepts)
