"""`fast`, the default model: MVBA with priors that find objects in minutes on a CPU.

Its slots have a place in the image, WHERE and WHAT correct them, and its decoder is an MLP that a
few sampled pixels can train. None of this knows the palette, the background or the true masks.
"""

import inspect
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from datamodules.utils.errors import require
from mvba.losses import reconstruction
from mvba.losses.contrast import contrast_cost
from mvba.models.base import Inputs
from mvba.models.binding_model import BindingModel, FixedAlpha, alphas_of
from mvba.models.decomposition import Decomposition, combined
from mvba.models.stages import Stages
from mvba.nn.decoders import Decoded, RelativeDecoder
from mvba.nn.encoders import PatchEncoder, StridedEncoder
from mvba.nn.frozen import FrozenBackbone
from mvba.nn.layers import full_precision
from mvba.nn.local_attention import LocalSlotAttention
from mvba.nn.pixel_units import PIXEL_UNITS
from mvba.nn.slot_attention import Grouping
from mvba.postprocess.restarts import better_places


class Fast(BindingModel):
    """It rebuilds pixels, or with a `backbone` that backbone's patch features.

    Args:
        width: Channels of the encoder.
        binding_width: Hidden size of the MLPs in WHAT.
        decoder_width: Hidden size of the decoder.
        standardise: Scale pixels to about ±2, or by the published set's mean and spread.
        seeding: Start the slots from the most distinct places of the image.
        locality: Starting weight of the penalty on distance from a slot's centre; 0 for none.
        rivalry: Let the slots see how much they duplicate each other.
        pixels: Pixels sampled from each image for the loss; 0 for all.
        edge_share: Share of those samples that goes to edges.
        segment_cost: Weight of the cost of splitting a region among slots.
        blur_cost: Weight of the cost of sharing a pixel among slots.
        cost_ramp: Steps over which the costs grow to full weight.
        carry: In a clip, start each frame's slots from those of the frame before.
        contrast_cost: Weight of the cost of a carried slot that is unlike itself a frame later.
        alpha: Give every slot this α, in place of its variant's learned α or 1. Of two numbers,
            the first is for WHERE and the second for WHAT.
        alpha_min: The lowest α that can be learned. It starts near 1.6 and stays under 3.
        alpha_as: Use α as the exponent, or as a plain gain on the normalised signal.
    """

    usual_attention: type = LocalSlotAttention

    def __init__(
        self,
        image_size: int,
        stages: Stages,
        frames: int = 1,
        backbone: FrozenBackbone | None = None,
        variant: str = "full",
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
        alpha: FixedAlpha = None,
        alpha_min: float = 1.0,
        alpha_as: Literal["power", "gain"] = "power",
        **for_layers: Any,
    ) -> None:
        """`for_layers` is how a subclass gives further arguments to its encoder and attention."""
        super().__init__(image_size, slots, backbone, *PIXEL_UNITS[standardise])
        require(edge_share < 1, "experimental.edge_share must be below 1")
        require(cost_ramp >= 1, "experimental.cost_ramp must be at least 1")
        self.slot_dim = slot_dim
        self.draws_per_image = pixels
        self.edge_share = edge_share
        self.segment_cost = segment_cost
        self.blur_cost = blur_cost
        self.cost_ramp = cost_ramp
        self.contrast_cost = contrast_cost

        encoder = PatchEncoder if backbone else StridedEncoder
        feature_dim = self.add_encoder(stages, encoder, width=width, **for_layers)

        sizes = {"feature_dim": feature_dim, "slot_dim": slot_dim}
        self.slot_attention = stages.build(
            "attention",
            self.usual_attention,
            slots=slots,
            iterations=iterations,
            seeding=seeding,
            locality=locality,
            rivalry=rivalry,
            **sizes,
            **for_layers,
        )
        self.can_restart = type(self.slot_attention) is LocalSlotAttention
        self.carries_slots = carry and self.attention_takes("previous")
        self.clip_frames = frames if self.carries_slots else 1

        self.add_streams(stages, variant, alpha, alpha_min, alpha_as, width=binding_width, **sizes)
        colour_units = None if backbone else standardise
        self.add_decoder(
            stages, RelativeDecoder, decoder_width=decoder_width, standardise=colour_units
        )
        self.add_custom_parts(stages)

    def attention_takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.slot_attention.forward).parameters

    def bind(self, inputs: Inputs, state: Grouping | None = None) -> Decomposition:
        features = self.encoder(inputs["image"]).float()  # B x C x h x w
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
        """WHERE corrects Slot Attention's maps, and WHAT its slots."""
        features, slots, maps = grouping
        power_laws = self.power_laws(slots)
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
            slot_values=alphas_of(power_laws),
            state=grouping,
        )

    def loss(self, inputs: Inputs, step: Tensor, draws: Tensor) -> dict[str, Tensor]:
        """loss = error + ramp · (segment, blur and contrast costs)."""
        image = inputs["image"]
        target = image.flatten(2)  # B x C x N
        pixels = None
        weights = torch.ones_like(target[:, 0])
        if self.draws_per_image:
            pixels, weights = reconstruction.sample_pixels(image, draws, self.edge_share)
            target = target.take_along_dim(pixels[:, None], 2)

        out = self.correct(self.group_clips(self.encoder(image).float()))
        assert out.slots is not None and out.maps is not None
        decoded = self.decode_at(out, pixels)
        error = reconstruction.squared_error(decoded.mixture, target, weights)
        losses = {"loss": error, "error": error}

        ramp = (step / self.cost_ramp).clamp(max=1)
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
        return self.with_shared_terms(losses, image, out, decoded.masks, weights)

    def with_further_terms(
        self, losses: dict[str, Tensor], inputs: Inputs, out: Decomposition, pixels: Tensor | None
    ) -> dict[str, Tensor]:
        """A subclass adds its own terms here."""
        return losses

    def restart(
        self, inputs: Inputs, previous: Grouping | None, out: Decomposition, rounds: int
    ) -> Decomposition:
        """Starts slots anew where `out` rebuilds the image worst. If none helps, `out` stays."""
        assert isinstance(self.slot_attention, LocalSlotAttention)
        features = out.state.features

        def bind_from(some_features: Tensor, some_places: Tensor) -> Decomposition:
            # A video passes through one frame at a time, so `previous` is of this one image.
            return self.correct(self.group(some_features, previous=previous, places=some_places))

        def decode_from(some_features: Tensor, some_places: Tensor, pixels: Tensor) -> Decoded:
            return self.decode_at(bind_from(some_features, some_places), pixels)

        places = self.slot_attention.first_places(features, previous)
        for _ in range(rounds):
            rebuilt = self.rebuilt_inputs(out)
            better = better_places(
                inputs["image"], features, places, rebuilt, out.masks, decode_from
            )
            rows = (better != places).any(1).nonzero()[:, 0]
            if not len(rows):
                break
            places = better
            out = _with_rows(out, rows, self.render(bind_from(features[rows], places[rows])))
        return out


def _with_rows(out: Decomposition, rows: Tensor, new: Decomposition) -> Decomposition:
    """A copy of `out` in which these images are replaced by those of `new`."""

    def put(old_part: Tensor, new_part: Tensor) -> Tensor:
        return old_part.index_copy(0, rows, new_part)

    state = Grouping(*map(put, out.state, new.state))
    return replace(combined([out, new], put), state=state)
