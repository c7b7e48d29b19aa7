"""MVBA as its paper has it: Slot Attention, then power-law WHERE and WHAT binding.

This file has the encoder, the attention and the decoder. `mvba/nn/binding.py` has α, WHERE, WHAT
and the seven variants.
"""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn

from datamodules.utils.errors import require
from mvba.models.base import Inputs
from mvba.models.binding_model import BindingModel, FixedAlpha, alphas_of
from mvba.models.decomposition import Decomposition
from mvba.models.stages import Stages
from mvba.nn.layers import MLP, dot_products, full_precision, tokens
from mvba.nn.pixel_units import PIXEL_UNITS
from mvba.nn.slot_attention import Grouping, SlotUpdate
from mvba.nn.weights import draw_xavier


class MVBA(BindingModel):
    """The paper's model, trained on the squared error of all pixels.

    Args:
        width: Channels of the encoder's features.
        binding_width: Hidden size of the MLPs in WHAT.
        heads: Heads of Slot Attention.
        dropout: Dropout in the slots' MLP, and with `as_released` in WHAT too.
        as_released: Add the details that only the authors' code has: its initialisation,
            LayerNorms in the MLPs of α, WHERE and WHAT, and further dropouts.
        weighted_mean: Update each slot with the weighted mean of the values, as Locatello and
            others do. The MVBA authors take their weighted sum, which grows with the image.
        alpha: Give every slot this α, in place of its variant's learned α or 1. Of two numbers,
            the first is for WHERE and the second for WHAT.
        alpha_min: The lowest α that can be learned. It starts near 1.6 and stays under 3.
        alpha_as: Use α as the exponent, or as a plain gain on the normalised signal.
    """

    def __init__(
        self,
        image_size: int,
        stages: Stages,
        variant: str = "full",
        slots: int = 4,
        slot_dim: int = 128,
        iterations: int = 3,
        width: int = 64,
        binding_width: int = 256,
        heads: int = 4,
        dropout: float = 0.1,
        as_released: bool = False,
        weighted_mean: bool = False,
        alpha: FixedAlpha = None,
        alpha_min: float = 1.0,
        alpha_as: Literal["power", "gain"] = "power",
    ) -> None:
        super().__init__(image_size, slots, None, *PIXEL_UNITS["published"])
        self.slot_dim = slot_dim
        feature_dim = self.add_encoder(stages, Encoder, width=width, as_released=as_released)

        shared: dict[str, Any] = {"feature_dim": feature_dim, "slot_dim": slot_dim}
        shared |= {"dropout": dropout, "as_released": as_released}
        self.slot_attention = stages.build(
            "attention",
            SlotAttention,
            slots=slots,
            iterations=iterations,
            heads=heads,
            weighted_mean=weighted_mean,
            **shared,
        )
        self.add_streams(
            stages,
            variant,
            alpha,
            alpha_min,
            alpha_as,
            kernels=(3, 5, 7),
            width=binding_width,
            build_on_slots=False,
            **shared,
        )
        self.add_decoder(stages, Decoder, as_released=as_released, standardise="published")
        self.add_custom_parts(stages)

    def bind(self, inputs: Inputs, state: Any = None) -> Decomposition:
        features = self.encoder(inputs["image"]).float()  # B x C x H x W
        with full_precision(features):
            slots, attention = self.slot_attention(features)  # B x K x D, B x K x H x W
        grouping = Grouping(features, slots, attention)
        power_laws = self.power_laws(slots)

        if self.where is not None:
            maps = self.where(features, slots, attention, power_laws["where"]).float()
        else:
            maps = torch.full_like(attention, 1 / self.slot_count)

        if self.what is not None:
            slots = self.what(features, slots, maps, power_laws["what"]).float()
        elif self.readout is not None:
            slots = self.readout(features, slots, maps)

        return Decomposition(
            slots=slots,
            attention=attention,
            where=None if self.where is None else maps,
            slot_values=alphas_of(power_laws),
            state=grouping,
        )

    def loss(self, inputs: Inputs, step: Tensor, draws: Tensor) -> dict[str, Tensor]:
        image = inputs["image"]
        out = self.bind(inputs)
        decoded = self.decode_at(out)  # the slots' colours, mixed by a softmax of their logits
        error = (decoded.mixture - image.flatten(2)).square().mean()
        weights = torch.ones_like(decoded.masks[:, 0])
        losses = {"loss": error, "error": error}
        return self.with_shared_terms(losses, image, out, decoded.masks, weights)


class Encoder(nn.Module):
    """Convolutions of 5, 3 and 3 at full resolution, joined to learned position channels."""

    def __init__(
        self,
        channels: int,
        side: int,
        width: int = 64,
        position_channels: int = 8,
        as_released: bool = False,
    ) -> None:
        super().__init__()
        require(width > 0 and width % 8 == 0, "experimental.width must be a multiple of 8")
        self.convs = nn.Sequential()
        for conv in (
            nn.Conv2d(channels, width, 5, padding=2),
            nn.Conv2d(width, 2 * width, 3, padding=1),
            nn.Conv2d(2 * width, width, 3, padding=1),
        ):
            self.convs.extend([conv, nn.GroupNorm(8, conv.out_channels), nn.ReLU(inplace=True)])

        self.position = None
        if position_channels:
            self.position = nn.Parameter(0.02 * torch.randn(side, side, position_channels))
        if as_released:
            draw_xavier(self, kaiming=True)

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.convs(pixels.contiguous(memory_format=torch.channels_last)).float()
        if self.position is None:
            return features

        position = self.position.expand(len(features), -1, -1, -1)  # B x H x W x 8
        return torch.cat([features.permute(0, 2, 3, 1), position], 3).permute(0, 3, 1, 2)


class SlotAttention(nn.Module):
    """For each head, A = softmax over slots of q(s) k(f)ᵀ / √d, and the update is the sum A v(f).

    Each slot starts near a mean of its own. In the authors' code the spread about that mean is
    learned, slot i starts 0.3 higher on dimensions 4i to 4i + 3, and the MLP ends in a dropout.
    """

    fixed_noise: Tensor
    offset: Tensor

    def __init__(
        self,
        feature_dim: int,
        slot_dim: int,
        slots: int,
        iterations: int = 3,
        dropout: float = 0.0,
        heads: int = 1,
        as_released: bool = False,
        weighted_mean: bool = False,
    ) -> None:
        super().__init__()
        require(
            heads > 0 and slot_dim % heads == 0,
            f"model.slot_dim must be a multiple of the number of heads ({heads})",
        )
        self.heads = heads
        self.iterations = iterations
        self.as_released = as_released
        self.weighted_mean = weighted_mean
        self.norm = nn.LayerNorm(slot_dim)
        self.query = nn.Linear(slot_dim, slot_dim)
        self.key = nn.Linear(feature_dim, slot_dim)
        self.value = nn.Linear(feature_dim, slot_dim)
        self.update = SlotUpdate(slot_dim, dropout)
        self.add_first_slots(slots, slot_dim)
        if as_released:
            self.update.mlp.append(nn.Dropout(dropout))
            draw_xavier(self)

    def add_first_slots(self, slots: int, slot_dim: int) -> None:
        slot_numbers = torch.arange(slots)[:, None]
        own_part = torch.arange(slot_dim) * slots // slot_dim == slot_numbers
        self.mean = nn.Parameter(0.1 * torch.randn(slots, slot_dim) + 0.5 * own_part)
        self.register_buffer("fixed_noise", torch.zeros(slots, slot_dim))  # outside training
        if self.as_released:
            self.spread = nn.Parameter(torch.full((slots, slot_dim), 0.1))
            own_four = torch.arange(slot_dim) // 4 == slot_numbers
            self.register_buffer("offset", 0.3 * own_four, persistent=False)

    def first_slots(self, noise: Tensor) -> Tensor:
        if self.as_released:
            return self.mean + self.offset + noise * self.spread
        return self.mean + noise * 0.1

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Features B x C x h x w -> slots B x K x D, and attention B x K x h x w."""
        noise = self.fixed_noise.expand(len(features), -1, -1)
        if self.training:
            noise = torch.randn(noise.shape, device=noise.device)

        slots = self.first_slots(noise)
        inputs = tokens(features)  # B x N x C
        for _ in range(self.iterations):
            attention = self.attend(inputs, slots)
            update = self.gather(inputs, attention)
            slots = self.update(slots, update.transpose(1, 2).flatten(2))
        return slots, attention.mean(1).unflatten(2, features.shape[2:])

    def attend(self, inputs: Tensor, slots: Tensor) -> Tensor:
        """Returns B x heads x K x N. No pixel is projected, since q (W_k f)ᵀ = (q W_k) fᵀ."""
        query = self.query(self.norm(slots)).unflatten(2, (self.heads, -1)).transpose(1, 2)
        query = query * query.shape[3] ** -0.5  # B x heads x K x d
        logits = dot_products((query @ self._by_head(self.key.weight)).flatten(1, 2), inputs)
        logits = logits.unflatten(1, (self.heads, -1)) + query @ self._by_head(self.key.bias)
        return logits.softmax(2)

    def gather(self, inputs: Tensor, attention: Tensor) -> Tensor:
        """Returns B x heads x K x d, as A (W_v f + b) = W_v (A f) + b ΣA."""
        mass = attention.sum(3, keepdim=True)
        pooled = (attention.flatten(1, 2) @ inputs).unflatten(1, (self.heads, -1))
        values = pooled @ self._by_head(self.value.weight).mT
        weighted_sum = values + mass * self._by_head(self.value.bias).mT
        return weighted_sum / (mass + 1e-8) if self.weighted_mean else weighted_sum

    def _by_head(self, parameter: Tensor) -> Tensor:
        return parameter.view(self.heads, len(parameter) // self.heads, -1)


class Decoder(nn.Module):
    """An MLP from a slot to a grid of 64 channels, then three transposed convolutions."""

    def __init__(self, slot_dim: int, channels: int, side: int, as_released: bool = False) -> None:
        super().__init__()
        self.image_size = side
        self.grid_size = math.ceil(side / 8)
        self.mlp = MLP(slot_dim, 256, 64 * self.grid_size**2)
        self.convs = nn.Sequential()
        for channels_in, channels_out in (64, 32), (32, 16), (16, 16):
            self.convs.append(nn.ConvTranspose2d(channels_in, channels_out, 4, stride=2, padding=1))
            self.convs.append(nn.GroupNorm(8, channels_out))
            self.convs.append(nn.ReLU(inplace=True))
        self.convs.append(nn.Conv2d(16, channels + 1, 3, padding=1))
        if as_released:
            draw_xavier(self)

    def forward(self, slots: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each slot's colours B x K x 3 x H x W, and its mask logits B x K x H x W."""
        grid = self.mlp(slots).relu().view(-1, 64, self.grid_size, self.grid_size)
        out = self.convs(grid.contiguous(memory_format=torch.channels_last))
        out = out[..., : self.image_size, : self.image_size]
        out = out.unflatten(0, slots.shape[:2]).float()
        return out[:, :, :-1], out[:, :, -1]
