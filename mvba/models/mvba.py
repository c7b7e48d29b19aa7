"""MVBA: Slot Attention, followed by power-law WHERE and WHAT binding."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from datamodules.utils.errors import require
from mvba.losses import reconstruction
from mvba.losses.contrast import contrast_cost
from mvba.losses.rendering import Rendering
from mvba.losses.teacher import teacher_loss
from mvba.models.base import SlotModel, StepShare
from mvba.models.decomposition import Decomposition
from mvba.models.mvba_recipe import Recipe
from mvba.models.video import scan
from mvba.nn.carrying import Previous
from mvba.nn.decoders import Decoded, decode_pixels
from mvba.nn.enhancement import Amplifier, Enhancer
from mvba.nn.frozen import FrozenBackbone
from mvba.nn.layers import full_precision, mean_under
from mvba.nn.local_attention import LocalSlotAttention
from mvba.nn.pixel_units import PIXEL_UNITS
from mvba.postprocess.restarts import better_places
from probing.backbones.base import Activation, from_map


class Binding(NamedTuple):
    """The result of each stage before the decoder."""

    features: Tensor  # B x C x h x w
    raw_slots: Tensor  # B x K x D, from Slot Attention
    attention: Tensor  # B x K x h x w
    where: Tensor | None  # B x K x h x w
    alpha_where: Tensor | None  # B x K
    alpha_what: Tensor | None  # B x K
    slots: Tensor  # B x K x D, for the decoder

    @property
    def maps(self) -> Tensor:
        """The maps that the decoder receives."""
        return self.attention if self.where is None else self.where


class MVBA(SlotModel):
    """All seven variants, under any recipe. A variant leaves out the stages that it lacks.

    `mvba_stages.assemble` builds the stages. `alphas` and `enhancements` have an entry for each
    binding stream, "where" and "what". `loss` is a further term of the user's.
    """

    slot_layers = ("slot_attention",)

    def __init__(
        self,
        image_size: int,
        slots: int,
        slot_dim: int,
        backbone: FrozenBackbone | None,
        recipe: Recipe,
        *,
        encoder: nn.Module,
        slot_attention: nn.Module,
        alphas: dict[str, nn.Module],
        enhancements: dict[str, nn.Module],
        where: nn.Module | None,
        what: nn.Module | None,
        readout: nn.Module | None,
        decoder: nn.Module,
        loss: nn.Module | None,
    ) -> None:
        super().__init__(image_size, slots, backbone, *PIXEL_UNITS[recipe.standardise])
        self.slot_dim = slot_dim
        self.recipe = recipe
        self.has_teacher = bool(backbone and recipe.teacher_cost)
        self.alpha_streams = tuple(enhancements)
        self.encoder = encoder
        self.slot_attention = slot_attention
        self.alphas = nn.ModuleDict(alphas)
        self.enhancements = nn.ModuleDict(enhancements)
        self.where = where
        self.what = what
        self.readout = readout
        self.decoder = decoder
        self.loss = loss

    def infer(self, inputs: Tensor) -> Decomposition:
        return self.infer_after(inputs, None)[0]

    def infer_after(
        self, inputs: Tensor, previous: Previous | None
    ) -> tuple[Decomposition, Previous]:
        binding = self._bind_inputs(inputs, previous)
        if not self.training:
            binding = self._with_restarts(inputs, binding, previous)
        out = Decomposition(
            slots=binding.slots,
            attention=binding.attention,
            where=binding.where,
            alpha_where=binding.alpha_where,
            alpha_what=binding.alpha_what,
        )
        return self.render(out), Previous(binding.features, binding.raw_slots, binding.attention)

    def _bind_inputs(self, inputs: Tensor, previous: Previous | None = None) -> Binding:
        target = self.target_of(inputs)
        guide = inputs[:, target.shape[1] :] if self.is_guided else None
        return self.bind(self.encoder(target).float(), previous=previous, guide=guide)

    def bind(self, features: Tensor, *places: Tensor, **hints: Previous | Tensor | None) -> Binding:
        """Groups the encoder's features into slots. `places` may say where the slots start.

        A user's attention takes the features alone, so only the hints that exist are passed on.
        """
        given = {name: hint for name, hint in hints.items() if hint is not None}
        with full_precision(features):
            raw_slots, attention = self.slot_attention(features, *places, **given)
        return self._after_attention(features, raw_slots, attention)

    def _bind_clips(self, features: Tensor) -> Binding:
        """A training batch holds clips of `clip_frames` frames, one clip after another."""
        if self.clip_frames == 1:
            return self.bind(features)
        with full_precision(features):
            raw_slots, attention = scan(self.slot_attention, features, self.clip_frames)
        return self._after_attention(features, raw_slots, attention)

    def _after_attention(self, features: Tensor, raw_slots: Tensor, attention: Tensor) -> Binding:
        with full_precision(features):
            enhancers = {stream: self._enhancer(stream, raw_slots) for stream in self.enhancements}

        where = None
        maps = attention
        if self.where is not None:
            where = self.where(features, raw_slots, attention, enhancers["where"]).float()
            maps = where
        elif not self.recipe.build_on_slots:
            maps = torch.full_like(attention, 1 / self.slot_count)

        slots = raw_slots
        if self.what is not None:
            slots = self.what(features, raw_slots, maps, enhancers["what"]).float()
        elif self.readout is not None:
            slots = self.readout(features, raw_slots, maps)

        alphas = {stream: enhancer.alpha for stream, enhancer in enhancers.items()}
        return Binding(
            features, raw_slots, attention, where, alphas.get("where"), alphas.get("what"), slots
        )

    def _enhancer(self, stream: str, slots: Tensor) -> Enhancer:
        kind = Amplifier if self.recipe.alpha_as == "gain" else Enhancer
        if stream in self.alphas and self.recipe.alpha is None:
            return kind(self.enhancements[stream], self.alphas[stream](slots))
        alpha = self.recipe.alpha or 1.0
        return kind(self.enhancements[stream], slots.new_full(slots.shape[:2], alpha), alpha == 1)

    def render(self, out: Decomposition) -> Decomposition:
        assert out.slots is not None and out.maps is not None
        maps_name = "attention" if out.where is None else "where"
        require(
            out.slots.shape[1:] == (out.maps.shape[1], self.slot_dim),
            f"slots must be B x {out.maps.shape[1]} x {self.slot_dim} to go with `{maps_name}`, "
            f"not {tuple(out.slots.shape)}",
        )
        decoded = decode_pixels(self.decoder, out.slots, out.maps)
        size = (self.input_size, self.input_size)
        mixture = decoded.mixture.unflatten(2, size)
        out = replace(out, masks=decoded.masks.unflatten(2, size), painted_masks=None)
        if self.backbone:
            return replace(out, features=mixture)
        slot_images = self.to_colours(decoded.values.unflatten(3, size))
        return replace(out, reconstruction=self.to_colours(mixture), slot_images=slot_images)

    def step_inputs(self, share: StepShare) -> dict[str, Tensor]:
        """`ramp` brings in the costs on masks, and `jitter` chooses the pixels to decode."""
        ramp = min(1.0, share.step / self.recipe.cost_ramp)
        inputs = {"ramp": self.mean.new_full((), ramp)}
        if self.recipe.pixels:
            # It is drawn for the whole step, so that a scene's pixels do not depend on its device.
            shape = (share.parts * share.images, self.recipe.pixels)
            jitter = torch.rand(shape, device=self.mean.device)
            inputs["jitter"] = jitter.split(share.images)[share.part]
        return inputs

    def training_losses(  # type: ignore[override]
        self,
        inputs: Tensor,
        ramp: Tensor,
        jitter: Tensor | None = None,
        pseudo_labels: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """loss = error + ramp · (segment, blur and contrast costs) + teacher cost + the user's."""
        recipe = self.recipe
        target = inputs.flatten(2)  # B x C x N
        pixels = None
        weights = torch.ones_like(target[:, 0])
        if jitter is not None:
            pixels, weights = reconstruction.sample_pixels(inputs, jitter, recipe.edge_share)
            target = target.take_along_dim(pixels[:, None], 2)

        binding = self._bind_clips(self.encoder(inputs).float())
        decoded = self._decode(binding, pixels)
        loss = reconstruction.squared_error(decoded.mixture, target, weights)
        logged = {"error": loss}
        if recipe.segment_cost or recipe.blur_cost:
            segments = reconstruction.segment_cost(decoded.masks, weights)
            blur = reconstruction.blur_cost(decoded.masks, weights)
            loss = loss + ramp * (recipe.segment_cost * segments + recipe.blur_cost * blur)
            logged |= {"segment_cost": segments, "blur_cost": blur}
        if recipe.contrast_cost and self.clip_frames > 1:
            contrast = contrast_cost(binding.slots.float(), binding.maps, self.clip_frames)
            loss = loss + ramp * recipe.contrast_cost * contrast
            logged["contrast_cost"] = contrast
        if pseudo_labels is not None:
            teacher = teacher_loss(binding.features, binding.maps, pseudo_labels, pixels)
            loss = loss + recipe.teacher_cost * teacher
            logged["teacher_cost"] = teacher
        logged["slots_used"] = reconstruction.slots_used(decoded.masks)
        if self.loss is not None:

            def decode_all() -> Decoded:
                return decoded if pixels is None else self._decode(binding)

            rendering = Rendering(
                inputs, binding.slots, binding.maps, decoded.masks, weights, decode_all
            )
            term = self.loss(rendering)
            loss = loss + term
            logged[f"loss_{type(self.loss).__name__}"] = term.float()
        for stream in self.alpha_streams:
            logged[f"alpha_{stream}"] = getattr(binding, f"alpha_{stream}").detach().mean()
        return {"loss": loss, **logged}

    def activations(self, inputs: Tensor) -> dict[str, Activation]:
        """WHERE yields only maps, so its layer is each slot joined to the features under them."""
        binding = self._bind_inputs(inputs)
        slots = {"slot_attention": binding.raw_slots}
        if binding.where is not None:
            pooled = mean_under(binding.where, binding.features)
            slots["where"] = torch.cat([binding.raw_slots, pooled], 2)
        if self.what is not None:
            slots["what"] = binding.slots
        elif self.readout is not None:
            slots["readout"] = binding.slots
        layers = {name: Activation(values, are_slots=True) for name, values in slots.items()}
        return {"encoder": from_map(binding.features), **layers}

    def _decode(self, binding: Binding, pixels: Tensor | None = None) -> Decoded:
        return decode_pixels(self.decoder, binding.slots, binding.maps, pixels)

    def _with_restarts(
        self, inputs: Tensor, binding: Binding, previous: Previous | None
    ) -> Binding:
        if not (self.recipe.retries and type(self.slot_attention) is LocalSlotAttention):
            return binding

        def decode_current(pixels: Tensor) -> Decoded:
            return self._decode(binding, pixels)

        def decode_from(features: Tensor, places: Tensor, pixels: Tensor) -> Decoded:
            return self._decode(self.bind(features, places, previous=previous), pixels)

        places = self.slot_attention.first_places(binding.features, previous)
        for _ in range(self.recipe.retries):
            better = better_places(inputs, binding.features, places, decode_current, decode_from)
            if torch.equal(better, places):
                break
            places = better
            binding = self.bind(binding.features, places, previous=previous)
        return binding
