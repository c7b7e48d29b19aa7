"""Predicts each object's properties from frozen slots, after Dittadi and others (2022).

One head is shared by all slots. Slots are matched to objects by the Hungarian method, on the
overlap of their masks or on the head's own loss.
"""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from scipy import stats
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from probing.heads import Head
from probing.measures.units import mean_with_interval

HIDDEN_UNITS = 256
_EPOCHS = 10
_VALIDATE_EVERY = 100
_BATCH = 64
_LEARNING_RATES = {"linear": 3e-2, "mlp": 5e-3}


class Property(NamedTuple):
    """Describes one property that a head predicts."""

    size: int  # the number of its classes, or of its numbers
    is_category: bool


class Objects(NamedTuple):
    """The slots and the true objects of N images. An image has up to M objects."""

    slots: Tensor  # N x K x D
    targets: Mapping[str, Tensor]  # classes N x M, or standardised numbers N x M x size
    slot_of: Tensor | None  # N x M: each object's slot, or -1; None to match by loss
    counts: Tensor  # N

    def take(self, rows: Tensor) -> "Objects":
        targets = {name: values[rows] for name, values in self.targets.items()}
        slot_of = None if self.slot_of is None else self.slot_of[rows]
        return Objects(self.slots[rows], targets, slot_of, self.counts[rows])


class Score(NamedTuple):
    """Holds how well one property was predicted, with its 95% interval."""

    value: float  # accuracy or R²
    low: float
    high: float
    by_image: NDArray[np.floating] | None  # each image's accuracy; NaN if it has no object
    unbound: float = np.nan  # the value, if each object is given the property of the next one
    merits: ArrayLike = ()  # of each image; higher is better
    rival_merits: ArrayLike = ()  # the same for `unbound`


class PropertyProbe(Head):
    """Predicts an object's properties from its slot. A batch is `Objects`.

    Args:
        dim: Size of a slot.
        properties: What to predict, by name.
        kind: `linear`, or `mlp` for one hidden layer.
    """

    weight_decay = 0.0

    def __init__(self, dim: int, properties: Mapping[str, Property], kind: str = "linear") -> None:
        super().__init__()
        self.properties = properties
        self.lr = _LEARNING_RATES[kind]
        outputs = sum(own.size for own in properties.values())
        self.network: nn.Module = nn.Linear(dim, outputs)
        if kind == "mlp":
            hidden = nn.Linear(dim, HIDDEN_UNITS)
            self.network = nn.Sequential(hidden, nn.LeakyReLU(), nn.Linear(HIDDEN_UNITS, outputs))

    def forward(self, slots: Tensor, *_targets: object) -> dict[str, Tensor]:
        """Returns each property's logits or numbers, N x K x size."""
        parts = self.network(slots).split([own.size for own in self.properties.values()], 2)
        return dict(zip(self.properties, parts, strict=True))

    def batch_loss(self, batch: Objects) -> Tensor:
        """Returns the mean loss of the objects, each under the slot that it is matched to."""
        costs = _costs(self(batch.slots), batch)
        slot_of = _matching(costs, batch)
        chosen = costs.take_along_dim(slot_of.clamp(min=0)[..., None], 2)[..., 0]
        return (chosen * (slot_of >= 0)).sum() / (slot_of >= 0).sum().clamp(min=1)


def matched(costs: Tensor, counts: Tensor) -> Tensor:
    """Returns each object's slot, from losses N x M x K.

    It is -1 for padding, and where slots run out.
    """
    slot_of = np.full(costs.shape[:2], -1)
    for row, cost, count in zip(slot_of, costs.numpy(), counts.tolist(), strict=True):
        objects, slots = linear_sum_assignment(cost[:count])
        row[objects] = slots
    return torch.from_numpy(slot_of)


@torch.inference_mode(False)
def property_scores(
    splits: Mapping[str, Objects],
    properties: Mapping[str, Property],
    head: str,
    seed: int,
    least_steps: int,
) -> dict[str, Score]:
    """Trains a `linear` or `mlp` head on `train`, picks its step on `val`, and scores `test`."""
    probe = _trained(splits["train"], splits["val"], properties, head, seed, least_steps)
    test = splits["test"]
    with torch.no_grad():
        outputs = probe(test.slots)

    scores = {}
    for name, kind in properties.items():
        exchanged = test._replace(targets={**test.targets, name: _of_next_object(test, name)})
        merits, spreads = _merits(outputs, test, name)
        rival_merits, _ = _merits(outputs, exchanged, name)
        if kind.is_category:
            score = Score(*mean_with_interval(merits), merits, float(np.nanmean(rival_merits)))
        elif spreads.any():
            score = _r_squared(-merits, spreads)._replace(
                unbound=1 + rival_merits.sum() / spreads.sum()
            )
        else:
            score = Score(np.nan, np.nan, np.nan, None)
        scale = spreads.mean() if spreads.any() else 1.0  # so that their gaps are in R²
        scores[name] = score._replace(merits=merits / scale, rival_merits=rival_merits / scale)
    return scores


def _of_next_object(objects: Objects, name: str) -> Tensor:
    """Moves each scene's values on to other objects.

    Slots that hold a bag of features fit them as well.
    """
    values = objects.targets[name]
    following = (torch.arange(values.shape[1]) + 1) % objects.counts.clamp(min=1)[:, None]
    return values[torch.arange(len(values))[:, None], following]


def _merits(
    outputs: Mapping[str, Tensor], objects: Objects, name: str
) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
    """Returns each image's accuracy; or for numbers, its squared error made negative, and its
    spread.
    """
    slot_of = _matching(_costs(outputs, objects), objects)
    is_object = torch.arange(slot_of.shape[1]) < objects.counts[:, None]
    has_slot = slot_of >= 0
    predicted = outputs[name].take_along_dim(slot_of.clamp(min=0)[..., None], 1)  # N x M x size
    target = objects.targets[name]
    if not target.is_floating_point():
        hits = (predicted.argmax(2) == target) & has_slot
        return (hits.sum(1) / objects.counts).double().numpy(), np.zeros(0)

    def by_image(differences: Tensor) -> NDArray[np.floating]:
        return (differences.double().square().sum(2) * is_object).sum(1).numpy()

    # An object without a slot gets the mean, which is 0.
    predicted = predicted * has_slot[..., None]
    return -by_image(predicted - target), by_image(target - target[is_object].mean(0))


def _trained(
    train: Objects,
    val: Objects,
    properties: Mapping[str, Property],
    head: str,
    seed: int,
    least_steps: int,
) -> PropertyProbe:
    steps = max(least_steps, _EPOCHS * len(train.slots) // _BATCH)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        probe = PropertyProbe(train.slots.shape[2], properties, head)
        batches = torch.randint(len(train.slots), (steps, _BATCH))
    optimizer = probe.optimizer()
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    candidates: list[tuple[float, dict[str, Tensor]]] = []
    for step, rows in enumerate(batches, 1):
        probe.update(optimizer, train.take(rows))
        schedule.step()
        if step % _VALIDATE_EVERY == 0 or (step == steps and not candidates):
            with torch.no_grad():
                candidates.append((float(probe.batch_loss(val)), copy.deepcopy(probe.state_dict())))
    probe.load_state_dict(min(candidates, key=lambda candidate: candidate[0])[1])
    return probe


def _costs(outputs: Mapping[str, Tensor], objects: Objects) -> Tensor:
    """Returns the loss of each object under each slot, N x M x K."""
    terms = []
    for name, predicted in outputs.items():
        target = objects.targets[name]
        if target.is_floating_point():
            terms.append((target[:, :, None] - predicted[:, None]).square().mean(3))
        else:
            one_hot = F.one_hot(target, predicted.shape[2]).float()
            terms.append(-one_hot @ predicted.log_softmax(2).mT)
    return torch.stack(terms).sum(0)


def _matching(costs: Tensor, objects: Objects) -> Tensor:
    return matched(costs.detach(), objects.counts) if objects.slot_of is None else objects.slot_of


def _r_squared(errors: NDArray[np.floating], spreads: NDArray[np.floating]) -> Score:
    """Returns R² over all of a property's numbers. The interval resamples images."""

    def explained(a: NDArray[np.floating], b: NDArray[np.floating], axis: int = -1) -> float:
        return 1 - a.sum(axis) / b.sum(axis)  # type: ignore[no-any-return]

    interval = stats.bootstrap(
        (errors, spreads), explained, n_resamples=1000, paired=True, method="percentile", rng=0
    ).confidence_interval
    return Score(float(explained(errors, spreads)), float(interval.low), float(interval.high), None)
