"""WHERE, spatial binding: where each slot's object is."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn

from mvba.nn.enhancement import Enhancer
from mvba.nn.layers import MLP, dot_products, full_precision, is_eager_on_cpu, mean_under, tokens
from mvba.nn.thin_convolutions import narrow, widen

_MAPS_AT_ONCE = 4  # on a CPU, so that their windows stay in its cache


class Where(nn.Module):
    """maps = softmax over slots of refine(enhance(query(slot) · key(feature))).

    With `build_on_slots`, Slot Attention's log map is added before the softmax: a product of
    features alone cannot tell two objects of one look apart.
    """

    has_norm = False

    def __init__(
        self,
        feature_dim: int,
        slot_dim: int,
        where_kernels: Iterable[int] = (),
        where_channels: int = 16,
        build_on_slots: bool = True,
    ) -> None:
        super().__init__()
        self.build_on_slots = build_on_slots
        self.query = MLP(slot_dim, 64, 32, norm=self.has_norm)
        self.key = nn.Linear(feature_dim, 32)
        hidden = where_channels
        self.refine = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(1, hidden, size, padding=size // 2),
                nn.GroupNorm(4, hidden),
                nn.ReLU(inplace=True),
                # No bias: the softmax over slots would cancel it, and it would never learn.
                nn.Conv2d(hidden, 1, size, padding=size // 2, bias=False),
            )
            for size in where_kernels
        )

    def forward(self, features: Tensor, slots: Tensor, maps: Tensor, enhance: Enhancer) -> Tensor:
        """Features B x C x h x w, slots B x K x D, maps B x K x h x w -> new maps."""
        with full_precision(features):
            query = self.query(slots) * 32**-0.5
            logits = dot_products(query @ self.key.weight, tokens(features))
            logits = logits + query @ self.key.bias[:, None]
        logits = enhance(logits).view(-1, 1, *maps.shape[2:])  # BK x 1 x h x w
        if self.refine and self.training and is_eager_on_cpu(logits):
            logits = torch.cat([self._refined_on_cpu(few) for few in logits.split(_MAPS_AT_ONCE)])
        else:
            logits = self._refined(logits)
        logits = logits.view(maps.shape)
        if self.build_on_slots:
            logits = logits + torch.log(maps + 1e-8)
        return logits.softmax(1)

    def _refined(self, logits: Tensor) -> Tensor:
        for first, norm, relu, last in cast(Iterable[Any], self.refine):
            # One channel has no layout of its own, and channels-last is the faster one.
            hidden = first(logits).contiguous(memory_format=torch.channels_last)
            logits = logits + 0.1 * last(relu(norm(hidden)))
        return logits

    def _refined_on_cpu(self, logits: Tensor) -> Tensor:
        """Equals `_refined` to rounding, and is faster on a CPU.

        Only training uses it, so that stored weights keep their masks to the pixel.
        """
        for first, norm, _, last in cast(Iterable[Any], self.refine):
            logits = logits + 0.1 * narrow(last, norm(widen(first, logits)).relu_())
        return logits


class ReleaseWhere(Where):
    """WHERE with the LayerNorm that the authors' release has in its query."""

    has_norm = True


class WhereReadout(nn.Module):
    """slot + MLP(features pooled under its map): how WHERE reaches the decoder without WHAT."""

    def __init__(self, feature_dim: int, slot_dim: int) -> None:
        super().__init__()
        self.mlp = MLP(feature_dim, slot_dim, slot_dim)

    def forward(self, features: Tensor, slots: Tensor, maps: Tensor) -> Tensor:
        with full_precision(features):
            return slots + self.mlp(mean_under(maps, features))
