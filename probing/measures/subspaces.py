"""Directions to remove from a layer, and controls that remove as much energy."""

import torch
from torch import Tensor

from probing.measures.interaction import additive_basis

_ROUNDING = 1e-4  # of the size of the class means


def binding_directions(means: Tensor, codes: Tensor) -> Tensor:
    """Returns what a sum of the concepts' effects leaves unexplained in the class means, C x d.

    Returns orthonormal columns, d x r. There are none if the means are additive.
    """
    means = means.double()
    basis = additive_basis(codes)
    interaction = means - basis @ (basis.T @ means)
    _, sizes, directions = torch.linalg.svd(interaction, full_matrices=False)
    size = torch.linalg.matrix_norm(means - means.mean(0), 2)
    return directions[sizes > _ROUNDING * size + 1e-6 * means.norm()].T


def energy_share(removal: Tensor, covariance: Tensor) -> float:
    """Returns the share of the tokens' variance in what `centred tokens @ removal` takes away."""
    total = covariance.trace()
    return float((removal.T @ covariance @ removal).trace() / total) if total > 0 else 0.0


def removals(binding: Tensor, covariance: Tensor, seed: int) -> dict[str, Tensor]:
    """Returns a d x d matrix for the binding directions, and one for each control.

    The controls are orthogonal to the binding directions. `random` has many directions of little
    energy each, and `principal` the few that have the most.
    """
    width, rank = binding.shape
    energy = float((binding.T @ covariance @ binding).trace())
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(width, width - rank, generator=generator, dtype=torch.float64)
    others = torch.linalg.qr(torch.cat([binding, noise], 1)).Q[:, rank:]
    principal_axes = others @ torch.linalg.eigh(others.T @ covariance @ others).eigenvectors.flip(1)
    return {
        "binding": binding @ binding.T,
        "random": _with_energy(others, covariance, energy),
        "principal": _with_energy(principal_axes, covariance, energy),
    }


def _with_energy(directions: Tensor, covariance: Tensor, energy: float) -> Tensor:
    """Takes each direction whole that still fits, and then a part of one that did not."""
    variances = (directions * (covariance @ directions)).sum(0).tolist()
    strengths = directions.new_zeros(len(variances))
    too_large = []
    for index, variance in enumerate(variances):
        if variance > energy:
            too_large.append(index)
        elif variance > 0:
            strengths[index] = 1
            energy -= variance
    if too_large:
        index = min(too_large, key=variances.__getitem__)
        strengths[index] = (energy / variances[index]) ** 0.5
    return (directions * strengths) @ directions.T
