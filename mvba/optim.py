"""The optimiser and its schedule: Adam or AdamW, alone or with Muon for weight matrices."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adam import adam

from mvba.config.options import OptimizerOptions

Rate = float | Tensor
_SMALLEST_MATRIX = 16
_MUON_MOMENTUM = 0.9
_ADAMW_DECAY = 0.01  # as in torch


def schedule(step: int, max_steps: float, options: OptimizerOptions) -> float:
    """Returns the learning rate's factor for the update after `step` others: up, and then down to
    0.
    """
    factor = min((step + 1) / max(options.warmup_steps, 1), 1.0)
    if options.schedule == "cosine":
        share_done = (step - options.warmup_steps) / max(max_steps - options.warmup_steps, 1)
        factor *= (1 + math.cos(math.pi * min(max(share_done, 0.0), 1.0))) / 2
    elif options.decay:
        factor *= min(max((1 - step / max_steps) / options.decay, 0.0), 1.0)
    if options.half_life:
        factor *= 0.5 ** (max(step - options.half_life_from, 0) / options.half_life)
    return factor


def clip_gradients(optimizer: torch.optim.Optimizer, limit: float) -> Tensor:
    """Returns the gradients' norm as it was before. A `limit` of 0 is no limit."""
    params = [p for group in optimizer.param_groups for p in group["params"]]
    norm = nn.utils.get_total_norm([p.grad for p in params if p.grad is not None])
    if limit:
        nn.utils.clip_grads_with_norm_(params, limit, norm)
    return norm


def orthogonalise(x: Tensor) -> Tensor:
    """Pushes every singular value of n x rows x columns towards 1, by Muon's Newton-Schulz steps.

    It is quickest with no more rows than columns. Rows and columns of zeros change nothing.
    """
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x.bmm(x.mT)
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class StackedMatrices:
    """Orthogonalises matrices of many shapes in a few operations.

    Each matrix is laid on its long side, and padded with zeros into a stack with others of a like
    height. A stack is kept as indices into all matrices joined end to end, followed by one zero.
    """

    def __init__(self, params: list[Tensor]) -> None:
        self.sizes = [p.numel() for p in params]
        zero_index = sum(self.sizes)
        by_height = defaultdict(list)
        scales = []
        for p, indices in zip(params, torch.arange(zero_index).split(self.sizes), strict=True):
            matrix = indices.view(len(p), -1)
            rows, columns = matrix.shape
            scales.append(torch.full((p.numel(),), -(max(1, rows / columns) ** 0.5)))
            wide = matrix.T if rows > columns else matrix
            by_height[(len(wide) - 1).bit_length()].append(wide)

        self.stacks = []
        for matrices in by_height.values():
            rows = max(matrix.shape[0] for matrix in matrices)
            columns = max(matrix.shape[1] for matrix in matrices)
            padded = [
                F.pad(m, (0, columns - m.shape[1], 0, rows - m.shape[0]), value=zero_index)
                for m in matrices
            ]
            self.stacks.append(torch.stack(padded).to(params[0].device))
        self.unstack = torch.cat([stack.flatten() for stack in self.stacks]).argsort()[:zero_index]
        self.scales = torch.cat(scales).to(params[0])
        self.zero = params[0].new_zeros(1)

    def __call__(self, updates: list[Tensor], lr: Rate) -> list[Tensor]:
        """Returns what to add to each parameter."""
        joined = torch.cat([*(update.reshape(-1) for update in updates), self.zero])
        stacks = [joined.index_select(0, stack.view(-1)).view_as(stack) for stack in self.stacks]
        orthogonal = torch.cat([orthogonalise(stack).view(-1) for stack in stacks])
        changes = (orthogonal.index_select(0, self.unstack) * self.scales * lr).split(self.sizes)
        return [change.view(update.shape) for change, update in zip(changes, updates, strict=True)]


class Optimizer(torch.optim.Optimizer):
    """Adam's group and Muon's in one optimiser, so that one step is one `global_step`.

    torch.optim.Muon takes no convolution kernels, and works in bf16 even where that is slow.
    """

    def __init__(self, model: nn.Module, options: OptimizerOptions) -> None:
        for_adam = []
        for_muon = []
        for p in model.parameters():
            if not p.requires_grad:
                continue
            is_matrix = p.ndim in (2, 4) and min(len(p), p[0].numel()) >= _SMALLEST_MATRIX
            if is_matrix and options.name in ("auto", "muon"):
                for_muon.append(p)
            else:
                for_adam.append(p)
        super().__init__([{"params": for_adam}, {"params": for_muon}], {"lr": 0.0})
        self.options = options
        usual_decay = _ADAMW_DECAY if options.name == "adamw" else 0.0
        given_decay = None if options.name == "adam" else options.weight_decay
        self.weight_decay = usual_decay if given_decay is None else given_decay
        self._stacks: dict[object, StackedMatrices] = {}
        self.scale_rates(1.0)

    def scale_rates(self, factor: float) -> None:
        """Sets each group to this share of its peak rate, unless someone else has set its rate."""
        adam_rate = factor * self.options.lr
        rates = adam_rate, adam_rate * self.options.muon_factor
        for group, rate in zip(self.param_groups, rates, strict=False):
            if group["lr"] == group.get("scheduled_lr", group["lr"]):
                group["lr"] = group["scheduled_lr"] = rate

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        self.update(*(group["lr"] for group in self.param_groups))
        return loss

    @torch.no_grad()
    def update(self, *rates: Rate) -> None:
        """Takes one step, at a rate for each group. A CUDA graph needs the rates as tensors."""
        for number, (group, lr) in enumerate(zip(self.param_groups, rates, strict=True)):
            rule = self._muon if number == 1 else self._adam
            if params := [p for p in group["params"] if p.grad is not None]:
                if self.weight_decay:
                    torch._foreach_mul_(params, 1 - lr * self.weight_decay)
                rule(params, [p.grad for p in params], lr)

    def _state(self, name: str, params: list[Tensor]) -> list[Tensor]:
        for p in params:
            if name not in self.state[p]:
                self.state[p][name] = p.new_zeros(()) if name == "count" else torch.zeros_like(p)
        return [self.state[p][name] for p in params]

    def _adam(self, params: list[Tensor], grads: list[Tensor], lr: Rate) -> None:
        adam(
            params,
            grads,
            exp_avgs=self._state("mean", params),
            exp_avg_sqs=self._state("square", params),
            max_exp_avg_sqs=[],
            state_steps=self._state("count", params),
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
        key = (params[0].device, *map(id, params))
        if key not in self._stacks:
            self._stacks[key] = StackedMatrices(params)
        means = self._state("mean", params)
        torch._foreach_lerp_(means, grads, 0.1)
        nesterov = list(torch._foreach_lerp(grads, means, _MUON_MOMENTUM))
        torch._foreach_add_(params, self._stacks[key](nesterov, lr))
