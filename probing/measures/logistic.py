"""Linear probes, fitted to convergence from zero: what is left of a random start looks bound."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Linear(NamedTuple):
    weights: Tensor  # classes x d; the rows sum to zero, so k classes span k - 1 dimensions
    bias: Tensor

    def logits(self, x: Tensor) -> Tensor:
        return x @ self.weights.T + self.bias


def principal_axes(train: Tensor) -> tuple[Tensor, Tensor]:
    """A mean, and a d x r map to the principal axes of N x d features, divided by one scale.

    A penalised probe lies in this span anyway. The signs of the axes are set by the samples,
    so all that follows is the same however the feature space was rotated.
    """
    mean = train.mean(0)
    centred = train - mean
    wide = centred.shape[1] > len(centred)
    energy, axes = torch.linalg.eigh(centred @ centred.T if wide else centred.T @ centred)
    kept = energy > 1e-12 * energy[-1]
    axes = (F.normalize(centred.T @ axes[:, kept], dim=0) if wide else axes[:, kept]).flip(1)
    signs = (torch.arange(1.0, len(train) + 1).sin().to(train) @ centred @ axes).sign()
    return mean, axes * signs.where(signs != 0, 1.0) / centred.square().mean().sqrt()


def fit_logistic(x: Tensor, labels: Tensor, l2: float, tolerance: float = 1e-7) -> Linear:
    """Minimises the mean cross-entropy + l2 / 2 · |W|² by L-BFGS. `x` is N x d.

    Each weight is searched in units of its likely curvature, which on principal axes saves
    most of the iterations.
    """
    target = F.one_hot(labels).to(x).T.contiguous()  # classes x N
    x = F.pad(x, (0, 1), value=1)
    penalty = F.pad(x.new_full((x.shape[1] - 1,), l2), (0, 1))
    unit = (0.02 * x.square().mean(0) + penalty).rsqrt()
    x = x * unit
    penalty = penalty * unit.square()
    by_column = x.T.contiguous().T  # with few classes, twice as quick in the gradient's product
    searched = x.new_zeros(len(target), x.shape[1])
    optimizer = torch.optim.LBFGS(
        [searched],
        max_iter=5000,
        history_size=8,
        tolerance_grad=tolerance,
        tolerance_change=tolerance**2 / 10,
        line_search_fn="strong_wolfe",
    )

    def loss() -> Tensor:
        log_p = (searched @ x.T).log_softmax(0)
        searched.grad = (log_p.exp() - target) @ by_column / len(x) + penalty * searched
        return (penalty * searched.square()).sum() / 2 - (log_p * target).sum() / len(x)

    optimizer.step(loss)
    weights = (searched - searched.mean(0)) * unit
    return Linear(weights[:, :-1], weights[:, -1])
