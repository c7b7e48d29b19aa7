"""The Slot Attention module of Locatello and others (2020), as their Algorithm 1 has it."""

import torch
from torch import Tensor, nn

from mvba.nn.layers import MLP, full_precision

_EPS = 1e-8


class GaussianSlotAttention(nn.Module):
    """Slots are drawn from one learned Gaussian, and compete for the inputs over several rounds."""

    evaluation_noise: Tensor

    def __init__(
        self, input_dim: int, slot_dim: int, slots: int, iterations: int, mlp_width: int
    ) -> None:
        super().__init__()
        self.iterations = iterations
        self.mean = nn.Parameter(nn.init.xavier_uniform_(torch.empty(1, slot_dim)))
        self.log_std = nn.Parameter(nn.init.xavier_uniform_(torch.empty(1, slot_dim)))
        self.input_norm = nn.LayerNorm(input_dim)
        self.slot_norm = nn.LayerNorm(slot_dim)
        self.query = nn.Linear(slot_dim, slot_dim, bias=False)
        self.key = nn.Linear(input_dim, slot_dim, bias=False)
        self.value = nn.Linear(input_dim, slot_dim, bias=False)
        self.gru = nn.GRUCell(slot_dim, slot_dim)
        self.mlp = nn.Sequential(nn.LayerNorm(slot_dim), MLP(slot_dim, mlp_width, slot_dim))
        # One draw serves every image outside training, so that scores repeat.
        self.register_buffer("evaluation_noise", torch.randn(slots, slot_dim))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs B x N x C -> slots B x K x D, and attention B x K x N, always in float32."""
        with full_precision(inputs):
            return self._attend(inputs.float())

    def _attend(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.input_norm(inputs)
        keys = self.key(inputs)
        values = self.value(inputs)
        noise = self.evaluation_noise.expand(len(inputs), -1, -1)
        if self.training:
            noise = torch.randn(noise.shape, device=noise.device)
        slots = self.mean + self.log_std.exp() * noise

        for _ in range(self.iterations):
            queries = self.query(self.slot_norm(slots)) * slots.shape[2] ** -0.5
            attention = (queries @ keys.mT).softmax(1)  # over slots, so that they compete
            weights = attention + _EPS
            weights = weights / weights.sum(2, keepdim=True)
            updates = weights @ values
            slots = self.gru(updates.flatten(0, 1), slots.flatten(0, 1)).view_as(slots)
            slots = slots + self.mlp(slots)
        return slots, attention
