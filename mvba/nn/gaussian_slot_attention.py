"""The Slot Attention module of Locatello and others (2020), as their Algorithm 1 has it."""

import torch
from torch import Tensor, nn

from mvba.nn.layers import MLP, full_precision

_EPS = 1e-8


class GaussianSlotAttention(nn.Module):
    """Slots are drawn from one learned Gaussian, and compete for the inputs over several rounds.

    Args:
        learned_slots: Each slot starts at a learned point of its own, and the gradient skips all
            rounds but the last, as in BO-QSA (Jia and others, 2023).
    """

    evaluation_noise: Tensor

    def __init__(
        self,
        input_dim: int,
        slot_dim: int,
        slots: int,
        iterations: int,
        mlp_width: int,
        learned_slots: bool = False,
    ) -> None:
        super().__init__()
        self.iterations = iterations
        self.learned_slots = learned_slots
        starts = slots if learned_slots else 1
        self.mean = nn.Parameter(nn.init.xavier_uniform_(torch.empty(starts, slot_dim)))
        if not learned_slots:
            self.log_std = nn.Parameter(nn.init.xavier_uniform_(torch.empty(1, slot_dim)))
        self.input_norm = nn.LayerNorm(input_dim)
        self.slot_norm = nn.LayerNorm(slot_dim)
        self.query = nn.Linear(slot_dim, slot_dim, bias=False)
        self.key = nn.Linear(input_dim, slot_dim, bias=False)
        self.value = nn.Linear(input_dim, slot_dim, bias=False)
        self.gru = nn.GRUCell(slot_dim, slot_dim)
        self.mlp = nn.Sequential(nn.LayerNorm(slot_dim), MLP(slot_dim, mlp_width, slot_dim))
        if not learned_slots:
            # One draw serves every image outside training, so that scores repeat.
            self.register_buffer("evaluation_noise", torch.randn(slots, slot_dim))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs B x N x C -> slots B x K x D, and attention B x K x N, always in float32."""
        with full_precision(inputs):
            inputs = self.input_norm(inputs.float())
            keys = self.key(inputs)
            values = self.value(inputs)

            first_slots = self._first_slots(len(inputs))
            slots = first_slots
            for _ in range(self.iterations - 1):
                slots, _ = self._round(slots, keys, values)
            if self.learned_slots:
                # This keeps the slots' values, and sends their gradient to the first slots.
                slots = slots.detach() + first_slots - first_slots.detach()
            return self._round(slots, keys, values)

    def _first_slots(self, batch_size: int) -> Tensor:
        if self.learned_slots:
            return self.mean.expand(batch_size, -1, -1)

        noise = self.evaluation_noise.expand(batch_size, -1, -1)
        if self.training:
            noise = torch.randn(noise.shape, device=noise.device)
        return self.mean + self.log_std.exp() * noise

    def _round(self, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        queries = self.query(self.slot_norm(slots)) * slots.shape[2] ** -0.5
        attention = (queries @ keys.mT).softmax(1)  # over slots, so that they compete
        weights = attention + _EPS
        weights = weights / weights.sum(2, keepdim=True)
        updates = weights @ values
        slots = self.gru(updates.flatten(0, 1), slots.flatten(0, 1)).view_as(slots)
        return slots + self.mlp(slots), attention
