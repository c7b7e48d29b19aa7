"""Takes in a user's arrays and labels."""

import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from datamodules.utils.errors import InputError, require

MIN_PER_CLASS = 4
MAX_CLASSES = 4096


def as_matrix(values: Any, name: str) -> tuple[Tensor, float]:
    """Returns a finite float64 matrix on the CPU, and the relative precision that it came with."""
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        require(array.dtype.kind in "biuf", f"{name}: holds {array.dtype}, not numbers")
        values = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    require(
        values.ndim == 2 and values.numel(),
        f"{name}: has shape {tuple(values.shape)}, but must be a matrix (rows x dimensions)",
    )
    matrix = values.detach().cpu().double()
    if len(bad := (~matrix.isfinite()).any(1).nonzero()):
        raise InputError(f"{name}: row {int(bad[0])} holds NaN or infinity ({len(bad)} rows do)")
    return matrix, torch.finfo(values.dtype if values.is_floating_point() else matrix.dtype).eps


def row_digests(layers: Mapping[str, Any], source: str = "") -> list[bytes]:
    """Returns a digest of each row, which is equal for rows that are equal in all layers, as one
    image's would be.
    """
    digests: dict[int, bytes] = defaultdict(bytes)
    for name, values in layers.items():
        for number, row in enumerate(as_matrix(values, f"{source} {name}".strip())[0].numpy()):
            digests[number] = hashlib.sha256(digests[number] + row.tobytes()).digest()
    return list(digests.values())


class Repeats(NamedTuple):
    """Columns with a value for each row, which may show that rows are repeats of one stimulus."""

    sure: Mapping[str, Any] = {}  # rows of one class with an equal value are repeats
    possible: Mapping[str, Any] = {}  # likewise, unless the column only restates the classes


class Design(NamedTuple):
    """As many stimuli of every combination of classes. Repeats of a stimulus count as one."""

    rows: Tensor  # n x C: numbers of stimuli, in random order down each combination's column
    codes: Tensor  # concepts x C: each combination's class in each concept
    stimulus_of: Tensor  # of each row of the features
    repeats_by: Sequence[str] = ()  # the columns that showed repeats

    @property
    def total(self) -> int:
        """The stimuli before balancing."""
        return int(self.stimulus_of.max()) + 1

    def mean_of_repeats(self, features: Tensor) -> Tensor:
        if self.total == len(features):
            return features
        sums = features.new_zeros(self.total, features.shape[1])
        sums.index_add_(0, self.stimulus_of, features)
        return sums / self.stimulus_of.bincount()[:, None]

    def notes(self) -> list[str]:
        if not self.repeats_by:
            return []
        return [
            f"The {len(self.stimulus_of):,} rows are repeats of {self.total:,} stimuli, by their "
            f"{' and '.join(self.repeats_by)}. Each stimulus counts once, as the mean of its "
            "repeats."
        ]


def balanced_design(
    concepts: Mapping[str, Any], seed: int, source: object = None, repeats: Repeats | None = None
) -> Design:
    """Drops stimuli until all combinations have as many. Errors name `source`, the label file."""
    try:
        return _balanced(concepts, seed, repeats or Repeats())
    except InputError as error:
        raise InputError(f"{source}: {error}" if source else str(error)) from None


def _as_objects(labels: Any) -> NDArray[Any]:
    return np.asarray(labels.tolist() if isinstance(labels, Tensor) else labels, object)


def _stimuli(joint: NDArray[np.integer], repeats: Repeats) -> tuple[NDArray[np.integer], list[str]]:
    """Numbers the stimuli from 0, in the order of their first rows. `joint` is each row's class."""
    count = len(joint)
    first_of_repeat = []
    used = []
    for name, column in {**repeats.possible, **repeats.sure}.items():
        values = pd.factorize(_as_objects(column))[0]
        if name in repeats.sure:
            require(
                len(values) == count, f"{name}: has {len(values):,} values for {count:,} labels"
            )
            require((values >= 0).all(), f"{name}: value {np.argmin(values)} is missing")
        elif len(values) != count or not _names_stimuli(values, joint):
            continue
        _, firsts, own = np.unique(joint * count + values, return_index=True, return_inverse=True)
        if len(firsts) < count:
            first_of_repeat.append(firsts[own])
            used.append(name)

    rows = np.tile(np.arange(count), len(first_of_repeat))
    links = np.ones(len(rows)), (rows, np.array(first_of_repeat, int).ravel())
    return connected_components(coo_array(links, (count, count)), directed=False)[1], used


def _names_stimuli(values: NDArray[np.integer], joint: NDArray[np.integer]) -> bool:
    """Returns whether each value lies within one class, and the column says more than the classes
    do.
    """
    table = pd.DataFrame({"value": values, "joint": joint}).drop_duplicates()
    return bool(table["value"].is_unique and table["joint"].value_counts().min() > 1)


def _balanced(concepts: Mapping[str, Any], seed: int, repeats: Repeats) -> Design:
    require(len(concepts) >= 2, "binding needs two or more concepts")
    codes = []
    classes = []
    for name, labels in concepts.items():
        values = _as_objects(labels)
        require(values.ndim == 1, f"concept {name!r}: needs one label for each image")
        code, names = pd.factorize(values)
        require((code >= 0).all(), f"concept {name!r}: label {np.argmin(code)} is missing")
        require(len(names) > 1, f"concept {name!r} has only one class")
        codes.append(code)
        classes.append(names)
    lengths = ", ".join(f"{name} {len(code)}" for name, code in zip(concepts, codes, strict=True))
    require(len(set(map(len, codes))) == 1, f"the concepts' labels differ in length: {lengths}")
    shape = [len(names) for names in classes]
    sizes = " x ".join(f"{size} {name}" for name, size in zip(concepts, shape, strict=True))
    require(
        math.prod(shape) <= MAX_CLASSES,
        f"{sizes} is over the limit of {MAX_CLASSES:,} combinations; choose fewer concepts",
    )
    joint = np.ravel_multi_index(codes, shape)
    stimulus_of, repeats_by = _stimuli(joint, repeats)
    joint = joint[np.unique(stimulus_of, return_index=True)[1]]
    unit = f"different stimuli, by their {repeats_by[0]}" if repeats_by else "images"
    counts = np.bincount(joint, minlength=math.prod(shape))
    grid = list(itertools.product(*map(range, shape)))
    rarest = zip(concepts, classes, grid[counts.argmin()], strict=True)
    require(
        counts.min() >= MIN_PER_CLASS,
        f"the combination {', '.join(f'{name}={names[index]}' for name, names, index in rarest)} "
        f"{f'has only {counts.min()} {unit}' if counts.min() else 'is missing'}; each of the "
        f"{sizes} needs at least {MIN_PER_CLASS}",
    )
    shuffled = np.random.RandomState(seed).permutation(len(joint))
    by_class = shuffled[np.argsort(joint[shuffled], kind="stable")]
    rows = by_class[np.cumsum(counts) - counts + np.arange(counts.min())[:, None]]
    stimuli = torch.from_numpy(stimulus_of).long()
    return Design(torch.from_numpy(rows), torch.tensor(grid).T, stimuli, repeats_by)
