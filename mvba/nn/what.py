"""WHAT, feature binding: what each slot's object looks like."""

import torch
from torch import Tensor, nn

from mvba.nn.enhancement import Enhancer
from mvba.nn.layers import MLP, full_precision, tokens


class What(nn.Module):
    """p = Σ_n softmax_n(map / 0.1) · enhance((map + 0.1) · MLP(f_n)); slot' = MLP(gate · p).

    The gate is a sigmoid of [slot, p]. With `build_on_slots` the result is added to the slot.
    """

    def __init__(
        self, feature_dim: int, slot_dim: int, binding_width: int = 64, build_on_slots: bool = True
    ) -> None:
        super().__init__()
        self.build_on_slots = build_on_slots
        self.transform = MLP(feature_dim, binding_width, feature_dim)
        self.gate = MLP(slot_dim + feature_dim, binding_width, feature_dim)
        self.out = MLP(feature_dim, binding_width, slot_dim)

    def forward(self, features: Tensor, slots: Tensor, maps: Tensor, enhance: Enhancer) -> Tensor:
        """Features B x C x h x w, slots B x K x D, maps B x K x h x w -> new slots."""
        transformed = self.transform(tokens(features))  # B x N x C
        maps = maps.flatten(2)  # B x K x N
        with full_precision(features):
            pooled = enhance.pool(transformed, gain=maps + 0.1, weights=(maps / 0.1).softmax(2))
            gate = self.gate(torch.cat([slots, pooled], 2)).sigmoid()
            bound = self.out(pooled * gate)
            return slots + bound if self.build_on_slots else bound


class ReleaseWhat(What):
    """WHAT with the sizes, LayerNorms and dropout of the authors' release."""

    def __init__(
        self,
        feature_dim: int,
        slot_dim: int,
        binding_width: int = 256,
        build_on_slots: bool = False,
        dropout: float = 0.1,
    ) -> None:
        super().__init__(feature_dim, slot_dim, binding_width, build_on_slots)
        self.transform = MLP(feature_dim, binding_width, feature_dim, norm=True, dropout=dropout)
        self.out = MLP(feature_dim, slot_dim, slot_dim, norm=True, dropout=dropout)
