"""The `photos` recipe's attention: Slot Attention that starts from clusters of the features."""

import torch.nn.functional as F
from torch import Tensor, nn

from mvba.model.clustering import average_linkage, cluster_logits
from mvba.model.layers import mean_under, tokens, unit_length
from mvba.model.slot_attention import SlotUpdate

_SHIFT = 0.02  # so that a slot starts out attending to its cluster


class ClusteredSlotAttention(nn.Module):
    """Each cluster starts a slot, whose query then shifts the direction that it attends to.

    Clusters whose cosine is over `join_above` are joined, and the slots left over stay empty.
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
        self.count, self.iterations, self.join_above = slots, iterations, join_above
        self.start = nn.Linear(feature_dim, slot_dim)
        self.query = nn.Sequential(nn.LayerNorm(slot_dim), nn.Linear(slot_dim, feature_dim))
        self.value = nn.Linear(feature_dim, slot_dim)
        self.update = SlotUpdate(slot_dim, dropout)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Features B x C x h x w -> slots B x K x D, and attention B x K x h x w."""
        points, grid = unit_length(tokens(features)), features.shape[2:]
        labels = average_linkage(points.detach(), grid[1], self.count, self.join_above)
        maps = F.one_hot(labels, self.count).mT.to(points).unflatten(2, grid)
        slots = self.start(mean_under(maps, features))
        for _ in range(self.iterations):
            logits = cluster_logits(points, labels, self.count, _SHIFT * self.query(slots))
            maps = logits.softmax(1).unflatten(2, grid)
            slots = self.update(slots, self.value(mean_under(maps, features)))
        return slots, maps
