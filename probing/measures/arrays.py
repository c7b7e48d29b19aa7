"""Takes in a user's arrays and labels."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from datamodules.utils.errors import InputError, require

MIN_PER_CLASS = 4
MAX_CLASSES = 4096


def as_matrix(values: Any, name: str) -> tuple[Tensor, float]:
    """A finite float64 matrix on the CPU, and the relative precision that it came with."""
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


class Design(NamedTuple):
    """As many images of every combination of classes."""

    rows: Tensor  # n x C: row numbers, in random order down each combination's column
    codes: Tensor  # concepts x C: each combination's class in each concept
    total: int  # images before balancing


def balanced_design(concepts: Mapping[str, Any], seed: int, source: object = None) -> Design:
    """Drops images until all combinations have as many. Errors name `source`, the label file."""
    try:
        return _balanced(concepts, seed)
    except InputError as error:
        raise InputError(f"{source}: {error}" if source else str(error)) from None


def _balanced(concepts: Mapping[str, Any], seed: int) -> Design:
    require(len(concepts) >= 2, "binding needs two or more concepts")
    codes = []
    classes = []
    for name, labels in concepts.items():
        values = np.asarray(labels.tolist() if isinstance(labels, Tensor) else labels, object)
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
    counts = np.bincount(joint, minlength=math.prod(shape))
    grid = list(itertools.product(*map(range, shape)))
    rarest = zip(concepts, classes, grid[counts.argmin()], strict=True)
    require(
        counts.min() >= MIN_PER_CLASS,
        f"the combination {', '.join(f'{name}={names[index]}' for name, names, index in rarest)} "
        f"{f'has only {counts.min()} images' if counts.min() else 'is missing'}; each of the "
        f"{sizes} needs at least {MIN_PER_CLASS}",
    )
    shuffled = np.random.RandomState(seed).permutation(len(joint))
    by_class = shuffled[np.argsort(joint[shuffled], kind="stable")]
    rows = by_class[np.cumsum(counts) - counts + np.arange(counts.min())[:, None]]
    return Design(torch.from_numpy(rows), torch.tensor(grid).T, len(joint))
