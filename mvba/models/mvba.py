"""MVBA as its paper has it: Slot Attention, then power-law WHERE and WHAT binding.

This file has the encoder, the attention and the decoder, and at its end the model that joins them.
`mvba/nn/binding.py` has α, WHERE and WHAT, and `mvba/nn/variants.py` lists the seven variants.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from datamodules.utils.errors import require
from mvba.losses.rendering import Rendering, with_own_term
from mvba.models.base import Inputs, SlotModel, keeps_arguments
from mvba.models.decomposition import Decomposition
from mvba.nn import binding, variants
from mvba.nn.decoders import decode_pixels
from mvba.nn.layers import (
    MLP,
    Grouping,
    SlotUpdate,
    full_precision,
    resize,
    squared_error_losses,
    tokens,
)
from mvba.nn.pixel_units import PixelUnits
from mvba.nn.stages import Stage, StageBuilder
from mvba.nn.weights import draw_xavier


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
        require(width > 0 and width % 8 == 0, "model.width must be a multiple of 8")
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
        """Groups features B x C x h x w into slots B x K x D.

        It also returns the attention, B x K x h x w.
        """
        noise = self.fixed_noise.expand(len(features), -1, -1)
        if self.training:
            noise = torch.randn(noise.shape, device=noise.device)

        slots = self.first_slots(noise)
        keys = self._by_head(self.key(tokens(features)))  # B x heads x N x d
        values = self._by_head(self.value(tokens(features)))
        for _ in range(self.iterations):
            queries = self._by_head(self.query(self.norm(slots)))  # B x heads x K x d
            logits = queries @ keys.mT / math.sqrt(queries.shape[3])
            attention = logits.softmax(2)  # over slots, so that they compete
            updates = attention @ values
            if self.weighted_mean:
                updates = updates / (attention.sum(3, keepdim=True) + 1e-8)
            slots = self.update(slots, updates.transpose(1, 2).flatten(2))
        return slots, attention.mean(1).unflatten(2, features.shape[2:])

    def _by_head(self, x: Tensor) -> Tensor:
        """Reshapes B x N x D to B x heads x N x d."""
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2).contiguous()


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


class MVBA(SlotModel):
    """The paper's model, trained on the squared error of all pixels.

    Every argument has the paper's value by default. The arguments from `encoder` to `loss` are its
    stages, and take any class of the form that docs/python.md gives.

    Args:
        variant: baseline, spatial_fixed, feature_fixed, full_fixed, spatial, feature or full.
        image_size: The side to which images are resized.
        slots: Number of slots.
        slot_dim: Size of a slot.
        iterations: Rounds of Slot Attention.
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
        seed: Seed of the first weights. None draws one from torch's global generator.
    """

    stage_names = staticmethod(variants.stage_names)

    @keeps_arguments
    def __init__(
        self,
        variant: str = "full",
        image_size: int = 64,
        slots: int = 4,
        slot_dim: int = 128,
        iterations: int = 3,
        width: int = 64,
        binding_width: int = 256,
        heads: int = 4,
        dropout: float = 0.1,
        as_released: bool = False,
        weighted_mean: bool = False,
        alpha: binding.FixedAlpha = None,
        alpha_min: float = 1.0,
        alpha_as: Literal["power", "gain"] = "power",
        encoder: Stage = Encoder,
        attention: Stage = SlotAttention,
        exponent: Stage = binding.Alpha,
        enhancement: Stage = binding.PowerLaw,
        where: Stage = binding.Where,
        what: Stage = binding.What,
        decoder: Stage = Decoder,
        loss: Stage | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(image_size, slots)
        self.slot_dim = slot_dim
        self.units = PixelUnits("published")
        has = variants.variant_named(variant)

        # A stage also gets the arguments above that its constructor names, such as `width`.
        build = StageBuilder(self.arguments | {"standardise": "published"}, seed)
        self.encoder = build("encoder", encoder, channels=3, side=image_size)
        sizes = {
            "feature_dim": build.feature_dim(self.encoder, 3, image_size),
            "slot_dim": slot_dim,
        }
        self.slot_attention = build("slot_attention", attention, slots=slots, **sizes)
        self.alphas = binding.Exponents(
            has,
            lambda stream: build(f"{stream} alpha", exponent, slot_dim=slot_dim),
            alpha,
            alpha_min,
            alpha_as,
        )
        self.enhancements = nn.ModuleDict(
            {stream: build(f"{stream} enhancement", enhancement) for stream in has.streams}
        )
        self.where = build("where", where, **sizes) if has.where else None
        self.what = build("what", what, **sizes) if has.what else None
        needs_readout = has.where and not has.what
        self.readout = build("readout", binding.WhereReadout, **sizes) if needs_readout else None
        self.decoder = build("decoder", decoder, slot_dim=slot_dim, channels=3, side=image_size)
        self.loss_term = build("loss_term", loss) if loss else None

    def forward(self, images: Inputs) -> Decomposition:
        """Splits images, B x 3 x H x W in [0, 1]."""
        return self.render(self.bind(self.prepare(images)))

    def prepare(self, images: Inputs) -> Tensor:
        """Resizes images, and standardises their pixels as the paper does."""
        assert isinstance(images, Tensor)
        return self.units.standardise(resize(images, (self.image_size, self.image_size)))

    def bind(self, pixels: Tensor) -> Decomposition:
        """Runs all stages before the decoder, on standardised pixels."""
        features = self.encoder(pixels).float()  # B x C x H x W
        with full_precision(features):
            slots, attention = self.slot_attention(features)  # B x K x D, B x K x H x W
        grouping = Grouping(features, slots, attention)
        power_laws = self.alphas.power_laws(slots, self.enhancements)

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
            slot_values={f"alpha_{stream}": law.alpha for stream, law in power_laws.items()},
            state=grouping,
        )

    def mix(self, out: Decomposition) -> tuple[Tensor, Tensor, Tensor]:
        """Decodes each slot. Returns their pixels B x K x 3 x H x W, masks, and mixture."""
        slot_pixels, logits = self.decoder(out.slots, out.maps)
        masks = logits.float().softmax(1)
        return slot_pixels.float(), masks, (masks[:, :, None] * slot_pixels).sum(1)

    def render(self, out: Decomposition) -> Decomposition:
        """Decodes the slots of `out`, and adds the result to it in colours."""
        slot_pixels, masks, mixture = self.mix(out)
        to_colours = self.units.to_colours
        return replace(
            out,
            masks=masks,
            reconstruction=to_colours(mixture),
            slot_images=to_colours(slot_pixels),
        )

    def loss(self, images: Tensor, step: Tensor | None = None) -> dict[str, Tensor]:
        """Returns the mean squared error of standardised pixels as `loss`, and scalars to log."""
        pixels = self.prepare(images)
        out = self.bind(pixels)
        _, masks, mixture = self.mix(out)
        losses = squared_error_losses(mixture, pixels, masks)
        if self.loss_term is not None:
            losses = with_own_term(losses, self.loss_term, self._rendering(pixels, out, masks))
        return losses | {name: alpha.detach().mean() for name, alpha in out.slot_values.items()}

    def _rendering(self, pixels: Tensor, out: Decomposition, masks: Tensor) -> Rendering:
        assert out.slots is not None and out.maps is not None
        masks = masks.flatten(2)
        decode_all = partial(decode_pixels, self.decoder, out.slots, out.maps)
        return Rendering(
            pixels, out.slots, out.maps, masks, torch.ones_like(masks[:, 0]), decode_all
        )

    def activations(self, images: Tensor) -> dict[str, Tensor]:
        """Returns the output of each stage, for probing."""
        out = self.bind(self.prepare(images))
        assert out.slots is not None
        return binding.probed_layers(out.state, out.where, out.slots, self.what is not None)
