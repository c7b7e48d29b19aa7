"""What the forms of Slot Attention in MVBA's three models share."""

from typing import NamedTuple

from torch import Tensor, nn


class Grouping(NamedTuple):
    """What Slot Attention took and gave. In a video, the next frame starts from it."""

    features: Tensor  # B x C x h x w
    slots: Tensor  # B x K x D
    maps: Tensor  # B x K x h x w


class SlotUpdate(nn.Module):
    """s' = GRU(update, s), then s' + MLP(LayerNorm(s')). All are B x K x D."""

    def __init__(self, dim: int, dropout: float) -> None:
        super().__init__()
        self.gru = nn.GRUCell(dim, dim)
        self.mlp = nn.Sequential(
            nn.LayerNorm(dim),
            nn.Linear(dim, 2 * dim),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(2 * dim, dim),
        )

    def forward(self, slots: Tensor, update: Tensor) -> Tensor:
        slots = self.gru(update.flatten(0, 1), slots.flatten(0, 1)).view_as(slots)
        return slots + self.mlp(slots)
