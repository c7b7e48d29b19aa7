"""The `photos` model's attention: Slot Attention that starts from clusters of the features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mvba.nn.clustering import PLACE_WEIGHT, average_linkage, cluster_logits, membership
from mvba.nn.layers import Grouping, SlotUpdate, coordinates, mean_under, tokens

_QUERY_GAIN = 0.02  # small, so that a slot starts out attending to its cluster
_MATCH_GAIN = 20  # on the cosine of two patches in successive frames
_MOTION = 0.15  # how far a patch is expected to move in a frame, in halves of a side
_CARRY_WEIGHT = 0.3  # of having been in different slots, beside 1 - cosine


class ClusteredSlotAttention(nn.Module):
    """Each cluster starts a slot. The slot's query then shifts the direction that it attends to.

    Clusters whose cosine is above `join_above` are merged, and the slots left over stay empty.
    In a video, patches that shared a slot in the frame before are clustered more readily.
    """

    def __init__(
        self,
        feature_dim: int,
        slot_dim: int,
        slots: int,
        iterations: int = 1,
        dropout: float = 0.0,
        join_above: float = 0.7,
        place_weight: float = PLACE_WEIGHT,
        guide_weight: float = 0.0,
    ) -> None:
        super().__init__()
        self.slot_count = slots
        self.iterations = iterations
        self.join_above = join_above
        self.place_weight = place_weight
        self.guide_weight = guide_weight
        self.start = nn.Linear(feature_dim, slot_dim)
        self.query = nn.Sequential(nn.LayerNorm(slot_dim), nn.Linear(slot_dim, feature_dim))
        self.value = nn.Linear(feature_dim, slot_dim)
        self.update = SlotUpdate(slot_dim, dropout)

    def forward(
        self, features: Tensor, previous: Grouping | None = None, guide: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Groups features B x C x h x w into slots B x K x D.

        It also returns the attention, B x K x h x w.

        `guide` is what each patch attends to in the backbone, B x N x N, in rows of unit length.
        """
        grid = features.shape[2:]
        points = F.normalize(tokens(features), dim=2)
        distances: Tensor | float = 0.0  # beside those of the features and of place
        if previous is not None:
            distances = distances + _CARRY_WEIGHT * _were_apart(points, previous)
        if guide is not None:
            distances = distances + self.guide_weight * (1 - guide @ guide.mT).clamp(min=0)
        labels = average_linkage(
            points.detach(),
            grid[1],
            self.slot_count,
            self.join_above,
            self.place_weight,
            distances,
        )
        maps = membership(labels, self.slot_count).to(points).unflatten(2, grid)
        slots = self.start(mean_under(maps, features))
        for _ in range(self.iterations):
            shift = _QUERY_GAIN * self.query(slots)
            logits = cluster_logits(points, labels, self.slot_count, shift)
            maps = logits.softmax(1).unflatten(2, grid)
            slots = self.update(slots, self.value(mean_under(maps, features)))
        return slots, maps


@torch.no_grad()
def _were_apart(points: Tensor, previous: Grouping) -> Tensor:
    """Returns the probability that two patches come from different slots of the frame before,
    as B x N x N.

    A patch comes from the earlier patches that are like it and near it.
    """
    height, width = previous.maps.shape[2:]
    grid = coordinates(height, width, points.device)
    cosines = points @ F.normalize(tokens(previous.features), dim=2).mT  # B x N x N
    logits = _MATCH_GAIN * cosines - 0.5 * (torch.cdist(grid, grid) / _MOTION).square()
    shares = logits.softmax(2) @ tokens(previous.maps)  # B x N x K
    return (1 - shares @ shares.mT).clamp(min=0).nan_to_num()
