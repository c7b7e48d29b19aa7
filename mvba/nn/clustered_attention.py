"""The `photos` recipe's attention: Slot Attention that starts from clusters of the features."""

import torch.nn.functional as F
from torch import Tensor, nn

from mvba.nn.clustering import average_linkage, cluster_logits, membership
from mvba.nn.layers import mean_under, tokens
from mvba.nn.slot_attention import SlotUpdate

_QUERY_GAIN = 0.02  # small, so that a slot starts out attending to its cluster


class ClusteredSlotAttention(nn.Module):
    """Each cluster starts a slot. The slot's query then shifts the direction that it attends to.

    Clusters whose cosine is above `join_above` are merged, and the slots left over stay empty.
    """

    def __init__(
        self,
        feature_dim: int,
        slot_dim: int,
        slots: int,
        iterations: int = 1,
        dropout: float = 0.0,
        join_above: float = 0.7,
    ) -> None:
        super().__init__()
        self.slot_count = slots
        self.iterations = iterations
        self.join_above = join_above
        self.start = nn.Linear(feature_dim, slot_dim)
        self.query = nn.Sequential(nn.LayerNorm(slot_dim), nn.Linear(slot_dim, feature_dim))
        self.value = nn.Linear(feature_dim, slot_dim)
        self.update = SlotUpdate(slot_dim, dropout)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Features B x C x h x w -> slots B x K x D, and attention B x K x h x w."""
        grid = features.shape[2:]
        points = F.normalize(tokens(features), dim=2)
        labels = average_linkage(points.detach(), grid[1], self.slot_count, self.join_above)
        maps = membership(labels, self.slot_count).to(points).unflatten(2, grid)
        slots = self.start(mean_under(maps, features))
        for _ in range(self.iterations):
            shift = _QUERY_GAIN * self.query(slots)
            logits = cluster_logits(points, labels, self.slot_count, shift)
            maps = logits.softmax(1).unflatten(2, grid)
            slots = self.update(slots, self.value(mean_under(maps, features)))
        return slots, maps
