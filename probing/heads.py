"""The probe heads that are trained by gradient steps, as LightningModules."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from lightning import LightningModule
from torch import Tensor, nn


class Head(LightningModule):
    lr: float
    weight_decay: float

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            self.parameters(), self.lr, weight_decay=self.weight_decay, fused=True
        )

    def fit(self, batches: Iterable[tuple[Tensor, ...]]) -> None:
        """What `Trainer.fit` does, for use inside another Trainer's run, whose signal handlers
        and ranks a second one would take over.
        """
        optimizer = self.configure_optimizers()
        with torch.enable_grad():
            for batch in batches:
                optimizer.zero_grad()
                self.training_step(batch).backward()  # type: ignore[union-attr]
                optimizer.step()
        self.requires_grad_(False)


def _initial(rows: int, columns: int, seed: int) -> Tensor:
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed)) / math.sqrt(
        rows
    )


class MLPProbe(Head):
    """Features B x d -> class logits, through one hidden layer."""

    lr, weight_decay = 1e-2, 0.3

    def __init__(self, dim: int, classes: int, seed: int, hidden: int = 128) -> None:
        super().__init__()
        self.first = nn.Parameter(0.1 * _initial(dim, hidden, seed))
        self.second = nn.Parameter(0.1 * _initial(hidden, classes, seed + 1))
        self.shift, self.bias = (nn.Parameter(torch.zeros(size)) for size in (hidden, classes))

    def forward(self, x: Tensor) -> Tensor:
        return (x @ self.first + self.shift).relu() @ self.second + self.bias

    def training_step(self, batch: tuple[Tensor, ...]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])


class PairProbe(Head):
    """logit(same) = <Wᵀa, Wᵀb> + c, for L layers at once: a and b are L x B x d.

    The paper has no c; without it the threshold, and so the accuracy, is arbitrary.
    Layers share nothing, so a layer's result does not depend on which others are probed.
    """

    lr, weight_decay = 3e-3, 0.3

    def __init__(self, layers: int, dim: int, rank: int, seed: int) -> None:
        super().__init__()
        self.projection = nn.Parameter(0.1 * _initial(dim, rank, seed).repeat(layers, 1, 1))
        self.bias = nn.Parameter(torch.zeros(layers, 1))

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return ((a @ self.projection) * (b @ self.projection)).sum(2) + self.bias

    def training_step(self, batch: tuple[Tensor, ...]) -> Tensor:
        a, b, same = batch
        logits = self(a, b)
        loss = F.binary_cross_entropy_with_logits(logits, same.expand_as(logits), reduction="none")
        return loss.mean(1).sum()
