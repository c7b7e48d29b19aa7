"""Linear probes, fitted to convergence from zero: what is left of a random start looks bound."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_STEPS = 200
_MOST_HALVINGS = 30
_LIKELY_VARIANCE = 0.02  # p (1 - p), of a fitted probe
_TINY = 1e-12


class Linear(NamedTuple):
    """Holds a fitted linear probe."""

    weights: Tensor  # classes x d; the rows sum to zero, so k classes span k - 1 dimensions
    bias: Tensor

    def logits(self, x: Tensor) -> Tensor:
        return x @ self.weights.T + self.bias


def principal_axes(train: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a mean, and a d x r map to the principal axes of N x d features, divided by one
    scale.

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
    """Minimises the mean cross-entropy + l2 / 2 · |W|² by Newton's method. `x` is N x d.

    It ends when no gradient is above `tolerance`, in units of its weight's likely curvature.
    """
    problem = _Problem(x.double(), labels, l2)
    weights = problem.x.new_zeros(len(problem.target), problem.x.shape[1])
    logits = torch.zeros_like(problem.target)
    for _ in range(_MOST_STEPS):
        probabilities = logits.softmax(0)
        gradient = problem.gradient(weights, probabilities)
        if (gradient * problem.unit).abs().max() <= tolerance:
            break
        step = problem.newton_step(gradient, probabilities)
        logit_step = step @ problem.x.T
        loss = problem.loss(weights, logits)
        for _ in range(_MOST_HALVINGS):
            if problem.loss(weights + step, logits + logit_step) <= loss:
                break
            step = step / 2
            logit_step = logit_step / 2
        weights = weights + step
        logits = logits + logit_step
    weights = (weights - weights.mean(0)).to(x)
    return Linear(weights[:, :-1], weights[:, -1])


class _Problem:
    """The loss and its derivatives. Weights are classes x (d + 1), and the last is the bias.

    The gradient is in float64, so the solution is exact. Steps may be rough, so they use float32.
    """

    def __init__(self, x: Tensor, labels: Tensor, l2: float) -> None:
        self.target = F.one_hot(labels).to(x).T.contiguous()  # classes x N
        self.x = F.pad(x, (0, 1), value=1)
        self.penalty = F.pad(x.new_full((x.shape[1],), l2), (0, 1))
        self.mean_squares = self.x.square().mean(0)
        self.unit = (_LIKELY_VARIANCE * self.mean_squares + self.penalty).rsqrt()
        self.columns = self.x.T.float().contiguous()

    def loss(self, weights: Tensor, logits: Tensor) -> Tensor:
        cross_entropy = -(logits.log_softmax(0) * self.target).sum() / len(self.x)
        return cross_entropy + (self.penalty * weights.square()).sum() / 2

    def gradient(self, weights: Tensor, probabilities: Tensor) -> Tensor:
        return (probabilities - self.target) @ self.x / len(self.x) + self.penalty * weights

    def newton_step(self, gradient: Tensor, probabilities: Tensor) -> Tensor:
        """Solves for Newton's step, roughly at first and more closely as the gradient shrinks."""
        variance = (probabilities * (1 - probabilities)).mean() + _TINY
        diagonal = variance * self.mean_squares + self.penalty
        probabilities = probabilities.float()
        penalty = self.penalty.float()

        def times_hessian(direction: Tensor) -> Tensor:
            change = probabilities * (direction @ self.columns)
            change = change - probabilities * change.sum(0)
            return change @ self.columns.T / len(self.x) + penalty * direction

        accuracy = min(0.3, float(gradient.norm()) ** 0.5)
        step = _conjugate_gradients(times_hessian, -gradient.float(), diagonal.float(), accuracy)
        return step.double()


def _conjugate_gradients(
    times_matrix: Callable[[Tensor], Tensor], goal: Tensor, diagonal: Tensor, accuracy: float
) -> Tensor:
    """Solves A s = goal, until the residual is the share `accuracy` of the goal.

    `diagonal` is near that of A. On principal axes it saves most of the iterations.
    """
    solution = torch.zeros_like(goal)
    residual = goal
    direction = residual / diagonal
    error = (residual * direction).sum()
    small_enough = accuracy**2 * error
    for _ in range(_MOST_STEPS):
        change = times_matrix(direction)
        curvature = (direction * change).sum()
        if curvature <= 0:  # only rounding can make it so, and then no step helps
            break
        solution = solution + error / curvature * direction
        residual = residual - error / curvature * change
        last_error = error
        error = (residual.square() / diagonal).sum()
        if error <= small_enough:
            break
        direction = residual / diagonal + error / last_error * direction
    return solution
