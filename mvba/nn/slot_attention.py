"""Slot Attention as a stage of MVBA, in the paper's form and in a plain one."""

import torch
from torch import Tensor, nn

from mvba.nn.layers import dot_products, tokens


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


class SlotAttention(nn.Module):
    """For each head, A = softmax over slots of q(s) k(f)ᵀ / √d, and the update is A v(f).

    No pixel is projected: q (W_k f)ᵀ = (q W_k) fᵀ, and A (W_v f + b) = W_v (A f) + b ΣA.
    """

    is_plain: bool  # whether slots share one Gaussian, and updates are weighted means
    fixed_noise: Tensor

    def __init__(
        self,
        feature_dim: int,
        slot_dim: int,
        slots: int,
        iterations: int = 3,
        dropout: float = 0.0,
        heads: int = 1,
    ) -> None:
        super().__init__()
        self.heads = heads
        self.iterations = iterations
        self.norm = nn.LayerNorm(slot_dim)
        self.query = nn.Linear(slot_dim, slot_dim)
        self.key = nn.Linear(feature_dim, slot_dim)
        self.value = nn.Linear(feature_dim, slot_dim)
        self.update = SlotUpdate(slot_dim, dropout)
        if self.is_plain:
            self.mean = nn.Parameter(0.1 * torch.randn(1, slot_dim))
            self.log_std = nn.Parameter(torch.zeros(1, slot_dim))
        else:
            own_part = torch.arange(slot_dim) * slots // slot_dim == torch.arange(slots)[:, None]
            self.mean = nn.Parameter(0.1 * torch.randn(slots, slot_dim) + 0.5 * own_part)
        # Evaluation is deterministic. Slots that share a mean need some noise to differ.
        self.register_buffer("fixed_noise", torch.randn(slots, slot_dim) * self.is_plain)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Features B x C x h x w -> slots B x K x D, and attention B x K x h x w."""
        noise = self.fixed_noise.expand(len(features), -1, -1)
        if self.training:
            noise = torch.randn(noise.shape, device=noise.device)
        slots = self.first_slots(noise)
        inputs = tokens(features)
        for _ in range(self.iterations):
            update, attention = self.attend(inputs, slots)
            slots = self.update(slots, update)
        return slots, attention.mean(1).unflatten(2, features.shape[2:])

    def first_slots(self, noise: Tensor) -> Tensor:
        return self.mean + noise * (self.log_std.exp() if self.is_plain else 0.1)

    def attend(self, inputs: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs B x N x C -> the update B x K x D, and attention B x heads x K x N."""

        def by_head(parameter: Tensor) -> Tensor:
            return parameter.view(self.heads, slots.shape[2] // self.heads, -1)

        query = self.query(self.norm(slots)).unflatten(2, (self.heads, -1)).transpose(1, 2)
        query = query * query.shape[3] ** -0.5  # B x heads x K x d
        logits = dot_products((query @ by_head(self.key.weight)).flatten(1, 2), inputs)
        logits = logits.unflatten(1, (self.heads, -1)) + query @ by_head(self.key.bias)
        attention = logits.softmax(2)
        mass = attention.sum(3, keepdim=True)
        pooled = (attention.flatten(1, 2) @ inputs).unflatten(1, (self.heads, -1))
        update = pooled @ by_head(self.value.weight).mT + mass * by_head(self.value.bias).mT
        if self.is_plain:
            update = update / (mass + 1e-8)
        return update.transpose(1, 2).flatten(2), attention


class PaperSlotAttention(SlotAttention):
    """Each slot starts near a mean of its own, and updates are sums."""

    is_plain = False


class PlainSlotAttention(SlotAttention):
    """Slots are drawn from one Gaussian, and updates are weighted means."""

    is_plain = True


class ReleaseSlotAttention(PaperSlotAttention):
    """The attention of the MVBA authors' code.

    The noise's spread is learned, slot i starts 0.3 higher on dimensions 4i to 4i + 3, and the
    MLP ends in a second dropout.
    """

    offset: Tensor

    def __init__(
        self,
        feature_dim: int,
        slot_dim: int,
        slots: int,
        iterations: int = 3,
        dropout: float = 0.1,
        heads: int = 4,
    ) -> None:
        super().__init__(feature_dim, slot_dim, slots, iterations, dropout, heads)
        self.spread = nn.Parameter(torch.full((slots, slot_dim), 0.1))
        own_four = torch.arange(slot_dim) // 4 == torch.arange(slots)[:, None]
        self.register_buffer("offset", 0.3 * own_four, persistent=False)
        self.update.mlp.append(nn.Dropout(dropout))

    def first_slots(self, noise: Tensor) -> Tensor:
        return self.mean + self.offset + noise * self.spread
