"""Slot Attention as published, in the MVBA paper's form and in Locatello et al.'s."""

import torch
from torch import Tensor, nn

from mvba.model.layers import match, tokens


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

    plain: bool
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
        count, dim, self.heads, self.iterations = slots, slot_dim, heads, iterations
        self.norm = nn.LayerNorm(dim)
        self.query = nn.Linear(dim, dim)
        self.key = nn.Linear(feature_dim, dim)
        self.value = nn.Linear(feature_dim, dim)
        self.update = SlotUpdate(dim, dropout)
        if self.plain:
            self.mean = nn.Parameter(0.1 * torch.randn(1, dim))
            self.log_std = nn.Parameter(torch.zeros(1, dim))
        else:
            own_part = torch.arange(dim) * count // dim == torch.arange(count)[:, None]
            self.mean = nn.Parameter(0.1 * torch.randn(count, dim) + 0.5 * own_part)
        # Evaluation is deterministic. Slots that share a mean need some noise to differ.
        self.register_buffer("fixed_noise", torch.randn(count, dim) * self.plain)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Features B x C x h x w -> slots B x K x D, and attention B x K x h x w."""
        noise = self.fixed_noise.expand(len(features), -1, -1)
        if self.training:
            noise = torch.randn(noise.shape, device=noise.device)
        slots, inputs = self.first_slots(noise), tokens(features)
        for _ in range(self.iterations):
            update, attention = self.attend(inputs, slots)
            slots = self.update(slots, update)
        return slots, attention.mean(1).unflatten(2, features.shape[2:])

    def first_slots(self, noise: Tensor) -> Tensor:
        return self.mean + noise * (self.log_std.exp() if self.plain else 0.1)

    def attend(self, inputs: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs B x N x C -> the update B x K x D, and attention B x heads x K x N."""

        def by_head(parameter: Tensor) -> Tensor:
            return parameter.view(self.heads, slots.shape[2] // self.heads, -1)

        query = self.query(self.norm(slots)).unflatten(2, (self.heads, -1)).transpose(1, 2)
        query = query * query.shape[3] ** -0.5  # B x heads x K x d
        logits = match((query @ by_head(self.key.weight)).flatten(1, 2), inputs)
        logits = logits.unflatten(1, (self.heads, -1)) + query @ by_head(self.key.bias)
        attention = logits.softmax(2)
        mass = attention.sum(3, keepdim=True)
        pooled = (attention.flatten(1, 2) @ inputs).unflatten(1, (self.heads, -1))
        update = pooled @ by_head(self.value.weight).mT + mass * by_head(self.value.bias).mT
        if self.plain:
            update = update / (mass + 1e-8)
        return update.transpose(1, 2).flatten(2), attention


class PaperSlotAttention(SlotAttention):
    """Each slot starts near a mean of its own, and updates are sums."""

    plain = False


class PlainSlotAttention(SlotAttention):
    """Slots are drawn from one Gaussian, and updates are weighted means."""

    plain = True


class ReleaseSlotAttention(PaperSlotAttention):
    """As in the authors' release: the noise's spread is learned, slot i starts 0.3 higher on
    dimensions 4i to 4i + 3, and the MLP ends in a second dropout.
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
