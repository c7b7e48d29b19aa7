"""The `fast` recipe's attention: Slot Attention in which each slot has a place in the image."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mvba.model.layers import (
    Frame,
    constant,
    coordinates,
    frame_of,
    match,
    object_slots,
    tokens,
    unit_length,
)
from mvba.model.slot_attention import SlotUpdate


class LocalSlotAttention(nn.Module):
    """logit[k, n] = (q_k + g p_k)·f_n / √C + b_k - λ_k |x_n - c_k|², softmax over slots.

    p_k and c_k are the slot's mean feature and centre from the round before; q_k, b_k and λ_k
    come from the slot. The first slot has λ = 0, so it is the one that can take the background.
    """

    fixed_places: Tensor

    def __init__(
        self,
        feature_dim: int,
        slot_dim: int,
        slots: int,
        iterations: int = 3,
        dropout: float = 0.0,
        seeding: bool = True,
        locality: float = 3.0,
        rivalry: bool = True,
    ) -> None:
        super().__init__()
        dim, self.count, self.iterations = slot_dim, slots, iterations
        self.seeding, self.locality = seeding, locality
        self.start = nn.Linear(feature_dim, dim)
        self.background = nn.Parameter(torch.zeros(dim))
        self.log_gain = nn.Parameter(torch.zeros(()))
        self.query = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, feature_dim + 2))
        self.value = nn.Linear(3 * feature_dim + 3, dim)
        self.update = SlotUpdate(dim, dropout)
        self.register_buffer("fixed_places", torch.rand(slots))
        self.rivalry = Rivalry(dim) if rivalry else None

    def first_places(self, features: Tensor) -> Tensor:
        """B x K: the cell at which each slot starts."""
        grid = coordinates(features.shape[2], features.shape[3], features.device)
        if self.seeding:
            return distinct_places(features.detach(), grid, self.count)
        return (self.fixed_places * len(grid)).long().expand(len(features), -1)

    def forward(self, features: Tensor, places: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Features B x C x h x w -> slots B x K x D, and attention B x K x h x w."""
        _, channels, height, width = features.shape
        inputs, grid = tokens(features), coordinates(height, width, features.device)
        is_object = object_slots(self.count, features.device)
        places = self.first_places(features) if places is None else places
        pooled, centre = inputs.take_along_dim(places[..., None], 1), grid[places]
        slots = self.start(pooled) + (1 - is_object) * self.background
        basis, gain = _basis(height, width, features.device), self.log_gain.exp()
        for _ in range(self.iterations):
            query, bias, log_penalty = self.query(slots).split([channels, 1, 1], 2)
            query = (query + pooled * gain) * channels**-0.5
            # The limit keeps exp finite: e^8 already confines a slot to one cell.
            penalty = self.locality * log_penalty.clamp(max=8).exp() * is_object
            bias = bias - penalty * centre.square().sum(2, keepdim=True)
            nearness = torch.cat([2 * penalty * centre, -penalty], 2) @ basis + bias
            attention = (nearness + match(query, inputs)).softmax(1).unflatten(2, (height, width))
            frame = frame_of(attention)
            centre = frame.centre
            pooled, lean = _moments(inputs, frame, _ramps(height, width, features.device))
            # A typical object's spread is e^-2, so all of the summary is near 0.
            summary = torch.cat([pooled, lean, frame.spread.log() + 2, frame.log_area], 2)
            slots = self.update(slots, self.value(summary))
            if self.rivalry is not None:
                slots = slots + self.rivalry(slots, pooled, frame)
        return slots, attention


@constant
def _basis(height: int, width: int, device: torch.device) -> Tensor:
    """3 x N: y, x and y² + x². |x - c|² = |x|² - 2 x·c + |c|², so the penalty is a product too."""
    grid = coordinates(height, width, device)
    return torch.cat([grid, grid.square().sum(1, keepdim=True)], 1).T


@constant
def _ramps(height: int, width: int, device: torch.device) -> Tensor:
    """3 x N: 1, y, x."""
    return F.pad(coordinates(height, width, device), (1, 0), value=1).T


@constant
def _earlier(count: int, device: torch.device) -> Tensor:
    """K x K: 1 where the column's slot comes before the row's."""
    return torch.ones(count, count, device=device).tril(-1)


@constant
def _others(count: int, device: torch.device) -> Tensor:
    """K x K x 1: 0 where a slot meets itself."""
    return (1 - torch.eye(count, device=device))[..., None]


@constant
def _pair_gains(device: torch.device) -> Tensor:
    """They bring overlap, likeness, nearness, size and order to a like range."""
    return torch.tensor([3.0, 2, 2, 1, 1], device=device)


def _moments(inputs: Tensor, frame: Frame, ramps: Tensor) -> tuple[Tensor, Tensor]:
    """Each slot's mean feature, B x K x C, and how its features lean in y and x, B x K x 2C.

    A mean says which edges an object has; the lean says on which side, and so its shape.
    """
    sums = ((frame.weights[:, :, None] * ramps).flatten(1, 2).bmm(inputs)).unflatten(1, (-1, 3))
    mean, firsts = sums.split([1, 2], 2)
    lean = (firsts - frame.centre[..., None] * mean) / frame.spread[..., None]
    return mean.squeeze(2), lean.flatten(2)


def distinct_places(features: Tensor, grid: Tensor, count: int) -> Tensor:
    """B x K cells: the most typical one, then each time the one least explained by those before.

    A chosen cell explains the cells that are both alike and near; the first, all that are alike.
    """
    smooth = F.avg_pool2d(features, 3, 1, 1, count_include_pad=False)  # prefers insides to edges
    unit = F.normalize(tokens(smooth), dim=2)

    def unlikeness(place: Tensor) -> Tensor:
        chosen = unit.gather(1, place[:, None, None].expand(-1, 1, unit.shape[2]))
        return 1 - chosen.bmm(unit.mT)[:, 0]

    typical = unit.mean(1, keepdim=True).bmm(unit.mT)[:, 0].argmax(1)
    unexplained = novelty = unlikeness(typical)
    places = [typical, unexplained.argmax(1)]
    for _ in range(count - 2):
        distance = (grid.T - grid[places[-1]][..., None]).square().sum(1)
        # It falls to 1/e at an unlikeness of 0.5, or at a quarter of the image's side.
        explained = (-2 * unlikeness(places[-1])).sub(distance, alpha=4).exp()
        unexplained = torch.minimum(unexplained, novelty * (1 - explained))
        places.append(unexplained.argmax(1))
    return torch.stack(places, 1)


class Rivalry(nn.Module):
    """Tells each slot about its closest rival, so that of two on one object, one can yield."""

    def __init__(self, dim: int, hidden: int = 32) -> None:
        super().__init__()
        self.slot = nn.Linear(dim, 2 * hidden)
        self.pair = nn.Linear(5, hidden)
        self.out = nn.Linear(hidden, dim)

    def forward(self, slots: Tensor, pooled: Tensor, frame: Frame) -> Tensor:
        maps, looks = unit_length(frame.weights + 1e-8), unit_length(pooled)
        centre, variance = frame.centre, frame.spread.square()
        gap = (centre[:, :, None] - centre[:, None]).square() / (
            variance[:, :, None] + variance[:, None]
        )
        overlap, count = maps.bmm(maps.mT), slots.shape[1]  # B x K x K, as are the other four
        likeness, nearness = looks.bmm(looks.mT), torch.exp(gap.sum(3) * -0.25)
        larger = (frame.log_area - frame.log_area.mT).tanh()
        later = _earlier(count, slots.device).expand_as(overlap)
        pairs = torch.stack([overlap, likeness, nearness, larger, later], 3)
        own, other = (0.3 * self.slot(slots)).chunk(2, dim=2)  # small, so that `pairs` leads
        messages = own[:, :, None] + other[:, None] + self.pair(pairs * _pair_gains(slots.device))
        return self.out((messages.relu() * _others(count, slots.device)).amax(2))
