"""Splits class means into an additive part and an interaction, as an analysis of variance does.

Features come as n x C x d: n images of each of C combinations of classes.
"""

import math

import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor

from probing.measures.geometry import row_basis


def additive_basis(codes: Tensor) -> Tensor:
    """Returns an orthonormal basis, C x p, of all that a mean plus one effect for each concept can
    express.
    """
    return row_basis(torch.cat([F.one_hot(code).T for code in codes]).double(), 1e-12)[0]


def additive_fit(x: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the additive fit (C x d) and its residuals (n x C x d), enlarged by what fitting took
    from them.
    """
    count = x.shape[0] * x.shape[1]
    fit = basis @ (basis.T @ x.mean(0))
    return fit, (x - fit) * math.sqrt(count / (count - basis.shape[1]))


def random_signs(*shape: int, generator: torch.Generator) -> Tensor:
    """Returns a tensor of -1 and 1, with equal probability."""
    return torch.randint(2, shape, generator=generator) * 2.0 - 1


def interaction_p(x: Tensor, basis: Tensor, rounding: float, resamples: int, seed: int) -> float:
    """Returns how often residuals with random signs give as much interaction energy as was seen.

    An interaction whose size in each dimension is under `rounding` counts as none.
    """
    fit, residuals = additive_fit(x, basis)
    seen = (x.mean(0) - fit).square().sum()
    if seen <= rounding**2 * fit.numel():
        return 1.0
    residuals = (residuals / (len(x) * seen.sqrt())).transpose(0, 1).float()  # C x n x d
    generator = torch.Generator().manual_seed(seed)
    as_much = 0
    for part in torch.arange(resamples).split(50):
        signs = random_signs(x.shape[1], len(part), len(x), generator=generator)
        means = signs @ residuals  # C x draws x d
        explained = (basis.T.float() @ means.flatten(1)).unflatten(1, means.shape[1:])
        as_much += int((means.square().sum((0, 2)) - explained.square().sum((0, 2)) >= 1).sum())
    return (1 + as_much) / (1 + resamples)


def conjunction_share(x: Tensor, basis: Tensor, rounding: float) -> tuple[float, float, float]:
    """Returns the interaction's part of the between-class energy, and its 95% jackknife interval.

    Energy is the inner product of class means from different images, so noise adds none: the
    split-half estimate, averaged over all splits. NaN where the classes do not clearly differ.
    """
    n = len(x)

    def energy(part: Tensor) -> tuple[Tensor, Tensor]:
        """Estimates the energy from all images, and without each row of them in turn."""
        with_others = (part * (part.sum(0) - part)).sum((1, 2))
        total = with_others.sum()
        return total / (n * (n - 1)), (total - 2 * with_others) / ((n - 1) * (n - 2))

    def error(left_out: Tensor) -> float:
        return float(left_out.std(correction=0)) * math.sqrt(n - 1)

    between, between_without = energy(x - x.mean(1, keepdim=True))
    joint, joint_without = energy(x - basis @ (basis.T @ x))
    reach = float(stats.t.ppf(0.975, n - 1))
    if between <= max(reach * error(between_without), rounding**2 * x[0].numel()):
        return math.nan, math.nan, math.nan
    share = float(joint / between)
    half = reach * error(joint_without / between_without)
    return share, share - half, share + half
