"""MVBA's two binding streams, WHERE and WHAT, and their power law."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from datamodules.utils.errors import require
from mvba.nn.layers import MLP, Grouping, dot_products, full_precision, mean_under, tokens
from mvba.nn.power_sums import TINY, power_sums
from mvba.nn.variants import Variant
from mvba.nn.weights import draw_xavier

LARGEST_ALPHA = 3
_FIRST_ALPHA = 1 + 2 / (1 + math.exp(0.85))  # about 1.6: the paper's last bias is -0.85
_EPS = 1e-8

FixedAlpha = float | list[float] | None
"""One α for both streams, or WHERE's and then WHAT's. None leaves α to the variant."""


class Alpha(nn.Module):
    """Predicts each slot's exponent: α = α_min + (3 - α_min) sigmoid(MLP(slot))."""

    def __init__(self, slot_dim: int, alpha_min: float = 1.0, as_released: bool = False) -> None:
        super().__init__()
        self.alpha_min = alpha_min
        if as_released:
            self.mlp = MLP(slot_dim, 256, 128, 1, norm=True)
            draw_xavier(self)
        else:
            self.mlp = MLP(slot_dim, 64, 1)

        first_logit = math.log((_FIRST_ALPHA - alpha_min) / (LARGEST_ALPHA - _FIRST_ALPHA))
        nn.init.constant_(self.mlp[-1].get_parameter("bias"), first_logit)

    def forward(self, slots: Tensor) -> Tensor:
        """Predicts α, B x K, from slots B x K x D."""
        return self.alpha_min + (LARGEST_ALPHA - self.alpha_min) * self.mlp(slots)[..., 0].sigmoid()


class Exponents(nn.ModuleDict):
    """Gives each slot its α in each stream. It holds an MLP for each stream that learns its α.

    Args:
        build_mlp: Builds the MLP of the stream that it is given.
        alpha, alpha_min, alpha_as: As the models describe them.
    """

    def __init__(
        self,
        variant: Variant,
        build_mlp: Callable[[str], nn.Module],
        alpha: FixedAlpha,
        alpha_min: float,
        alpha_as: str,
    ) -> None:
        super().__init__()
        require(0 < alpha_min <= 1.5, "model.alpha_min must be above 0 and at most 1.5")
        self.fixed = _fixed_alphas(alpha, variant.learned_alpha)
        self.limits = alpha_min, LARGEST_ALPHA
        self.is_gain = alpha_as == "gain"
        for stream in variant.streams if variant.learned_alpha else ():
            self[stream] = build_mlp(stream).requires_grad_(alpha is None)

    def power_laws(self, slots: Tensor, enhancements: nn.ModuleDict) -> dict[str, "Enhancer"]:
        """Joins each stream's enhancement function with the α of these slots."""
        enhancer = Amplifier if self.is_gain else Enhancer
        power_laws = {}
        for stream, function in enhancements.items():
            fixed = self.fixed.get(stream)
            if fixed is None:
                with full_precision(slots):
                    alpha = self[stream](slots)
            else:
                alpha = slots.new_full(slots.shape[:2], fixed)
            power_laws[stream] = enhancer(function, alpha, alpha_is_one=fixed == 1)
        return power_laws


def _fixed_alphas(alpha: FixedAlpha, is_learned: bool) -> dict[str, float]:
    """Returns the α of each stream that does not learn it."""
    if alpha is None:
        return {} if is_learned else {"where": 1.0, "what": 1.0}

    values = alpha if isinstance(alpha, list) else [alpha, alpha]
    require(
        len(values) == 2 and all(0 < value <= LARGEST_ALPHA for value in values),
        f"model.alpha must be one or two numbers above 0 and at most {LARGEST_ALPHA}",
    )
    return dict(zip(("where", "what"), values, strict=True))


class PowerLaw(nn.Module):
    """f(x) = sign(x) |x|^α. `alpha` broadcasts against `x`."""

    def forward(self, x: Tensor, alpha: Tensor) -> Tensor:
        return x.sign() * torch.exp(alpha * x.abs().clamp(min=TINY).log())


@dataclass
class Enhancer:
    """An enhancement function together with each slot's α, as WHERE and WHAT receive it."""

    function: nn.Module
    alpha: Tensor  # B x K
    alpha_is_one: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        """Returns f(x, α) divided by its mean magnitude for each slot. `x` is B x K x anything."""
        with full_precision(x):
            x = x.float()
            if not (self.alpha_is_one and type(self.function) is PowerLaw):
                x = self.function(x, _for_each_slot(self.alpha, x))
            size = x.abs().flatten(2).mean(2)
            return x / (_for_each_slot(size, x) + _EPS)

    def pool(self, features: Tensor, gain: Tensor, weights: Tensor) -> Tensor:
        """Returns Σ_n weights · self(gain · features), for features B x N x C and B x K x N others.

        For the power law and a positive gain, |g f|^α = g^α |f|^α, which saves most of the work.
        """
        with full_precision(features):
            features = features.float()
            if type(self.function) is not PowerLaw:
                enhanced = self(gain[..., None] * features[:, None])  # B x K x N x C
                return (weights[:, :, None] @ enhanced)[:, :, 0]

            if self.alpha_is_one:
                total = (weights * gain) @ features
                size = gain @ features.abs().sum(2, keepdim=True)
            else:
                gain = gain ** self.alpha[..., None]
                total, size = power_sums(features, self.alpha, weights * gain, gain)
            return total / (size / (features.shape[1] * features.shape[2]) + _EPS)


class Amplifier(Enhancer):
    """A control: α scales the signal and leaves its shape alone.

    It comes after the division by mean magnitude, which would cancel it.
    """

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear()(x) * _for_each_slot(self.alpha, x)

    def pool(self, features: Tensor, gain: Tensor, weights: Tensor) -> Tensor:
        return self._linear().pool(features, gain, weights) * self.alpha[..., None]

    def _linear(self) -> Enhancer:
        return Enhancer(self.function, torch.ones_like(self.alpha), alpha_is_one=True)


def _for_each_slot(values: Tensor, like: Tensor) -> Tensor:
    """Shapes values B x K so that they broadcast against B x K x anything."""
    return values.view(*like.shape[:2], *[1] * (like.ndim - 2))


class Where(nn.Module):
    """Spatial binding: maps = softmax over slots of refine(enhance(query(slot) · key(feature))).

    Args:
        kernels: A residual block of two convolutions refines the map at each of these sizes.
        channels: Hidden channels of those blocks.
        build_on_slots: Add Slot Attention's log map before the softmax. A product of features
            alone cannot tell two objects of one look apart.
    """

    def __init__(
        self,
        feature_dim: int,
        slot_dim: int,
        kernels: Iterable[int] = (3, 5, 7),
        channels: int = 16,
        build_on_slots: bool = False,
        as_released: bool = False,
    ) -> None:
        super().__init__()
        self.build_on_slots = build_on_slots
        self.query = MLP(slot_dim, 64, 32, norm=as_released)
        self.key = nn.Linear(feature_dim, 32)
        self.refine = nn.ModuleList(_RefiningBlock(size, channels) for size in kernels)
        if as_released:
            draw_xavier(self)

    def forward(self, features: Tensor, slots: Tensor, maps: Tensor, enhance: Enhancer) -> Tensor:
        """Computes new maps from features B x C x h x w, slots B x K x D and maps B x K x h x w."""
        with full_precision(features):
            query = self.query(slots) * 32**-0.5
            logits = _query_times_keys(query, self.key, tokens(features))  # B x K x N

        logits = enhance(logits).view(-1, 1, *maps.shape[2:])  # BK x 1 x h x w
        for block in self.refine:
            logits = logits + 0.1 * block(logits)

        logits = logits.view(maps.shape)
        if self.build_on_slots:
            logits = logits + torch.log(maps + _EPS)
        return logits.softmax(1)


def _query_times_keys(query: Tensor, key: nn.Linear, inputs: Tensor) -> Tensor:
    """Returns `query @ key(inputs).mT`. It projects the few queries, and not the many inputs."""
    return dot_products(query @ key.weight, inputs) + query @ key.bias[:, None]


class _RefiningBlock(nn.Sequential):
    def __init__(self, size: int, channels: int) -> None:
        super().__init__(
            nn.Conv2d(1, channels, size, padding="same"),
            nn.GroupNorm(4, channels),
            nn.ReLU(inplace=True),
            # It has no bias, since the softmax over slots would cancel one.
            nn.Conv2d(channels, 1, size, padding="same", bias=False),
        )

    def forward(self, logits: Tensor) -> Tensor:
        widen, norm, relu, narrow = self
        # One channel has no layout of its own, and channels-last is the faster one.
        hidden = widen(logits).contiguous(memory_format=torch.channels_last)
        return narrow(relu(norm(hidden)))


class What(nn.Module):
    """Feature binding: p = Σ_n softmax_n(map / 0.1) · enhance((map + 0.1) · MLP(f_n)).

    The new slot is MLP(gate · p), where the gate is a sigmoid of [slot, p].

    Args:
        binding_width: Hidden size of the MLPs.
        build_on_slots: Add the result to the slot, and do not replace it.
        dropout: In the MLPs of the authors' release.
    """

    def __init__(
        self,
        feature_dim: int,
        slot_dim: int,
        binding_width: int = 256,
        build_on_slots: bool = False,
        as_released: bool = False,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.build_on_slots = build_on_slots
        width = binding_width
        drop = dropout if as_released else None
        out_width = slot_dim if as_released else width
        self.transform = MLP(feature_dim, width, feature_dim, norm=as_released, dropout=drop)
        self.gate = MLP(slot_dim + feature_dim, width, feature_dim)
        self.out = MLP(feature_dim, out_width, slot_dim, norm=as_released, dropout=drop)
        if as_released:
            draw_xavier(self)

    def forward(self, features: Tensor, slots: Tensor, maps: Tensor, enhance: Enhancer) -> Tensor:
        """Computes new slots from features B x C x h x w,
        slots B x K x D and maps B x K x h x w.
        """
        transformed = self.transform(tokens(features))  # B x N x C
        maps = maps.flatten(2)  # B x K x N
        with full_precision(features):
            pooled = enhance.pool(transformed, gain=maps + 0.1, weights=(maps / 0.1).softmax(2))
            gate = self.gate(torch.cat([slots, pooled], 2)).sigmoid()
            bound = self.out(pooled * gate)
            return slots + bound if self.build_on_slots else bound


class WhereReadout(nn.Module):
    """slot + MLP(features pooled under its map): how WHERE reaches the decoder without WHAT."""

    def __init__(self, feature_dim: int, slot_dim: int, as_released: bool = False) -> None:
        super().__init__()
        self.mlp = MLP(feature_dim, slot_dim, slot_dim)
        if as_released:
            draw_xavier(self)

    def forward(self, features: Tensor, slots: Tensor, maps: Tensor) -> Tensor:
        with full_precision(features):
            return slots + self.mlp(mean_under(maps, features))


def probed_layers(
    grouping: Grouping, where: Tensor | None, slots: Tensor, has_what: bool
) -> dict[str, Tensor]:
    """Names what each stage of a variant gave. `slots` are those that the decoder gets.

    WHERE gives only maps, so its layer is each slot joined to the features under its map.
    """
    layers = {"encoder": grouping.features, "slot_attention": grouping.slots}
    if where is not None:
        layers["where"] = torch.cat([grouping.slots, mean_under(where, grouping.features)], 2)
    if has_what or where is not None:
        layers["what" if has_what else "readout"] = slots
    return layers
