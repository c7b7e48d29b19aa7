"""`fast`, the default model: MVBA with priors that find objects in minutes on a CPU.

Its slots have a place in the image, WHERE and WHAT correct them, and its decoder is an MLP that a
few sampled pixels can train. None of this knows the palette, the background or the true masks.
"""

import inspect
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from datamodules.utils.errors import require
from mvba.losses import reconstruction
from mvba.losses.contrast import contrast_cost
from mvba.losses.rendering import Rendering, with_own_term
from mvba.models.base import Inputs, SlotModel, keeps_arguments
from mvba.models.decomposition import Decomposition, combined
from mvba.nn import binding, variants
from mvba.nn.decoders import Decoded, RelativeDecoder, decode_pixels
from mvba.nn.encoders import PatchEncoder, StridedEncoder
from mvba.nn.frozen import FrozenBackbone
from mvba.nn.layers import Grouping, full_precision, slots_used
from mvba.nn.local_attention import LocalSlotAttention
from mvba.nn.pixel_units import PixelUnits
from mvba.nn.restarts import better_places
from mvba.nn.stages import Stage, StageBuilder

# The paper's streams replace Slot Attention's map and slot. These correct them.
CorrectingWhere = partial(binding.Where, kernels=(), build_on_slots=True)
CorrectingWhat = partial(binding.What, build_on_slots=True)


class Fast(SlotModel):
    """MVBA with priors. It reconstructs pixels, or with a `backbone` that one's patch features.

    It takes the variants, the stages and the `seed` of `MVBA`. Its default encoder is a strided
    one for pixels, and an MLP for patches.

    Args:
        variant: One of the seven variants of `MVBA`.
        image_size: The side to which images are resized.
        backbone: A frozen model whose patch features take the place of pixels.
        slots: Number of slots.
        slot_dim: Size of a slot.
        iterations: Rounds of Slot Attention.
        frames: Frames of a training clip, for `carry`.
        width: Channels of the encoder.
        binding_width: Hidden size of the MLPs in WHAT.
        decoder_width: Hidden size of the decoder.
        standardise: Scale pixels to about ±2, or by the published set's mean and spread.
        seeding: Start the slots from the most distinct places of the image.
        locality: Starting weight of the penalty on distance from a slot's centre; 0 for none.
        rivalry: Let the slots see how much they duplicate each other.
        pixels: Pixels sampled from each image for the loss; 0 for all.
        edge_share: Share of those samples that goes to edges.
        segment_cost: Weight of the loss term for splitting a region among slots.
        blur_cost: Weight of the loss term for sharing a pixel among slots.
        cost_ramp: Steps over which those loss terms grow to full weight.
        carry: In a clip, start each frame's slots from those of the frame before.
        contrast_cost: Weight of the loss term that keeps a carried slot alike in the next frame.
        alpha: Give every slot this α, in place of its variant's learned α or 1. Of two numbers,
            the first is for WHERE and the second for WHAT.
        alpha_min: The lowest α that can be learned. It starts near 1.6 and stays under 3.
        alpha_as: Use α as the exponent, or as a plain gain on the normalised signal.
    """

    stage_names = staticmethod(variants.stage_names)

    @keeps_arguments
    def __init__(
        self,
        variant: str = "full",
        image_size: int = 64,
        frames: int = 1,
        backbone: str | FrozenBackbone | None = None,
        slots: int = 5,
        slot_dim: int = 64,
        iterations: int = 3,
        width: int = 32,
        binding_width: int = 64,
        decoder_width: int = 64,
        standardise: Literal["generic", "published"] = "generic",
        seeding: bool = True,
        locality: float = 3.0,
        rivalry: bool = True,
        pixels: int = 256,
        edge_share: float = 0.7,
        segment_cost: float = 0.15,
        blur_cost: float = 0.1,
        cost_ramp: int = 300,
        carry: bool = False,
        contrast_cost: float = 0.0,
        alpha: binding.FixedAlpha = None,
        alpha_min: float = 1.0,
        alpha_as: Literal["power", "gain"] = "power",
        encoder: Stage | None = None,
        attention: Stage = LocalSlotAttention,
        exponent: Stage = binding.Alpha,
        enhancement: Stage = binding.PowerLaw,
        where: Stage = CorrectingWhere,
        what: Stage = CorrectingWhat,
        decoder: Stage = RelativeDecoder,
        loss: Stage | None = None,
        seed: int | None = None,
    ) -> None:
        require(edge_share < 1, "model.edge_share must be below 1")
        require(cost_ramp >= 1, "model.cost_ramp must be at least 1")
        frozen = FrozenBackbone.of(backbone, image_size) if backbone else None
        super().__init__(image_size, slots, frozen)
        self.slot_dim = slot_dim
        self.units = PixelUnits(standardise)
        self.side = side = frozen.grid_size if frozen else image_size
        self.sampled_pixels = pixels
        self.edge_share = edge_share
        self.segment_cost = segment_cost
        self.blur_cost = blur_cost
        self.cost_ramp = cost_ramp
        self.contrast_cost = contrast_cost
        channels = frozen.channels if frozen else 3
        has = variants.variant_named(variant)

        # A stage also gets the arguments above that its constructor names, such as `width`.
        build = StageBuilder(
            self.arguments | {"standardise": None if frozen else standardise}, seed
        )
        encoder = encoder or self.default_encoder(bool(frozen))
        self.encoder = build("encoder", encoder, channels=channels, side=side)
        sizes = {
            "feature_dim": build.feature_dim(self.encoder, channels, side),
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
        self.decoder = build("decoder", decoder, slot_dim=slot_dim, channels=channels, side=side)
        self.loss_term = build("loss_term", loss) if loss else None

        self.carries_slots = carry and self.attention_takes("previous")
        self.clip_frames = frames if self.carries_slots else 1
        if type(self.slot_attention) is not LocalSlotAttention:  # no other starts from places
            self.restart = None  # type: ignore[assignment]

    @staticmethod
    def default_encoder(has_backbone: bool) -> Stage:
        return PatchEncoder if has_backbone else StridedEncoder

    def forward(self, images: Inputs, state: Grouping | None = None) -> Decomposition:
        """Splits images, B x 3 x H x W in [0, 1]. `state` is that of the frame before."""
        return self.render(self.bind(images, state))

    def prepare(self, images: Inputs) -> Tensor:
        inputs = super().prepare(images)
        return inputs if self.backbone else self.units.standardise(inputs)

    def attention_takes(self, argument: str) -> bool:
        """Returns whether the attention stage has this optional argument."""
        return argument in inspect.signature(self.slot_attention.forward).parameters

    def bind(self, images: Inputs, state: Grouping | None = None) -> Decomposition:
        """Runs all stages before the decoder."""
        features = self.encoder(self.prepare(images)).float()  # B x C x h x w
        return self.correct(self.group(features, previous=state))

    def group(self, features: Tensor, **hints: Grouping | Tensor | None) -> Grouping:
        """Runs Slot Attention. A user's takes the features alone, so absent hints are left out."""
        given = {name: hint for name, hint in hints.items() if hint is not None}
        with full_precision(features):
            slots, attention = self.slot_attention(features, **given)
        return Grouping(features, slots, attention)

    def group_clips(self, features: Tensor) -> Grouping:
        """Carries the slots through a training batch, which holds one clip after another."""
        if self.clip_frames == 1:
            return self.group(features)

        frames: list[Grouping] = []
        for frame in features.unflatten(0, (-1, self.clip_frames)).unbind(1):
            frames.append(self.group(frame, previous=frames[-1] if frames else None))
        slots = torch.stack([frame.slots for frame in frames], 1)  # B x T x K x D
        maps = torch.stack([frame.maps for frame in frames], 1)
        return Grouping(features, slots.flatten(0, 1), maps.flatten(0, 1))

    def correct(self, grouping: Grouping) -> Decomposition:
        """Lets WHERE correct Slot Attention's maps, and WHAT its slots."""
        features, slots, maps = grouping
        power_laws = self.alphas.power_laws(slots, self.enhancements)
        if self.where is not None:
            maps = self.where(features, slots, maps, power_laws["where"]).float()
        elif not getattr(self.what, "build_on_slots", True):  # the paper's WHAT, which gets no map
            maps = torch.full_like(maps, 1 / self.slot_count)

        if self.what is not None:
            slots = self.what(features, slots, maps, power_laws["what"]).float()
        elif self.readout is not None:
            slots = self.readout(features, slots, maps)

        return Decomposition(
            slots=slots,
            attention=grouping.maps,
            where=None if self.where is None else maps,
            slot_values={f"alpha_{stream}": law.alpha for stream, law in power_laws.items()},
            state=grouping,
        )

    def decode_at(self, out: Decomposition, pixels: Tensor | None = None) -> Decoded:
        """Runs the decoder at the pixels numbered B x P, or at all of them, and mixes the slots."""
        assert out.slots is not None and out.maps is not None
        return decode_pixels(self.decoder, out.slots, out.maps, pixels)

    def render(self, out: Decomposition) -> Decomposition:
        """Decodes the slots of `out`, and adds the result to it."""
        decoded = self.decode_at(out)
        size = (self.side, self.side)
        mixture = decoded.mixture.unflatten(2, size)
        out = replace(out, masks=decoded.masks.unflatten(2, size))
        if self.backbone:
            return replace(out, features=mixture)

        slot_images = self.units.to_colours(decoded.values.unflatten(3, size))
        return replace(out, reconstruction=self.units.to_colours(mixture), slot_images=slot_images)

    def random_numbers(self, count: int, device: torch.device | None = None) -> Tensor:
        """Draws the uniform numbers by which `loss` samples the pixels of `count` images."""
        return torch.rand(count, self.sampled_pixels, device=device)

    def loss(
        self, images: Inputs, step: Tensor | None = None, random_numbers: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Returns loss = error + ramp · (segment, blur and contrast terms), and scalars to log.

        The ramp rises with `step`, the number of updates so far. Without a step it is 1.
        """
        inputs = self.features_of(images) if self.backbone else images
        image = self.prepare(inputs)
        target = image.flatten(2)  # B x C x N
        pixels = None
        weights = torch.ones_like(target[:, 0])
        if self.sampled_pixels:
            if random_numbers is None:
                random_numbers = self.random_numbers(len(image), image.device)
            pixels, weights = reconstruction.sample_pixels(image, random_numbers, self.edge_share)
            target = target.take_along_dim(pixels[:, None], 2)

        out = self.correct(self.group_clips(self.encoder(image).float()))
        assert out.slots is not None and out.maps is not None
        decoded = self.decode_at(out, pixels)
        error = reconstruction.squared_error(decoded.mixture, target, weights)
        losses = {"loss": error, "error": error}

        ramp = 1.0 if step is None else (torch.as_tensor(step) / self.cost_ramp).clamp(max=1)
        if self.segment_cost or self.blur_cost:
            segments = reconstruction.segment_cost(decoded.masks, weights)
            blur = reconstruction.blur_cost(decoded.masks, weights)
            losses["loss"] = error + ramp * (self.segment_cost * segments + self.blur_cost * blur)
            losses |= {"segment_cost": segments, "blur_cost": blur}

        if self.contrast_cost and self.clip_frames > 1:
            contrast = contrast_cost(out.slots.float(), out.maps, self.clip_frames)
            losses["loss"] = losses["loss"] + ramp * self.contrast_cost * contrast
            losses["contrast_cost"] = contrast

        losses = self.with_further_terms(losses, inputs, out, pixels)
        losses["slots_used"] = slots_used(decoded.masks)
        if self.loss_term is not None:
            decode_all = partial(self.decode_at, out)
            rendering = Rendering(image, out.slots, out.maps, decoded.masks, weights, decode_all)
            losses = with_own_term(losses, self.loss_term, rendering)
        return losses | {name: alpha.detach().mean() for name, alpha in out.slot_values.items()}

    def with_further_terms(
        self, losses: dict[str, Tensor], inputs: Inputs, out: Decomposition, pixels: Tensor | None
    ) -> dict[str, Tensor]:
        """Returns the loss terms, to which a subclass adds its own."""
        return losses

    def activations(self, images: Tensor) -> dict[str, Tensor]:
        """Returns the output of each stage, for probing."""
        out = self.bind(images)
        assert out.slots is not None
        return binding.probed_layers(out.state, out.where, out.slots, self.what is not None)

    def restart(
        self, images: Inputs, previous: Grouping | None, out: Decomposition, rounds: int
    ) -> Decomposition:
        """Starts slots anew where `out` rebuilds the image worst. If none helps, `out` stays."""
        assert isinstance(self.slot_attention, LocalSlotAttention)
        target = self.prepare(images)
        features = out.state.features

        def bind_from(some_features: Tensor, some_places: Tensor) -> Decomposition:
            # A video passes through one frame at a time, so `previous` is of this one image.
            return self.correct(self.group(some_features, previous=previous, places=some_places))

        def decode_from(some_features: Tensor, some_places: Tensor, pixels: Tensor) -> Decoded:
            return self.decode_at(bind_from(some_features, some_places), pixels)

        places = self.slot_attention.first_places(features, previous)
        for _ in range(rounds):
            estimate = (
                out.features if out.reconstruction is None else self.prepare(out.reconstruction)
            )
            assert estimate is not None
            better = better_places(target, features, places, estimate, out.masks, decode_from)
            rows = (better != places).any(1).nonzero()[:, 0]
            if not len(rows):
                break
            places = better
            out = _with_rows(out, rows, self.render(bind_from(features[rows], places[rows])))
        return out


def _with_rows(out: Decomposition, rows: Tensor, new: Decomposition) -> Decomposition:
    """Returns a copy of `out` in which these images are replaced by those of `new`."""

    def put(old_part: Tensor, new_part: Tensor) -> Tensor:
        return old_part.index_copy(0, rows, new_part)

    state = Grouping(*map(put, out.state, new.state))
    return replace(combined([out, new], put), state=state)
