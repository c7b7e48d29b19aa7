"""How far the joint probe's subspace lies outside the union of the concept probes'."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules.utils.errors import require
from probing.measures.arrays import as_matrix


@dataclass(frozen=True)
class Geometry:
    """Holds the binding paper's measures of the probes' subspaces."""

    score: float  # 1 - |Uᵀ V|² / rank V, for bases U of the union and V of the joint probe
    rank_matched: float  # the same with V cut to its strongest rank U directions
    tail_energy: float  # the share of the joint probe's squared norm that the cut discards
    angles: NDArray[np.float64]  # between U and V: radians, ascending
    union_basis: NDArray[np.float64]  # d x rank U
    joint_basis: NDArray[np.float64]  # d x rank V, strongest first


def row_basis(matrix: Tensor, precision: float) -> tuple[Tensor, Tensor]:
    """Returns an orthonormal basis of the rows' span (d x rank), and its singular values."""
    _, values, directions = torch.linalg.svd(matrix, full_matrices=False)
    # Rounding each entry moves a singular value by at most precision / 2 of the matrix's norm.
    noise = max(precision * float(values.norm()), max(matrix.shape) * 2.3e-16 * float(values[0]))
    return directions[values > noise].T, values[values > noise]


def principal_angles(u: Tensor, v: Tensor) -> Tensor:
    """Returns the angles between two subspaces, from sines and cosines together.

    Either alone loses half the digits at one end.
    """
    wide, narrow = (u, v) if u.shape[1] >= v.shape[1] else (v, u)
    overlap = wide.T @ narrow
    sines = torch.linalg.svdvals(narrow - wide @ overlap).flip(0)
    return torch.atan2(sines, torch.linalg.svdvals(overlap))


def binding_score(concept_weights: Sequence[Any], joint_weights: Any) -> Geometry:
    """Computes the binding paper's score and tail energy from the weights of linear probes.

    Softmax weights are defined only up to a common row, so subtract the mean row first.

    Args:
        concept_weights: The weights of each concept's own probe, classes x d.
        joint_weights: Those of the probe for the concepts' combinations.
    """
    require(len(concept_weights) >= 1, "binding_score needs the weights of the concept probes")
    concepts = [as_matrix(w, f"concept weights {index}") for index, w in enumerate(concept_weights)]
    joint, precision = as_matrix(joint_weights, "joint weights")
    widths = {matrix.shape[1] for matrix, _ in concepts} | {joint.shape[1]}
    require(len(widths) == 1, f"the weights differ in dimension: {sorted(widths)}")
    stacked = torch.cat([row_basis(*concept)[0].T for concept in concepts])
    v, strengths = row_basis(joint, precision)
    require(len(stacked) and len(strengths), "the weights are all zero, and span no subspace")
    u, _ = row_basis(stacked, 8 * max(precision for _, precision in concepts))
    rank = u.shape[1]
    energy = strengths.square()

    def outside(basis: Tensor) -> float:
        return float((basis - u @ (u.T @ basis)).square().sum() / basis.shape[1])

    tail = float(energy[rank:].sum() / energy.sum())
    angles = principal_angles(u, v).numpy()
    return Geometry(outside(v), outside(v[:, :rank]), tail, angles, u.numpy(), v.numpy())
