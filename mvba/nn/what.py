"""WHAT, feature binding: what each slot's object looks like."""

from collections.abc import Iterable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mvba.nn.enhancement import Enhancer
from mvba.nn.layers import MLP, full_precision, is_eager_on_cpu, tokens

_PIXELS_AT_ONCE = 1024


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


class _PixelMLP(MLP):
    """An MLP with LayerNorm and dropout, on every pixel of a batch.

    In training, a CPU takes a few pixels at a time, so that the hidden layer stays in its cache.
    """

    def __init__(self, feature_dim: int, width: int, dropout: float) -> None:
        super().__init__(feature_dim, width, feature_dim, norm=True, dropout=dropout)

    def forward(self, x: Tensor) -> Tensor:
        first, norm, _, dropout, last = cast(Iterable[Any], self)
        if not (dropout.training and dropout.p and is_eager_on_cpu(x)):
            return super().forward(x)
        pieces = x.flatten(0, -2).split(_PIXELS_AT_ONCE)
        # These are the draws that `nn.Dropout` would make, in a quarter of the memory.
        kept = torch.empty(x.shape[:-1].numel(), first.out_features, dtype=torch.uint8)
        kept.bernoulli_(1 - dropout.p)
        scaled_weight = last.weight / (1 - dropout.p)
        outputs = []
        for pixels, is_kept in zip(pieces, kept.split(_PIXELS_AT_ONCE), strict=True):
            hidden = norm(first(pixels))
            with torch.no_grad():  # the ReLU passes no gradient to a unit that is set to 0
                hidden.mul_(is_kept)
            outputs.append(F.linear(hidden.relu_(), scaled_weight, last.bias))
        return torch.cat(outputs).view_as(x)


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
        self.transform = _PixelMLP(feature_dim, binding_width, dropout)
        self.out = MLP(feature_dim, slot_dim, slot_dim, norm=True, dropout=dropout)
