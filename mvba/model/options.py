"""The config of a model. Free of torch, so that options are checked at once."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from datamodules.support.errors import require
from mvba.model.parts import ON_PATCHES, PARTS, POWER_LAW, WHAT, WHERE


class Switches(NamedTuple):
    where: bool
    what: bool
    learned_alpha: bool


VARIANTS = {
    "baseline": Switches(where=False, what=False, learned_alpha=False),
    "spatial_fixed": Switches(where=True, what=False, learned_alpha=False),
    "feature_fixed": Switches(where=False, what=True, learned_alpha=False),
    "full_fixed": Switches(where=True, what=True, learned_alpha=False),
    "spatial": Switches(where=True, what=False, learned_alpha=True),
    "feature": Switches(where=False, what=True, learned_alpha=True),
    "full": Switches(where=True, what=True, learned_alpha=True),
}
STAGES = ("encoder", "attention", "enhancement", "where", "what", "decoder", "loss")
# Mean and spread by channel. `published` are those of the MVBA paper's training images.
PIXEL_UNITS = {
    "generic": ((0.5, 0.5, 0.5), (0.25, 0.25, 0.25)),
    "published": ((0.8837, 0.8652, 0.8769), (0.19238, 0.23000, 0.21499)),
}


@dataclass
class Stage:
    """A class of your own in place of a stage.

    Args:
        class_path: `module.Class`, importable from the working folder, or `path/file.py:Class`.
        init_args: Further arguments of its constructor.
    """

    class_path: str | None = None
    init_args: dict[str, Any] = field(default_factory=dict)


@dataclass
class ModelOptions:
    """The model.

    Args:
        variant: baseline, spatial_fixed, feature_fixed, full_fixed, spatial, feature or full.
        slots: Number of slots: the most objects in a scene, plus one for the background.
        slot_dim: Size of a slot.
        iterations: Rounds of Slot Attention.
        backbone: Rebuild this frozen backbone's patch features, not pixels.
        masks: Where the masks come from; auto takes what scored better at the last validation.
    """

    variant: str = "full"
    slots: int = 5
    slot_dim: int = 64
    iterations: int = 3
    backbone: str | None = None
    masks: Literal["decoder", "attention", "auto"] = "decoder"
    encoder: Stage = field(default_factory=Stage)
    attention: Stage = field(default_factory=Stage)
    enhancement: Stage = field(default_factory=Stage)
    where: Stage = field(default_factory=Stage)
    what: Stage = field(default_factory=Stage)
    decoder: Stage = field(default_factory=Stage)
    loss: Stage = field(default_factory=Stage)

    def __post_init__(self) -> None:
        self.variant = self.variant.strip().lower()
        require(
            self.variant in VARIANTS,
            f"model.variant: {self.variant!r} is not one of {', '.join(VARIANTS)}",
        )
        require(2 <= self.slots <= 128, "model.slots must be from 2 to 128")
        require(4 <= self.slot_dim <= 4096, "model.slot_dim must be from 4 to 4096")
        require(1 <= self.iterations <= 100, "model.iterations must be from 1 to 100")
        for name in STAGES:
            stage = getattr(self, name)
            require(
                stage.class_path or not stage.init_args,
                f"model.{name}.init_args needs model.{name}.class_path",
            )

    def own_stages(self) -> dict[str, Stage]:
        """The stages that the user replaced, whether or not the variant has them."""
        return {name: stage for name in STAGES if (stage := getattr(self, name)).class_path}


@dataclass
class Recipe:
    """Architecture and loss. The defaults are the `fast` recipe, and may improve.

    No part gets this whole: `parts.py` says which takes which of its options.

    Args:
        standardise: Scale pixels to about ±2, or by the published set's mean and spread.
        encoder: strided (three strided convolutions) or paper (at full resolution).
        width: Channels of the encoder.
        stride: Pixels for each feature along a side, in the strided encoder.
        position_channels: Learned position channels joined to the features.
        feature_dropout: The share of a backbone's channels that the encoder loses in training.
        attention: local (slots with a place in the image), clustered (slots start from clusters),
            paper, release (the authors' code), or plain (Locatello et al.'s).
        heads: Attention heads, except in local and clustered attention.
        join_above: Clusters whose cosine is above this share one slot; 1 to use every slot.
        dropout: Dropout in the slots' MLP, and in the release's WHAT.
        seeding: Start local slots from the most distinct places of the image.
        locality: Starting weight of the penalty on distance from a slot's centre; 0 for none.
        rivalry: Let local slots see how much they duplicate each other.
        first_weights: torch's own, or as the authors' release draws them.
        mlps: The MLPs of α, WHERE and WHAT: plain, or with the release's sizes and LayerNorms.
        binding_width: Hidden size of the MLPs in WHAT.
        where_kernels: Kernel sizes of the blocks that refine the WHERE map.
        where_channels: Hidden channels of those blocks.
        build_on_slots: WHERE and WHAT correct Slot Attention's result and do not replace it.
        alpha: Give every slot this α, in place of its variant's learned α or 1.
        alpha_min: The lowest α that can be learned. It starts near 1.6 and stays under 3.
        alpha_as: Use α as the exponent, or as a plain gain on the normalised signal.
        decoder: An MLP on coordinates (relative to the slot, or broadcast), or paper (convs).
        decoder_width: Hidden size of the MLP decoders.
        pixels: Pixels sampled from each image for the loss; 0 for all.
        edge_share: Share of those samples that goes to edges.
        segment_cost: Weight of the cost of splitting a region among slots.
        blur_cost: Weight of the cost of sharing a pixel among slots.
        cost_ramp: Steps over which both costs grow to full weight.
        teacher_cost: Weight of the cost of grouping patches unlike the backbone's own attention.
        retries: Outside training, rounds of starting a local slot anew where the image is rebuilt
            worst.
        colour_noise: Fit the masks to the pixels by Bayes' rule, with at least this spread; 0
            leaves them as they are painted.
        smoothing: Rounds of smoothing the masks along the image's edges.
    """

    standardise: Literal["generic", "published"] = "generic"
    encoder: str = "strided"
    width: int = 32
    stride: int = 2
    position_channels: int = 0
    attention: str = "local"
    heads: int = 1
    dropout: float = 0.0
    seeding: bool = True
    locality: float = 3.0
    rivalry: bool = True
    first_weights: Literal["torch", "release"] = "torch"
    mlps: Literal["plain", "release"] = "plain"
    binding_width: int = 64
    where_kernels: list[int] = field(default_factory=list)
    where_channels: int = 16
    build_on_slots: bool = True
    alpha: float | None = None
    alpha_min: float = 1.0
    alpha_as: Literal["power", "gain"] = "power"
    decoder: str = "relative"
    decoder_width: int = 64
    pixels: int = 256
    edge_share: float = 0.7
    segment_cost: float = 0.15
    blur_cost: float = 0.1
    cost_ramp: int = 300
    retries: int = 1
    colour_noise: float = 0.05
    smoothing: int = 0
    feature_dropout: float = 0.0
    join_above: float = 0.7
    teacher_cost: float = 0.0

    def __post_init__(self) -> None:
        for name in ("encoder", "attention", "decoder"):
            setattr(self, name, kind := getattr(self, name).strip().lower())
            known = ", ".join(PARTS[name])
            require(kind in PARTS[name], f"experimental.{name}: {kind!r} is not one of {known}")
        for name, value in vars(self).items():
            if isinstance(value, int | float):
                require(0 <= value <= 10**6, f"experimental.{name} must be from 0 to 10^6")
        for name in ("stride", "heads", "binding_width", "decoder_width", "cost_ramp"):
            require(getattr(self, name) >= 1, f"experimental.{name} must be at least 1")
        require(
            self.alpha is None or 0 < self.alpha <= 3,
            "experimental.alpha must be above 0 and at most 3",
        )
        require(0 < self.alpha_min <= 1.5, "experimental.alpha_min must be above 0 and at most 1.5")
        for name in ("dropout", "feature_dropout", "edge_share"):
            require(getattr(self, name) < 1, f"experimental.{name} must be below 1")
        for name, factor in (("width", 8), ("where_channels", 4)):
            value = getattr(self, name)
            require(
                value and not value % factor, f"experimental.{name}: not a multiple of {factor}"
            )
        require(
            all(size > 0 and size % 2 for size in self.where_kernels),
            "experimental.where_kernels must be odd",
        )


def choose_parts(options: ModelOptions, recipe: Recipe) -> dict[str, Stage]:
    """The class and the options of each stage that this model has, the user's or ours."""
    where, what, _ = VARIANTS[options.variant]
    rows = {
        "encoder": ON_PATCHES if options.backbone else PARTS["encoder"][recipe.encoder],
        "attention": PARTS["attention"][recipe.attention],
        **({"enhancement": POWER_LAW} if where or what else {}),
        **({"where": WHERE[recipe.mlps]} if where else {}),
        **({"what": WHAT[recipe.mlps]} if what else {}),
        "decoder": PARTS["decoder"][recipe.decoder],
    }
    units = None if options.backbone else recipe.standardise
    values = vars(recipe) | {"iterations": options.iterations, "standardise": units}
    ours = {
        name: Stage(f"mvba.model.{row.home}", {key: values[key] for key in row.options.split()})
        for name, row in rows.items()
    }
    own = options.own_stages()
    return ours | {name: own[name] for name in own if name in ours or name == "loss"}
