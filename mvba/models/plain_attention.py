"""Slot Attention without priors, as a stage that `--model.attention plain` names."""

import torch
from torch import Tensor, nn

from mvba.models.mvba import SlotAttention


class PlainSlotAttention(SlotAttention):
    """Slots are drawn from one Gaussian, and updates are weighted means."""

    def __init__(
        self,
        feature_dim: int,
        slot_dim: int,
        slots: int,
        iterations: int = 3,
        dropout: float = 0.0,
        heads: int = 1,
    ) -> None:
        """Takes the arguments of the paper's attention, except `as_released`."""
        super().__init__(
            feature_dim, slot_dim, slots, iterations, dropout, heads, weighted_mean=True
        )

    def add_first_slots(self, slots: int, slot_dim: int) -> None:
        self.mean = nn.Parameter(0.1 * torch.randn(1, slot_dim))
        self.log_std = nn.Parameter(torch.zeros(1, slot_dim))
        # Slots that share a mean need some noise to differ. Outside training it is fixed.
        self.register_buffer("fixed_noise", torch.randn(slots, slot_dim))

    def first_slots(self, noise: Tensor) -> Tensor:
        return self.mean + noise * self.log_std.exp()
