"""What MVBA's three models share: building a variant's streams, their α, and a user's stages."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from datamodules.utils.errors import require
from mvba.losses.reconstruction import slots_used
from mvba.losses.rendering import Rendering
from mvba.models.base import Inputs, SlotModel
from mvba.models.decomposition import Decomposition
from mvba.models.stages import Stages
from mvba.nn import binding
from mvba.nn.binding import LARGEST_ALPHA, VARIANTS, Amplifier, Enhancer
from mvba.nn.decoders import Decoded, decode_pixels
from mvba.nn.layers import full_precision, mean_under
from mvba.nn.weights import seeded
from probing.backbones.base import Activation, from_map

FixedAlpha = float | list[float] | None
"""One α for both streams, or WHERE's and then WHAT's. None leaves α to the variant."""


class BindingModel(SlotModel):
    """A subclass builds its stages in order, and writes `bind` and `loss`.

    A variant leaves out the stages that it lacks. `alphas` and `enhancements` have an entry for
    each binding stream, "where" and "what".
    """

    slot_layers = ("slot_attention",)
    slot_dim: int
    where: nn.Module | None
    what: nn.Module | None
    readout: nn.Module | None
    loss_term: nn.Module | None

    def bind(self, inputs: Inputs, state: Any = None) -> Decomposition:
        """Runs all stages before the decoder. The result's `state` is a `Grouping`."""
        raise NotImplementedError

    def forward(self, inputs: Inputs, state: Any = None) -> Decomposition:
        return self.render(self.bind(inputs, state))

    # Building.

    @staticmethod
    def stage_names(variant_name: str) -> list[str]:
        """The stages that this variant has, and that the config may replace."""
        require(
            variant_name in VARIANTS,
            f"model.variant: {variant_name!r} is not one of {', '.join(VARIANTS)}",
        )
        variant = VARIANTS[variant_name]
        names = ["encoder", "attention", "decoder", "loss", *variant.streams]
        if variant.streams:
            names.append("enhancement")
        if variant.learned_alpha:
            names.append("exponent")
        return names

    def add_encoder(self, stages: Stages, usual: type, **arguments: Any) -> int:
        """Returns how many channels its features have."""
        # The size of each axis in the trial batch that checks a user's stage.
        self._axes = {
            "B": 3 if self.slot_count == 2 else 2,  # or a swap of the two axes would pass
            "K": self.slot_count,
            "D": self.slot_dim,
            "C": self.input_channels,
            "H": self.input_size,
            "W": self.input_size,
        }
        self.encoder = stages.build(
            "encoder", usual, channels=self.input_channels, side=self.input_size, **arguments
        )
        with stages.trial(self.encoder, self._axes) as trial_inputs:
            _, feature_dim, height, width = self.encoder(trial_inputs).shape
        self._axes |= {"h": height, "w": width}
        return int(feature_dim)

    def add_streams(
        self,
        stages: Stages,
        variant_name: str,
        alpha: FixedAlpha,
        alpha_min: float,
        alpha_as: str,
        **arguments: Any,
    ) -> None:
        """Adds α, WHERE and WHAT as far as the variant has them. `arguments` go to their layers."""
        require(0 < alpha_min <= 1.5, "experimental.alpha_min must be above 0 and at most 1.5")
        variant = VARIANTS[variant_name]
        self.fixed_alphas = _fixed_alphas(alpha, variant.learned_alpha)
        self.has_alpha = bool(variant.streams)
        self.alpha_range = alpha_min, LARGEST_ALPHA
        self.enhancer_class = Amplifier if alpha_as == "gain" else Enhancer

        self.alphas = nn.ModuleDict()
        self.enhancements = nn.ModuleDict()
        for stream in variant.streams:
            if variant.learned_alpha:
                mlp = stages.build(
                    "exponent", binding.Alpha, f"{stream} alpha", low=alpha_min, **arguments
                )
                self.alphas[stream] = mlp.requires_grad_(alpha is None)
            self.enhancements[stream] = stages.build(
                "enhancement", binding.PowerLaw, f"{stream} enhancement"
            )

        self.where = stages.build("where", binding.Where, **arguments) if variant.where else None
        self.what = stages.build("what", binding.What, **arguments) if variant.what else None
        self.readout = None
        if variant.streams == ["where"]:
            with seeded(stages.seed, "readout"):
                self.readout = binding.WhereReadout(
                    arguments["feature_dim"], self.slot_dim, arguments.get("as_released", False)
                )

    def add_decoder(self, stages: Stages, usual: type, **arguments: Any) -> None:
        sizes = {"slot_dim": self.slot_dim, "channels": self.input_channels}
        self.decoder = stages.build("decoder", usual, side=self.input_size, **sizes, **arguments)

    def add_custom_parts(self, stages: Stages) -> None:
        """Adds the user's loss term, and gives all the user's stages a trial batch."""
        self.loss_term = stages.build("loss", nn.Module) if "loss" in stages.chosen else None
        self.custom_components = {stage.form.attribute: stage.spec for stage in stages.custom}
        if not stages.custom:
            return

        with stages.trial(self, self._axes) as trial_inputs:
            out = self.bind({"image": trial_inputs})
            masks = self.render(out).masks.flatten(2)
            self.own_term(trial_inputs, out, masks, torch.ones_like(masks[:, 0]))

    # Running.

    def power_laws(self, slots: Tensor) -> dict[str, Enhancer]:
        """For each stream, its enhancement with each slot's α."""
        enhancers = {}
        for stream, function in self.enhancements.items():
            fixed = self.fixed_alphas.get(stream)
            with full_precision(slots):
                if fixed is None:
                    alpha = self.alphas[stream](slots)
                else:
                    alpha = slots.new_full(slots.shape[:2], fixed)
            enhancers[stream] = self.enhancer_class(function, alpha, alpha_is_one=fixed == 1)
        return enhancers

    def decode_at(self, out: Decomposition, pixels: Tensor | None = None) -> Decoded:
        """Runs the decoder at the pixels numbered B x P, or at all of them, and mixes the slots."""
        assert out.slots is not None and out.maps is not None
        maps_name = "attention" if out.where is None else "where"
        require(
            out.slots.shape[1:] == (out.maps.shape[1], self.slot_dim),
            f"slots must be B x {out.maps.shape[1]} x {self.slot_dim} to go with `{maps_name}`, "
            f"not {tuple(out.slots.shape)}",
        )
        return decode_pixels(self.decoder, out.slots, out.maps, pixels)

    def render(self, out: Decomposition) -> Decomposition:
        decoded = self.decode_at(out)
        size = (self.input_size, self.input_size)
        mixture = decoded.mixture.unflatten(2, size)
        out = replace(out, masks=decoded.masks.unflatten(2, size))
        if self.backbone:
            return replace(out, features=mixture)

        slot_images = self.to_colours(decoded.values.unflatten(3, size))
        return replace(out, reconstruction=self.to_colours(mixture), slot_images=slot_images)

    def own_term(
        self, image: Tensor, out: Decomposition, sampled_masks: Tensor, weights: Tensor
    ) -> Tensor | None:
        """The loss term of the user's, if there is one.

        `sampled_masks` are B x K x P, at the pixels that this step decoded. `weights`, B x P,
        keep a mean over those pixels unbiased.
        """
        if self.loss_term is None:
            return None

        assert out.slots is not None and out.maps is not None
        decode_all = partial(self.decode_at, out)
        rendering = Rendering(image, out.slots, out.maps, sampled_masks, weights, decode_all)
        term: Tensor = self.loss_term(rendering)
        return term

    def with_shared_terms(
        self,
        losses: dict[str, Tensor],
        image: Tensor,
        out: Decomposition,
        sampled_masks: Tensor,
        weights: Tensor,
    ) -> dict[str, Tensor]:
        """Adds the user's term to the loss, and logs the slots in use and the mean α."""
        losses = losses | {"slots_used": slots_used(sampled_masks)}
        term = self.own_term(image, out, sampled_masks, weights)
        if term is not None:
            losses["loss"] = losses["loss"] + term
            losses[f"loss_{type(self.loss_term).__name__}"] = term.float()
        return losses | {name: alpha.detach().mean() for name, alpha in out.slot_values.items()}

    def activations(self, inputs: Inputs) -> dict[str, Activation]:
        """WHERE yields only maps, so its layer is each slot joined to the features under them."""
        out = self.bind(inputs)
        features, first_slots, _ = out.state
        slots = {"slot_attention": first_slots}
        if out.where is not None:
            slots["where"] = torch.cat([first_slots, mean_under(out.where, features)], 2)
        if self.what is not None:
            slots["what"] = out.slots
        elif self.readout is not None:
            slots["readout"] = out.slots

        layers = {name: Activation(values, are_slots=True) for name, values in slots.items()}
        return {"encoder": from_map(features), **layers}


def alphas_of(enhancers: dict[str, Enhancer]) -> dict[str, Tensor]:
    """Each stream's α, as a decomposition's `slot_values`."""
    return {f"alpha_{stream}": enhancer.alpha for stream, enhancer in enhancers.items()}


def _fixed_alphas(alpha: FixedAlpha, is_learned: bool) -> dict[str, float]:
    """The α of each stream that does not learn it."""
    if alpha is None:
        return {} if is_learned else {"where": 1.0, "what": 1.0}

    values = alpha if isinstance(alpha, list) else [alpha, alpha]
    require(
        len(values) == 2 and all(0 < value <= LARGEST_ALPHA for value in values),
        f"experimental.alpha must be one or two numbers above 0 and at most {LARGEST_ALPHA}",
    )
    return dict(zip(("where", "what"), values, strict=True))
