"""The `fast` model's attention: Slot Attention in which each slot has a place in the image."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mvba.nn.layers import (
    Grouping,
    SlotUpdate,
    constant,
    coordinates,
    dot_products,
    mean_under,
    object_slots,
    tokens,
)
from mvba.nn.moments import MapMoments, map_moments

CARRIED = -1
"""The place of a slot that goes on from the frame before, and does not start anew at a cell."""

_CARRIED_AREA = 0.005  # the share of a frame that a slot must have won, to go on in the next


class LocalSlotAttention(nn.Module):
    """logit[k, n] = (q_k + g p_k)·f_n / √C + b_k - λ_k |x_n - c_k|², with a softmax over slots.

    p_k and c_k are the slot's mean feature and centre from the round before. q_k, b_k and λ_k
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
        self.slot_count = slots
        self.iterations = iterations
        self.seeding = seeding
        self.locality = locality
        self.start = nn.Linear(feature_dim, slot_dim)
        self.background = nn.Parameter(torch.zeros(slot_dim))
        self.log_gain = nn.Parameter(torch.zeros(()))
        self.query = nn.Sequential(nn.LayerNorm(slot_dim), nn.Linear(slot_dim, feature_dim + 2))
        self.value = nn.Linear(3 * feature_dim + 3, slot_dim)
        self.update = SlotUpdate(slot_dim, dropout)
        self.register_buffer("fixed_places", torch.rand(slots))
        self.rivalry = Rivalry(slot_dim) if rivalry else None

    def first_places(self, features: Tensor, previous: Grouping | None = None) -> Tensor:
        """Returns the cell at which each slot starts, B x K, or CARRIED if it held something
        before.
        """
        grid = coordinates(features.shape[2], features.shape[3], features.device)
        if previous is not None:
            return places_after(previous, features.detach(), grid)
        if self.seeding:
            return distinct_places(features.detach(), grid, self.slot_count)
        return (self.fixed_places * len(grid)).long().expand(len(features), -1)

    def forward(
        self, features: Tensor, previous: Grouping | None = None, places: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Groups features B x C x h x w into slots B x K x D.

        It also returns the attention, B x K x h x w.
        """
        _, channels, height, width = features.shape
        inputs = tokens(features)  # B x N x C
        is_object = object_slots(self.slot_count, features.device)
        if places is None:
            places = self.first_places(features, previous)
        cells = places if previous is None else places.clamp(min=0)
        pooled = inputs.take_along_dim(cells[..., None], 1)  # B x K x C
        centre = coordinates(height, width, features.device)[cells]  # B x K x 2
        slots = self.start(pooled) + (1 - is_object) * self.background
        if previous is not None:
            is_carried = (places == CARRIED)[..., None]
            slots = previous.slots.where(is_carried, slots)
            pooled = mean_under(previous.maps, previous.features).where(is_carried, pooled)
            centre = map_moments(previous.maps).centre.where(is_carried, centre)
        distance_basis = _distance_basis(height, width, features.device)
        ramps = _ramps(height, width, features.device)
        gain = self.log_gain.exp()

        for _ in range(self.iterations):
            query, bias, log_penalty = self.query(slots).split([channels, 1, 1], 2)
            query = (query + pooled * gain) * channels**-0.5
            # The limit keeps exp finite: e^8 already confines a slot to one cell.
            penalty = self.locality * log_penalty.clamp(max=8).exp() * is_object
            bias = bias - penalty * centre.square().sum(2, keepdim=True)
            nearness = torch.cat([2 * penalty * centre, -penalty], 2) @ distance_basis + bias
            logits = nearness + dot_products(query, inputs)  # B x K x N
            attention = logits.softmax(1).unflatten(2, (height, width))

            moments = map_moments(attention)
            centre = moments.centre
            pooled, slopes = _mean_and_slopes(inputs, moments, ramps)
            log_spread = moments.spread.log() + 2  # near 0 for a typical object
            summary = torch.cat([pooled, slopes, log_spread, moments.log_area], 2)
            slots = self.update(slots, self.value(summary))
            if self.rivalry is not None:
                slots = slots + self.rivalry(slots, pooled, moments)
        return slots, attention


@constant
def _distance_basis(height: int, width: int, device: torch.device) -> Tensor:
    """Returns y, x and y² + x² as 3 x N.

    Since |x - c|² = |x|² - 2 x·c + |c|², a distance is then a product.
    """
    grid = coordinates(height, width, device)
    return torch.cat([grid, grid.square().sum(1, keepdim=True)], 1).T


@constant
def _ramps(height: int, width: int, device: torch.device) -> Tensor:
    """Returns 1, y and x as 3 x N."""
    return F.pad(coordinates(height, width, device), (1, 0), value=1).T


def _mean_and_slopes(inputs: Tensor, moments: MapMoments, ramps: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each slot's mean feature, B x K x C, and how its features rise with y and x,
    B x K x 2C.

    The mean says which edges an object has. The slopes say on which side, and so give its shape.
    """
    weights = (moments.weights[:, :, None] * ramps).flatten(1, 2)  # B x 3K x N
    sums = weights.bmm(inputs).unflatten(1, (-1, 3))  # B x K x 3 x C
    mean, first_moments = sums.split([1, 2], 2)
    slopes = (first_moments - moments.centre[..., None] * mean) / moments.spread[..., None]
    return mean.squeeze(2), slopes.flatten(2)


def distinct_places(features: Tensor, grid: Tensor, count: int) -> Tensor:
    """Chooses B x K cells: the most typical one, then each time the one least explained so far."""
    cells = _Cells(features, grid)
    places = [cells.typical, cells.least_explained()]
    for _ in range(count - 2):
        cells.explain(cells.look_at(places[-1]), grid[places[-1]])
        places.append(cells.least_explained())
    return torch.stack(places, 1)


@torch.no_grad()
def places_after(previous: Grouping, features: Tensor, grid: Tensor) -> Tensor:
    """Returns where each slot starts in the next frame.

    Slots that held something are CARRIED. The others start at the cells least explained.
    """
    is_free = previous.maps.mean((2, 3)) < _CARRIED_AREA  # B x K
    looks = F.normalize(mean_under(previous.maps, previous.features), dim=2)
    centres = map_moments(previous.maps).centre
    cells = _Cells(features, grid)
    objects = range(1, is_free.shape[1])
    for slot in objects:
        cells.explain(looks[:, slot, None], centres[:, slot], ~is_free[:, slot])
    places = [cells.typical]
    for slot in objects:
        places.append(cells.least_explained())
        cells.explain(cells.look_at(places[-1]), grid[places[-1]], is_free[:, slot])
    return torch.stack(places, 1).where(is_free, CARRIED)


class _Cells:
    """How far the slots leave each cell unexplained.

    The most typical cell explains all cells that are like it. An object's slot explains those that
    are both like it and near it.
    """

    def __init__(self, features: Tensor, grid: Tensor) -> None:
        smooth = F.avg_pool2d(features, 3, 1, 1, count_include_pad=False)  # prefers insides
        self.directions = F.normalize(tokens(smooth), dim=2)  # B x N x C
        self.grid = grid
        self.typical = self._cosines(self.directions.mean(1, keepdim=True)).argmax(1)
        self.novelty = 1 - self._cosines(self.look_at(self.typical))
        self.unexplained = self.novelty

    def look_at(self, place: Tensor) -> Tensor:
        """Returns the direction of the features at one cell of each image, B x 1 x C."""
        channels = self.directions.shape[2]
        return self.directions.gather(1, place[:, None, None].expand(-1, 1, channels))

    def explain(self, look: Tensor, centre: Tensor, is_there: Tensor | None = None) -> None:
        squared_distance = (self.grid.T - centre[..., None]).square().sum(1)
        # This falls to 1/e at a cosine distance of 0.5, or at a quarter of the image's side.
        explained = (-2 * (1 - self._cosines(look))).sub(squared_distance, alpha=4).exp()
        if is_there is not None:
            explained = explained * is_there[:, None]
        self.unexplained = torch.minimum(self.unexplained, self.novelty * (1 - explained))

    def least_explained(self) -> Tensor:
        return self.unexplained.argmax(1)

    def _cosines(self, look: Tensor) -> Tensor:
        return look.bmm(self.directions.mT)[:, 0]


class Rivalry(nn.Module):
    """Tells each slot about its closest rival, so that of two slots on one object, one yields."""

    def __init__(self, dim: int, hidden: int = 32) -> None:
        super().__init__()
        self.slot = nn.Linear(dim, 2 * hidden)
        self.pair = nn.Linear(5, hidden)
        self.out = nn.Linear(hidden, dim)

    def forward(self, slots: Tensor, pooled: Tensor, moments: MapMoments) -> Tensor:
        count = slots.shape[1]
        maps = F.normalize(moments.weights + 1e-8, dim=2)
        looks = F.normalize(pooled, dim=2)
        variance = moments.spread.square()
        offsets = moments.centre[:, :, None] - moments.centre[:, None]
        distance = offsets.square() / (variance[:, :, None] + variance[:, None])

        # Five relations between each two slots, each B x K x K.
        overlap = maps.bmm(maps.mT)
        similarity = looks.bmm(looks.mT)
        nearness = torch.exp(distance.sum(3) * -0.25)
        is_larger = (moments.log_area - moments.log_area.mT).tanh()
        is_later = _lower_triangle(count, slots.device).expand_as(overlap)
        relations = torch.stack([overlap, similarity, nearness, is_larger, is_later], 3)

        receiver, sender = (0.3 * self.slot(slots)).chunk(2, dim=2)  # small, so relations lead
        messages = receiver[:, :, None] + sender[:, None]
        messages = messages + self.pair(relations * _relation_gains(slots.device))
        from_others = messages.relu() * _off_diagonal(count, slots.device)
        return self.out(from_others.amax(2))


@constant
def _lower_triangle(count: int, device: torch.device) -> Tensor:
    """Returns K x K, with 1 where the column's slot comes before the row's."""
    return torch.ones(count, count, device=device).tril(-1)


@constant
def _off_diagonal(count: int, device: torch.device) -> Tensor:
    """Returns K x K x 1, with 0 where a slot meets itself."""
    return (1 - torch.eye(count, device=device))[..., None]


@constant
def _relation_gains(device: torch.device) -> Tensor:
    """Returns the factors that bring the five relations to a like range."""
    return torch.tensor([3.0, 2, 2, 1, 1], device=device)
