"""Adam, with Muon for the weight matrices where the recipe asks for it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adam import adam

from mvba.config.options import OptimizerOptions

Rate = float | Tensor


def schedule(step: int, max_steps: float, options: OptimizerOptions) -> float:
    """The learning rate's factor for the update after `step` others: up, level, down to 0."""
    up = (step + 1) / max(options.warmup_steps, 1)
    down = (1 - step / max_steps) / options.decay if options.decay else 1.0
    return min(up, 1.0) * min(max(down, 0.0), 1.0)


def clip_gradients(optimizer: torch.optim.Optimizer, limit: float) -> Tensor:
    """Returns their norm as it was before. A `limit` of 0 is none."""
    params = [p for group in optimizer.param_groups for p in group["params"]]
    norm = nn.utils.get_total_norm([p.grad for p in params if p.grad is not None])
    if limit:
        nn.utils.clip_grads_with_norm_(params, limit, norm)
    return norm


def orthogonalise(x: Tensor) -> Tensor:
    """Push every singular value of n x rows x columns towards 1 (Newton-Schulz, as in Muon).

    It is quickest with no more rows than columns. Rows and columns of zeros change nothing.
    """
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x.bmm(x.mT)
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Stacks:
    """Orthogonalises matrices of many shapes in a few operations.

    Each is laid on its long side, and padded with zeros into a stack with those of a like height.
    """

    def __init__(self, params: list[Tensor]) -> None:
        self.sizes, device = [p.numel() for p in params], params[0].device
        total, alike = sum(self.sizes), defaultdict(list)
        numbers, scales = torch.arange(total).split(self.sizes), []
        for p, own in zip(params, numbers, strict=True):
            own = own.view(len(p), -1)
            scales.append(torch.full((p.numel(),), -(max(1, len(own) / own.shape[1]) ** 0.5)))
            wide = own.T if len(own) > own.shape[1] else own
            alike[(len(wide) - 1).bit_length()].append(wide)
        self.stacks = []  # of places in the joined updates; the place after them holds a zero
        for members in alike.values():
            rows, columns = map(max, zip(*(member.shape for member in members), strict=True))
            padding = [(0, columns - m.shape[1], 0, rows - len(m)) for m in members]
            padded = [
                F.pad(m, edges, value=total) for m, edges in zip(members, padding, strict=True)
            ]
            self.stacks.append(torch.stack(padded).to(device))
        self.back = torch.cat([stack.flatten() for stack in self.stacks]).argsort()[:total]
        self.scales, self.zero = torch.cat(scales).to(params[0]), params[0].new_zeros(1)

    def __call__(self, updates: list[Tensor], lr: Rate) -> list[Tensor]:
        """What to add to each parameter."""
        joined = torch.cat([*(update.reshape(-1) for update in updates), self.zero])
        done = [
            orthogonalise(joined.index_select(0, stack.view(-1)).view_as(stack)).view(-1)
            for stack in self.stacks
        ]
        parts = (torch.cat(done).index_select(0, self.back) * self.scales * lr).split(self.sizes)
        return [part.view(update.shape) for part, update in zip(parts, updates, strict=True)]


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
        self.options, self._stacks = options, dict[object, Stacks]()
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
        means, key = self._kept("mean", params), (params[0].device, *map(id, params))
        if key not in self._stacks:
            self._stacks[key] = Stacks(params)
        torch._foreach_lerp_(means, grads, 0.1)
        nesterov = list(torch._foreach_lerp(grads, means, 0.9))
        torch._foreach_add_(params, self._stacks[key](nesterov, lr))
