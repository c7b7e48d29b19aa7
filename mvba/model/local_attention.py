"""The `fast` recipe's attention: Slot Attention in which each slot has a place in the image."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mvba.model.layers import Frame, coordinates, frame_of, match, object_slots, tokens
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

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Features B x C x h x w -> slots B x K x D, and attention B x K x h x w."""
        batch, channels, height, width = features.shape
        inputs, grid = tokens(features), coordinates(height, width, features.device)
        is_object = object_slots(self.count, features.device)
        if self.seeding:
            places = distinct_places(features.detach(), grid, self.count)
        else:
            places = (self.fixed_places * len(grid)).long().expand(batch, -1)
        pooled, centre = inputs.take_along_dim(places[..., None], 1), grid[places]
        slots = self.start(pooled) + (1 - is_object) * self.background
        # |x - c|² = |x|² - 2 x·c + |c|², so the penalty is a product too.
        basis = torch.cat([grid, grid.square().sum(1, keepdim=True)], 1).T
        for _ in range(self.iterations):
            query, bias, log_penalty = self.query(slots).split([channels, 1, 1], 2)
            query = (query + pooled * self.log_gain.exp()) * channels**-0.5
            penalty = self.locality * log_penalty.clamp(max=8).exp() * is_object
            bias = bias - penalty * centre.square().sum(2, keepdim=True)
            nearness = torch.cat([2 * penalty * centre, -penalty], 2) @ basis + bias
            attention = (nearness + match(query, inputs)).softmax(1)  # B x K x N
            frame = frame_of(attention, grid)
            centre, (pooled, lean) = frame.centre, _moments(inputs, frame, grid)
            summary = torch.cat([pooled, lean, frame.spread.log() + 2, frame.log_area], 2)
            slots = self.update(slots, self.value(summary))
            if self.rivalry is not None:
                slots = slots + self.rivalry(slots, pooled, frame)
        return slots, attention.unflatten(2, (height, width))


def _moments(inputs: Tensor, frame: Frame, grid: Tensor) -> tuple[Tensor, Tensor]:
    """Each slot's mean feature, B x K x C, and how its features lean in y and x, B x K x 2C.

    A mean says which edges an object has; the lean says on which side, and so its shape.
    """
    powers = F.pad(grid, (1, 0), value=1).T  # 3 x N: 1, y, x
    sums = ((frame.weights[:, :, None] * powers).flatten(1, 2) @ inputs).unflatten(1, (-1, 3))
    mean = sums[:, :, :1]
    lean = (sums[:, :, 1:] - frame.centre[..., None] * mean) / frame.spread[..., None]
    return mean[:, :, 0], lean.flatten(2)


def distinct_places(features: Tensor, grid: Tensor, count: int) -> Tensor:
    """B x K cells: the most typical one, then each time the one least explained by those before.

    A chosen cell explains the cells that are both alike and near; the first, all that are alike.
    """
    smooth = F.avg_pool2d(features, 3, 1, 1, count_include_pad=False)  # prefers insides to edges
    unit = F.normalize(tokens(smooth), dim=2)

    def unlikeness(place: Tensor) -> Tensor:
        return 1 - (unit.take_along_dim(place[:, None, None], 1) @ unit.mT)[:, 0]

    places = [(unit.mean(1, keepdim=True) @ unit.mT)[:, 0].argmax(1)]
    unexplained = novelty = unlikeness(places[0])
    for _ in range(count - 1):
        place = unexplained.argmax(1)
        places.append(place)
        distance = (grid.T - grid[place][..., None]).square().sum(1)
        explained = torch.exp(-2 * unlikeness(place) - 4 * distance)
        unexplained = torch.minimum(unexplained, novelty * (1 - explained))
    return torch.stack(places, 1)


class Rivalry(nn.Module):
    """Tells each slot about its closest rival, so that of two on one object, one can yield."""

    def __init__(self, dim: int, hidden: int = 32) -> None:
        super().__init__()
        self.slot = nn.Linear(dim, 2 * hidden)
        self.pair = nn.Linear(5, hidden)
        self.out = nn.Linear(hidden, dim)

    def forward(self, slots: Tensor, pooled: Tensor, frame: Frame) -> Tensor:
        maps, looks = F.normalize(frame.weights + 1e-8, dim=2), F.normalize(pooled, dim=2)
        centre, variance = frame.centre, frame.spread.square()
        gap = (centre[:, :, None] - centre[:, None]).square() / (
            variance[:, :, None] + variance[:, None]
        )
        overlap = maps @ maps.mT  # B x K x K, as are the other four
        likeness, nearness = looks @ looks.mT, torch.exp(-gap.sum(3) / 4)
        larger, later = (
            (frame.log_area - frame.log_area.mT).tanh(),
            torch.ones_like(overlap).tril(-1),
        )
        pairs = torch.stack([3 * overlap, 2 * likeness, 2 * nearness, larger, later], 3)
        own, other = (0.3 * self.slot(slots)).chunk(2, dim=2)
        messages = (own[:, :, None] + other[:, None] + self.pair(pairs)).relu()
        return self.out((messages * (later + later.mT)[..., None]).amax(2))
