"""Geometry, function and the verdict for one layer's features."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from datamodules.utils.errors import require
from probing.heads import MLPProbe
from probing.measures import interaction
from probing.measures.arrays import Design, Repeats, as_matrix, balanced_design, row_digests
from probing.measures.geometry import Geometry, binding_score
from probing.measures.logistic import Linear, fit_logistic, principal_axes
from probing.measures.verdicts import ALPHA

_NAN = math.nan


@dataclass
class Measurement:
    """NaN marks what is undefined, or was not asked for. docs/tasks.md defines each field."""

    score: float = _NAN
    rank_matched: float = _NAN
    tail_energy: float = _NAN
    delta_accuracy: float = 0.0
    conjunction_share: float = _NAN
    bound: bool = False
    paper_rule: bool = False
    p: float = 1.0
    share_low: float = _NAN
    share_high: float = _NAN
    delta_low: float = _NAN
    delta_high: float = _NAN
    delta_log_loss: float = _NAN
    joint_accuracy: float = _NAN
    union_accuracy: float = _NAN
    mlp_delta_accuracy: float = _NAN
    mlp_delta_low: float = _NAN
    mlp_delta_high: float = _NAN
    null_low: float = _NAN
    null_high: float = _NAN
    tail_null_low: float = _NAN
    tail_null_high: float = _NAN
    near_chance: bool = True
    at_ceiling: bool = False
    images: int = 0
    dropped: int = 0
    angles: NDArray[np.float64] = field(default_factory=lambda: np.zeros(0))


def measure_binding(
    features: Any,
    concepts: Mapping[str, Any],
    *,
    groups: Any = None,
    seed: int = 0,
    l2: float = 0.01,
    surrogates: int = 0,
    mlp: bool = False,
) -> Measurement:
    """Tests whether features are more than the sum of the concepts' effects.

    Labels are balanced by dropping images. `bound` is for this layer alone, whereas `probe`
    corrects it over the layers.

    Args:
        features: N x d, as an array or a tensor.
        concepts: N labels for each of two or more concepts, by the concept's name.
        groups: N names, which are equal for the repeats of one stimulus. Those count as one, and
            so do equal rows.
        seed: Seed of the splits and of the test.
        l2: Penalty of the linear probes.
        surrogates: Additive surrogates for the null band; 0 for none.
        mlp: Also measure ΔAcc with MLP probes.

    Returns:
        An object with an attribute for each measure, such as `conjunction_share`.
    """
    stated = {} if groups is None else {"groups": groups}
    repeats = Repeats(stated, {"features": row_digests({"features": features})})
    design = balanced_design(concepts, seed, repeats=repeats)
    return measure(features, design, "features", seed, l2, surrogates, mlp)


@torch.inference_mode(False)
@torch.no_grad()
def measure(
    features: Any,
    design: Design,
    name: str,
    seed: int,
    l2: float,
    surrogates: int,
    mlp: bool,
    resamples: int = 1999,
) -> Measurement:
    """Measures the geometry, the accuracy gaps and the interaction of one layer's features."""
    require(l2 > 0, "l2 must be above 0")
    matrix, precision = as_matrix(features, name)
    require(
        len(matrix) == len(design.stimulus_of),
        f"{name}: has {len(matrix):,} rows, but there are {len(design.stimulus_of):,} labels",
    )
    x = design.mean_of_repeats(matrix)[design.rows]  # n x C x d
    basis = interaction.additive_basis(design.codes)
    size = _rms(x)
    x = x - x.mean((0, 1))
    rounding = max(2 * precision * size, 1e-5 * _rms(x))
    out = Measurement(images=design.rows.numel(), dropped=design.total - design.rows.numel())
    out.p = interaction.interaction_p(x, basis, rounding, resamples, seed)
    out.bound = out.p <= ALPHA
    out.conjunction_share, out.share_low, out.share_high = interaction.conjunction_share(
        x, basis, rounding
    )
    train, test = x.tensor_split([2 * len(x) // 3])
    if _rms(train - train.mean((0, 1))) <= rounding:
        return out  # constant features: no probe has a direction
    mean, axes = principal_axes(train.flatten(0, 1))
    train = (train - mean) @ axes
    test = (test - mean) @ axes
    geometry, joint = _geometry(train, design.codes, l2, 1e-7)
    if geometry is None:
        return out
    out.score = geometry.score
    out.rank_matched = geometry.rank_matched
    out.tail_energy = geometry.tail_energy
    out.angles = geometry.angles
    union = torch.from_numpy(geometry.union_basis)
    _add_function(out, joint, fit_logistic(*_samples(train @ union), l2), test, union)
    if mlp:
        raw = _mlp_hits(train, test, seed)
        inside = _mlp_hits(train @ union, test @ union, seed)
        out.mlp_delta_accuracy, out.mlp_delta_low, out.mlp_delta_high = accuracy_gap(raw, inside)
    if surrogates:
        _add_null_band(out, train, design.codes, l2, surrogates, seed)
    return out


def _rms(x: Tensor) -> float:
    return float(x.square().mean().sqrt())


def _samples(x: Tensor) -> tuple[Tensor, Tensor]:
    """Flattens n x C x d to N x d, and also returns each row's combination."""
    return x.flatten(0, 1), torch.arange(x.shape[1]).repeat(len(x))


def _geometry(
    train: Tensor, codes: Tensor, l2: float, tolerance: float
) -> tuple[Geometry | None, Linear]:
    x, labels = _samples(train)
    joint = fit_logistic(x, labels, l2, tolerance)
    singles = [fit_logistic(x, code[labels], l2, tolerance).weights for code in codes]
    if not joint.weights.any() or not any(weights.any() for weights in singles):
        return None, joint
    return binding_score(singles, joint.weights), joint


def accuracy_gap(first: Tensor, second: Tensor) -> tuple[float, float, float]:
    """Returns the difference of two probes' accuracies on the same images, and its 95% interval.

    Agresti and Min's interval, which does not shrink to nothing when the probes agree.
    """
    wins = int((first & ~second).sum())
    losses = int((second & ~first).sum())
    n = len(first) + 2
    centre = (wins - losses) / n
    half = 1.96 * math.sqrt(wins + losses + 1 - (wins - losses) ** 2 / n) / n
    return (wins - losses) / len(first), max(centre - half, -1.0), min(centre + half, 1.0)


def _add_function(
    out: Measurement, raw: Linear, inside: Linear, test: Tensor, union: Tensor
) -> None:
    x, labels = _samples(test)
    logits = raw.logits(x), inside.logits(x @ union)
    hits = [each.argmax(1) == labels for each in logits]
    out.delta_accuracy, out.delta_low, out.delta_high = accuracy_gap(*hits)
    out.joint_accuracy, out.union_accuracy = (float(each.double().mean()) for each in hits)
    out.delta_log_loss = float(
        F.cross_entropy(logits[1], labels) - F.cross_entropy(logits[0], labels)
    )
    chance = 1 / test.shape[1]
    out.near_chance = out.joint_accuracy < chance + max(0.05, 3 * math.sqrt(chance / len(x)))
    out.at_ceiling = min(out.joint_accuracy, out.union_accuracy) >= 0.98
    out.paper_rule = out.rank_matched > 1e-9 and out.delta_accuracy > 0


def _mlp_hits(train: Tensor, test: Tensor, seed: int) -> Tensor:
    (x, labels) = _samples(train.float())
    (held_out, truth) = _samples(test.float())
    head = MLPProbe(x.shape[1], train.shape[1], seed)
    rows = torch.randint(len(x), (250, 256), generator=torch.Generator().manual_seed(seed))
    head.fit((x[batch], labels[batch]) for batch in rows)
    return head(held_out).argmax(1) == truth


def _add_null_band(
    out: Measurement, train: Tensor, codes: Tensor, l2: float, count: int, seed: int
) -> None:
    """Adds the range of scores on features that are additive by construction, and as noisy."""
    fit, residuals = interaction.additive_fit(train, interaction.additive_basis(codes))
    generator = torch.Generator().manual_seed(seed)
    scores = []
    for _ in range(count):
        signs = interaction.random_signs(*train.shape[:2], 1, generator=generator)
        if geometry := _geometry(fit + signs * residuals, codes, l2, 1e-4)[0]:
            scores.append((geometry.rank_matched, geometry.tail_energy))
    if scores:
        out.null_low, out.tail_null_low = np.min(scores, axis=0).tolist()
        out.null_high, out.tail_null_high = np.max(scores, axis=0).tolist()
