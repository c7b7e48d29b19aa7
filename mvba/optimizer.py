"""Adam, with Muon for the weight matrices where the recipe asks for it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from mvba.config.options import OptimizerOptions

Rate = float | Tensor


def schedule(step: int, max_steps: float, options: OptimizerOptions) -> float:
    """The learning rate's factor for the update after `step` others: up, level, down to 0."""
    up = (step + 1) / max(options.warmup_steps, 1)
    down = (1 - step / max_steps) / options.decay if options.decay else 1.0
    return min(up, 1.0) * min(max(down, 0.0), 1.0)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push every singular value of n x rows x columns towards 1 (Newton-Schulz, as in Muon)."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


class Optimizer(torch.optim.Optimizer):
    """Both rules in one optimiser, so that one step is one `global_step`.

    torch.optim.Muon takes no convolution kernels, and works in bf16 even where that is slow.
    """

    def __init__(self, model: nn.Module, options: OptimizerOptions) -> None:
        matrices, others = list[Tensor](), list[Tensor]()
        for p in filter(lambda p: p.requires_grad, model.parameters()):
            is_matrix = p.ndim in (2, 4) and min(len(p), p[0].numel()) >= 16
            (matrices if is_matrix and options.name == "muon" else others).append(p)
        super().__init__([{"params": others}, {"params": matrices}], {"lr": 0.0})
        self.options = options
        self.scale_rates(1.0)

    def scale_rates(self, factor: float) -> None:
        self.param_groups[0]["lr"] = factor * self.options.lr
        self.param_groups[1]["lr"] = factor * self.options.lr * self.options.muon_factor

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        self.update(*(group["lr"] for group in self.param_groups))
        return loss

    @torch.no_grad()
    def update(self, *rates: Rate) -> None:
        """One step at these rates, Adam's and Muon's. A CUDA graph needs them as tensors."""
        for rule, group, lr in zip((self._adam, self._muon), self.param_groups, rates, strict=True):
            if live := [p for p in group["params"] if p.grad is not None]:
                rule(live, [p.grad for p in live], lr)

    def _kept(self, name: str, params: list[Tensor]) -> list[Tensor]:
        for p in params:
            state = self.state[p]
            if name not in state:
                state[name] = p.new_zeros(()) if name == "count" else torch.zeros_like(p)
        return [self.state[p][name] for p in params]

    def _adam(self, params: list[Tensor], grads: list[Tensor], lr: Rate) -> None:
        mean, square, count = (self._kept(name, params) for name in ("mean", "square", "count"))
        adam(
            *(params, grads, mean, square, [], count),
            fused=params[0].device.type in ("cpu", "cuda"),
            amsgrad=False,
            beta1=0.9,
            beta2=self.options.beta2,
            lr=lr,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )

    def _muon(self, params: list[Tensor], grads: list[Tensor], lr: Rate) -> None:
        by_shape = defaultdict(list)
        for p, grad, mean in zip(params, grads, self._kept("mean", params), strict=True):
            nesterov = grad.lerp(mean.lerp_(grad, 0.1), 0.9).flatten(1)
            by_shape[nesterov.shape].append((p, nesterov))
        for (rows, columns), members in by_shape.items():
            updates = orthogonalise(torch.stack([update for _, update in members]))
            size = -(max(1, rows / columns) ** 0.5)
            for (p, _), update in zip(members, updates, strict=True):
                if isinstance(lr, Tensor):
                    p.addcmul_(update.reshape(p.shape), lr, value=size)
                else:
                    p.add_(update.reshape(p.shape), alpha=lr * size)
