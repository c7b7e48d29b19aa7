"""How many bits a layer holds of which colour goes with which shape, given the bag of features.

The measure follows Huang and others (2026). A readout scores every (colour, shape). An assignment's
score is the sum over its pairs, and a softmax over the n! assignments of the scene's own features
gives its probability. Then bits = log2 n! - the held-out cross-entropy. That is a lower bound on
the information, and a bag of features cannot get above 0.
"""

import copy
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from probing.heads import Head, small_weights
from probing.result import Units

_BATCH = 64
_VALIDATIONS = 12
_RANK = 64
_INVERSE_TEMPERATURES = (0.0, 0.125, 0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 3.0)


class Scenes(NamedTuple):
    """A batch: what a readout sees of N scenes, their possible assignments, and the true ones."""

    features: Tensor  # N x C, or tokens N x T x C
    candidates: Tensor  # N x n! x colours x shapes
    true: Tensor  # N

    def take(self, rows: slice) -> "Scenes":
        """Returns some of the scenes."""
        return Scenes(*(part[rows] for part in self))


class LinearReadout(Head):
    """Scores each (colour, shape) by a linear function of a layer's pooled vector.

    Args:
        dim: Size of the vector.
        colours: Number of colours.
        shapes: Number of shapes.
        seed: Seed of the first weights.
    """

    lr = 3e-2
    learning_rates: tuple[float, ...] = (3e-2, 3e-3)  # a noisy code needs the lower one
    weight_decay = 0.3
    reads_tokens = False

    def __init__(self, dim: int, colours: int, shapes: int, seed: int = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(small_weights(dim, colours * shapes, seed))
        self.bias = nn.Parameter(torch.zeros(colours * shapes))
        self.scale = (32 / max(32, dim)) ** 0.5  # so that one learning rate suits all sizes

    def pair_scores(self, features: Tensor) -> Tensor:
        """Returns a score for each (colour, shape), B x (colours * shapes)."""
        return self.scale * features @ self.weight + self.bias

    def forward(self, features: Tensor, candidates: Tensor) -> Tensor:
        """Returns the logits of each scene's assignments, B x n!."""
        return (candidates.flatten(2) * self.pair_scores(features)[:, None]).sum(2)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels)


class QuadraticReadout(LinearReadout):
    """Adds products of two linear functions of the pooled vector to the linear readout."""

    def __init__(self, dim: int, colours: int, shapes: int, seed: int = 0) -> None:
        super().__init__(dim, colours, shapes, seed)
        self.factors = nn.Parameter(small_weights(dim, 2 * _RANK, seed + 1))
        self.mixing = nn.Parameter(10 * small_weights(_RANK, colours * shapes, seed + 2))

    def pair_scores(self, features: Tensor) -> Tensor:
        first, second = (self.scale * features @ self.factors).chunk(2, 1)
        return super().pair_scores(features) + first * second @ self.mixing / math.sqrt(_RANK)


class AttentionReadout(LinearReadout):
    """Attends to a layer's patches, cells or slots with one query for each colour.

    It reads that colour's shape linearly from what it finds.
    """

    learning_rates = (3e-2,)
    weight_decay = 2.0
    reads_tokens = True

    def __init__(self, dim: int, colours: int, shapes: int, seed: int = 0) -> None:
        super().__init__(dim, colours, shapes, seed)
        self.queries = nn.Parameter(small_weights(dim, colours, seed + 1))
        self.shared = nn.Parameter(torch.zeros(dim, 1, shapes))  # a shape looks alike in any colour

    def pair_scores(self, features: Tensor) -> Tensor:
        queries = (self.scale * self.queries.T).expand(len(features), -1, -1)
        logits = torch.bmm(queries, features.mT)  # B x colours x T
        logits = logits - logits.detach().amax(2, keepdim=True)
        attention = logits.clamp(min=-20).softmax(2)  # tinier weights would slow a CPU down
        found = attention @ features  # B x colours x C
        weight = self.weight.view(len(self.weight), found.shape[1], -1) + self.shared
        return self.scale * torch.einsum("bkc,cks->bks", found, weight).flatten(1) + self.bias


READOUTS = {"linear": LinearReadout, "quadratic": QuadraticReadout, "attention": AttentionReadout}


@torch.inference_mode(False)
@torch.no_grad()
def shares_of_bits(
    readout: type[LinearReadout], train: Scenes, val: Scenes, test: Scenes, steps: int, seed: int
) -> Units:
    """Trains a readout, and returns each validation and test scene's share of the log2 n! bits.

    The learning rate, the step and the temperature are chosen on validation. An infinite
    temperature is among the choices, and gives 0 on every scene.
    """
    colours, shapes = train.candidates.shape[2:]
    results = []
    for learning_rate in readout.learning_rates:
        head = readout(train.features.shape[-1], colours, shapes, seed)
        head.lr = learning_rate
        scale = _train(head, train, val, steps, seed)
        on_val = _shares(scale * head(val.features, val.candidates), val.true)
        on_test = _shares(scale * head(test.features, test.candidates), test.true)
        results.append(Units(on_val.numpy(), on_test.numpy()))
    return max(results, key=lambda shares: shares.validation.mean())


def _train(head: LinearReadout, train: Scenes, val: Scenes, steps: int, seed: int) -> float:
    """Leaves the head at its best step on validation, and returns its inverse temperature."""
    optimizer = head.optimizer()
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    generator = torch.Generator().manual_seed(seed)
    best = 0.0, 0.0, copy.deepcopy(head.state_dict())
    for step in range(1, steps + 1):
        # The scenes are in random order, and a slice of them needs no copy.
        first = int(torch.randint(max(1, len(train.true) - _BATCH + 1), (), generator=generator))
        head.update(optimizer, train.take(slice(first, first + _BATCH)))
        schedule.step()
        if step % math.ceil(steps / _VALIDATIONS) == 0 or step == steps:
            logits = head(val.features, val.candidates)
            for scale in _INVERSE_TEMPERATURES:
                if (share := float(_shares(scale * logits, val.true).mean())) > best[0]:
                    best = share, scale, copy.deepcopy(head.state_dict())

    _, scale, weights = best
    head.load_state_dict(weights)
    return scale


def _shares(logits: Tensor, true: Tensor) -> Tensor:
    cross_entropy = F.cross_entropy(logits.double(), true, reduction="none")
    return (1 - cross_entropy / math.log(logits.shape[1])).round(decimals=9)
