"""The probe heads that are trained by gradient steps, as LightningModules."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from lightning import LightningModule
from torch import Tensor, nn
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, MulticlassAccuracy

from datamodules.utils.errors import require
from probing.device import evaluating


class Head(LightningModule):
    """The base of every probe head. A batch is the head's inputs and then their labels.

    It logs the loss and any `metrics`.
    """

    lr: float
    weight_decay: float

    def __init__(self, metrics: MetricCollection | None = None) -> None:
        super().__init__()
        self.metrics = metrics

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Returns the loss of what `forward` gave."""
        raise NotImplementedError

    def batch_loss(self, batch: Any) -> Tensor:
        """Returns the loss of a batch."""
        return self.loss(self(*batch[:-1]), batch[-1])

    def probabilities(self, logits: Tensor) -> Tensor:
        """Turns the logits into what `metrics` take."""
        return logits

    def training_step(self, batch: Sequence[Tensor], batch_idx: int = 0) -> Tensor:
        loss = self.batch_loss(batch)
        self.log("train/loss", loss, prog_bar=True, batch_size=len(batch[-1]))
        return loss

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int = 0) -> None:
        if self.metrics is None:
            loss = self.batch_loss(batch)
        else:
            logits = self(*batch[:-1])
            loss = self.loss(logits, batch[-1])
            self.metrics.update(self.probabilities(logits), batch[-1].long())
        self.log(f"{self._stage()}/loss", loss, batch_size=len(batch[-1]), sync_dist=True)

    def on_validation_epoch_end(self) -> None:
        if self.metrics is not None:
            for name, value in self.metrics.compute().items():
                self.log(f"{self._stage()}/{name}", value, sync_dist=True)
            self.metrics.reset()

    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batch: Sequence[Tensor], batch_idx: int = 0) -> Tensor:
        return self(*batch[:-1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Not fused: Lightning cannot clip a fused optimiser's gradients under mixed precision.
        return self.optimizer(fused=False)

    def optimizer(self, fused: bool = True) -> torch.optim.Optimizer:
        """Returns a new optimiser of this head."""
        return torch.optim.AdamW(
            self.parameters(), self.lr, weight_decay=self.weight_decay, fused=fused
        )

    def update(self, optimizer: torch.optim.Optimizer, batch: Any) -> None:
        """Takes one training step without a Trainer."""
        optimizer.zero_grad()
        with torch.enable_grad():
            self.batch_loss(batch).backward()
        optimizer.step()

    def fit(self, batches: Iterable[tuple[Tensor, ...]]) -> None:
        """Trains on these batches, as `Trainer.fit` would.

        It is for use inside another Trainer's run, whose signal handlers and ranks a second Trainer
        would take over.
        """
        optimizer = self.optimizer()
        for batch in batches:
            self.update(optimizer, batch)
        self.requires_grad_(False)

    def _stage(self) -> str:
        return "test" if self.trainer.testing else "val"


def small_weights(rows: int, columns: int, seed: int) -> Tensor:
    """Returns a random matrix to start a head from."""
    generator = torch.Generator().manual_seed(seed)
    return 0.1 * (torch.randn(rows, columns, generator=generator) / math.sqrt(rows))


class MLPProbe(Head):
    """Classifies features by one hidden layer. A batch is (features, class).

    Args:
        dim: Size of the features.
        classes: Number of classes.
        seed: Seed of the first weights.
        hidden: Size of the hidden layer.
    """

    lr = 1e-2
    weight_decay = 0.3

    def __init__(self, dim: int, classes: int, seed: int = 0, hidden: int = 128) -> None:
        accuracy = MulticlassAccuracy(classes, average="micro")
        super().__init__(MetricCollection({"accuracy": accuracy}))
        self.save_hyperparameters()
        self.first = nn.Parameter(small_weights(dim, hidden, seed))
        self.second = nn.Parameter(small_weights(hidden, classes, seed + 1))
        self.shift, self.bias = (nn.Parameter(torch.zeros(size)) for size in (hidden, classes))

    def forward(self, x: Tensor) -> Tensor:
        return (x @ self.first + self.shift).relu() @ self.second + self.bias

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels)


class PairProbe(Head):
    """logit(same) = <Wᵀa, Wᵀb> + c. A batch is (a, b, same), as `PairDataModule` yields it.

    The paper has no c; without it the threshold, and so the accuracy, is arbitrary. Features
    B x `dim` are standardised as in training, or their common offset would drown the product.

    Args:
        dim: Size of the features.
        rank: Size of the projection.
        seed: Seed of its first weights.
        backbone: Turns a and b into B x `dim` features; without it they must be features already.
            It stays frozen and in eval mode, and is not saved with the probe.
        layers: Probe this many layers at once, from standardised features L x B x `dim`. They
            share nothing, so one's result does not depend on the others. Metrics are of the last.
    """

    lr = 3e-3
    weight_decay = 0.3

    def __init__(
        self,
        dim: int,
        rank: int = 32,
        seed: int = 0,
        *,
        backbone: nn.Module | None = None,
        layers: int = 1,
    ) -> None:
        super().__init__(MetricCollection({"auc": BinaryAUROC(), "accuracy": BinaryAccuracy()}))
        self.save_hyperparameters(ignore="backbone")
        self._frozen = [backbone] if backbone is not None else []  # a list hides it from torch
        self.projection = nn.Parameter(small_weights(dim, rank, seed).repeat(layers, 1, 1))
        self.bias = nn.Parameter(torch.zeros(layers, 1))
        self.norm = nn.BatchNorm1d(dim, eps=1e-10, momentum=None, affine=False)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """Returns B logits, or L x B for features of L layers."""
        for backbone in self._frozen:
            with torch.no_grad(), evaluating(backbone):
                a = backbone(a)
                b = backbone(b)
        dim = self.projection.shape[1]
        require(
            a.ndim in (2, 3) and a.shape[-1] == dim,
            f"PairProbe needs features B x {dim}, not {tuple(a.shape)}; images need a backbone",
        )
        if a.ndim == 2:
            a, b = self.norm(torch.cat([a, b]).float()).chunk(2)
        logits = ((a @ self.projection) * (b @ self.projection)).sum(2) + self.bias
        return logits if a.ndim == 3 else logits[-1]

    def setup(self, stage: str) -> None:
        for backbone in self._frozen:
            backbone.to(self.trainer.strategy.root_device)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        same = labels.to(logits).expand_as(logits)
        return F.binary_cross_entropy_with_logits(logits, same, reduction="none").mean(-1).sum()

    def probabilities(self, logits: Tensor) -> Tensor:
        # Not a sigmoid, which would tie all large logits at 1. This rises, and is 0.5 at 0.
        return 0.5 + 0.5 * F.softsign(torch.atleast_2d(logits)[-1].float())


class PatchProbe(Head):
    """logit(same object) = c - |Wᵀ(a - b)|², for each two of an image's tokens: N x C -> N x N.

    A batch is (tokens, objects). Tokens are standardised as those of `sample` are.
    """

    lr = 3e-3
    weight_decay = 0.3
    mean: Tensor
    spread: Tensor

    def __init__(self, sample: Tensor, rank: int = 64, seed: int = 0) -> None:
        super().__init__()
        spread, mean = torch.std_mean(sample, 0)
        least = 0.1 * spread[spread > 0].median() if spread.any() else 1.0
        self.register_buffer("mean", mean)
        self.register_buffer("spread", spread.clamp(min=least))
        self.projection = nn.Parameter(small_weights(sample.shape[1], rank, seed))
        self.bias = nn.Parameter(torch.ones(()))

    def forward(self, tokens: Tensor) -> Tensor:
        x = (tokens - self.mean) / self.spread @ self.projection
        squares = x.square().sum(-1, keepdim=True)
        return self.bias + 2 * x @ x.mT - squares - squares.mT

    def loss(self, logits: Tensor, objects: Tensor) -> Tensor:
        """Returns the cross-entropy over pairs of tokens.

        `objects` is B x N, with 0 for a token that does not count.
        """
        counts = ((objects[:, :, None] > 0) & (objects[:, None] > 0)).triu(1).float()
        same = (objects[:, :, None] == objects[:, None]).float()
        total = F.binary_cross_entropy_with_logits(logits, same, counts, reduction="sum")
        return total / counts.sum().clamp(min=1)
