"""MVBA's settings: its recipe, the layers that a recipe can choose, and which keys act on it.

This file is free of torch, so that options are checked at once.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from datamodules.utils.errors import require
from mvba.models.options import STAGES, VARIANTS, ClassOptions, ModelOptions


class Layer(NamedTuple):
    """One of our own stages. It is built just as a user's is."""

    class_path: str  # below mvba.nn
    options: tuple[str, ...] = ()  # the keys that its constructor takes, besides the stage's sizes


_ATTENTION = ("iterations", "dropout")
_WHERE = ("where_kernels", "where_channels", "build_on_slots")
_WHAT = ("binding_width", "build_on_slots")
_MLP_DECODER = ("decoder_width", "standardise")

CHOICES = {  # by the key of the recipe that chooses among them
    "encoder": {
        "strided": Layer("encoders.StridedEncoder", ("width", "stride", "position_channels")),
        "paper": Layer("encoders.PaperEncoder", ("width", "position_channels")),
    },
    "attention": {
        "local": Layer(
            "local_attention.LocalSlotAttention", (*_ATTENTION, "seeding", "locality", "rivalry")
        ),
        "clustered": Layer(
            "clustered_attention.ClusteredSlotAttention",
            (*_ATTENTION, "join_above", "place_weight", "guide_weight"),
        ),
        "paper": Layer("slot_attention.PaperSlotAttention", (*_ATTENTION, "heads")),
        "plain": Layer("slot_attention.PlainSlotAttention", (*_ATTENTION, "heads")),
        "release": Layer("slot_attention.ReleaseSlotAttention", (*_ATTENTION, "heads")),
    },
    "decoder": {
        "relative": Layer("decoders.RelativeDecoder", _MLP_DECODER),
        "broadcast": Layer("decoders.BroadcastDecoder", _MLP_DECODER),
        "paper": Layer("decoders.ConvDecoder"),
    },
}
_PATCH_ENCODER = Layer("encoders.PatchEncoder", ("width", "position_channels", "feature_dropout"))
_POWER_LAW = Layer("enhancement.PowerLaw")
_BINDING_LAYERS = {  # by `experimental.mlps`
    "plain": {"where": Layer("where.Where", _WHERE), "what": Layer("what.What", _WHAT)},
    "release": {
        "where": Layer("where.ReleaseWhere", _WHERE),
        "what": Layer("what.ReleaseWhat", (*_WHAT, "dropout")),
    },
}


@dataclass
class Recipe:
    """MVBA's architecture and loss. The defaults are the `fast` recipe, and may improve.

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
        place_weight: How much the distance between two patches keeps them out of one cluster.
        guide_weight: How much unlike attention in the backbone does so, outside training.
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
        cost_ramp: Steps over which these costs grow to full weight.
        teacher_cost: Weight of the cost of grouping patches unlike the backbone's own attention.
        retries: Rounds of restarts outside training. A restart begins a local slot anew where the
            image is rebuilt worst.
        colour_noise: Fit the masks to the pixels by Bayes' rule, with at least this spread; 0
            leaves them as the decoder gives them.
        smoothing: Rounds of smoothing the masks along the image's edges.
        smoothing_size: The side, in pixels, at which they are smoothed.
        carry: In a clip, start each frame's slots from those of the frame before.
        contrast_cost: Weight of the cost of a carried slot that is unlike itself a frame later.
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
    carry: bool = False
    place_weight: float = 0.15
    smoothing_size: int = 56
    contrast_cost: float = 0.0
    guide_weight: float = 0.0

    def __post_init__(self) -> None:
        for name, layers in CHOICES.items():
            choice = getattr(self, name).strip().lower()
            known = ", ".join(layers)
            require(choice in layers, f"experimental.{name}: {choice!r} is not one of {known}")
            setattr(self, name, choice)
        for name, value in vars(self).items():
            if isinstance(value, int | float):
                require(0 <= value <= 10**6, f"experimental.{name} must be from 0 to 10^6")
        for name in ("stride", "heads", "binding_width", "decoder_width", "cost_ramp"):
            require(getattr(self, name) >= 1, f"experimental.{name} must be at least 1")
        require(
            self.alpha is None or 0 < self.alpha <= 3,
            "experimental.alpha must be above 0 and at most 3",
        )
        require(
            8 <= self.smoothing_size <= 1024, "experimental.smoothing_size must be from 8 to 1024"
        )
        require(0 < self.alpha_min <= 1.5, "experimental.alpha_min must be above 0 and at most 1.5")
        for name in ("dropout", "feature_dropout", "edge_share"):
            require(getattr(self, name) < 1, f"experimental.{name} must be below 1")
        for name, factor in (("width", 8), ("where_channels", 4)):
            value = getattr(self, name)
            is_multiple = value > 0 and value % factor == 0
            require(is_multiple, f"experimental.{name}: not a multiple of {factor}")
        require(
            all(size > 0 and size % 2 for size in self.where_kernels),
            "experimental.where_kernels must be odd",
        )


def choose_stages(options: ModelOptions, recipe: Recipe) -> dict[str, ClassOptions]:
    """The class and the arguments of each stage that this model has, the user's or ours."""
    layers = {name: CHOICES[name][getattr(recipe, name)] for name in CHOICES}
    if options.backbone:
        layers["encoder"] = _PATCH_ENCODER
    for stream in VARIANTS[options.variant].streams:
        layers["enhancement"] = _POWER_LAW
        layers[stream] = _BINDING_LAYERS[recipe.mlps][stream]

    values = vars(recipe) | {"iterations": options.iterations}
    if options.backbone:
        values["standardise"] = None
    stages = {}
    for name, layer in layers.items():
        init_args = {key: values[key] for key in layer.options}
        stages[name] = ClassOptions(f"mvba.nn.{layer.class_path}", init_args)
    for name, custom in options.custom_stages().items():
        if name in stages or name == "loss":
            stages[name] = custom
    return stages


def can_carry(options: ModelOptions, recipe: Recipe) -> bool:
    """Whether this attention can start from the frame before."""
    return recipe.attention in ("local", "clustered") and "attention" not in options.custom_stages()


def can_be_guided(options: ModelOptions, recipe: Recipe) -> bool:
    """Whether this attention can use the backbone's, which must be on the same grid."""
    is_ours = not options.custom_stages().keys() & {"encoder", "attention"}
    return bool(options.backbone) and recipe.attention == "clustered" and is_ours


def check_sizes(options: ModelOptions, recipe: Recipe, image_size: int) -> None:
    taken = {key for stage in choose_stages(options, recipe).values() for key in stage.init_args}
    require(
        "heads" not in taken or options.slot_dim % recipe.heads == 0,
        f"model.slot_dim must be a multiple of experimental.heads ({recipe.heads})",
    )
    require(
        "stride" not in taken or image_size % recipe.stride == 0,
        f"data.image_size must be a multiple of experimental.stride ({recipe.stride})",
    )


def unused_keys(options: ModelOptions, recipe: Recipe) -> dict[str, str]:
    """Each `model` or `experimental` key that makes no difference to this MVBA, and why."""
    stages = choose_stages(options, recipe)
    missing = [name for name in STAGES if name not in stages and name != "loss"]
    reasons = {name: f"experimental.{name} is {getattr(recipe, name)}" for name in CHOICES}
    if options.backbone:
        reasons["encoder"] = "model.backbone is set"
    reasons |= {name: f"model.{name} is a class of your own" for name in options.custom_stages()}
    reasons |= {name: f"the variant {options.variant} has no {name} stage" for name in missing}

    unused = _unused_by_layers(options, stages, reasons)
    unused |= _unused_in_training(options, recipe)
    unused |= _unused_for_alpha(options, recipe, stages, reasons)
    if recipe.attention != "local" or "attention" in options.custom_stages():
        unused["retries"] = reasons["attention"]
    if not can_carry(options, recipe):
        unused["carry"] = unused["contrast_cost"] = reasons["attention"]
    if not can_be_guided(options, recipe):
        unused.setdefault("guide_weight", "it needs model.backbone, and our own encoder")
    if not recipe.smoothing:
        unused["smoothing_size"] = "experimental.smoothing is 0"
    if not recipe.where_kernels:
        unused.setdefault("where_channels", "experimental.where_kernels is empty")

    keys = {}
    for name, reason in unused.items():
        section = "experimental" if name in vars(recipe) else "model"
        keys[f"{section}.{name}"] = reason
    for name in missing:
        keys[f"model.{name}.class_path"] = keys[f"model.{name}.init_args"] = reasons[name]
    return keys


def _unused_by_layers(
    options: ModelOptions, stages: dict[str, ClassOptions], reasons: dict[str, str]
) -> dict[str, str]:
    """The options that some layer could take, and that none of the chosen layers does."""
    custom = options.custom_stages()
    taken = {key for name in stages.keys() - custom.keys() for key in stages[name].init_args}
    taken.add("standardise")  # the model's inputs are in these units too
    if VARIANTS[options.variant].streams == ["what"]:
        taken.add("build_on_slots")  # it decides which maps WHAT gets
    offered = [(name, layer) for name in CHOICES for layer in CHOICES[name].values()]
    offered += [("encoder", _PATCH_ENCODER)]
    offered += [(name, _BINDING_LAYERS["plain"][name]) for name in ("what", "where")]
    unused: dict[str, str] = {}
    for name, layer in offered:
        unused |= {key: reasons[name] for key in layer.options if key not in taken}
    return unused | {name: reasons[name] for name in CHOICES if name in custom}


def _unused_in_training(options: ModelOptions, recipe: Recipe) -> dict[str, str]:
    if options.backbone:
        unused = dict.fromkeys(("encoder", "standardise", "colour_noise"), "model.backbone is set")
    else:
        unused = dict.fromkeys(("feature_dropout", "teacher_cost"), "model.backbone is not set")
    if not recipe.pixels:
        unused["edge_share"] = "experimental.pixels is 0"
    if not recipe.carry:
        unused["contrast_cost"] = "experimental.carry is false"
    if not (recipe.segment_cost or recipe.blur_cost or recipe.contrast_cost):
        unused["cost_ramp"] = "both costs are 0"
    return unused


def _unused_for_alpha(
    options: ModelOptions, recipe: Recipe, stages: dict[str, ClassOptions], reasons: dict[str, str]
) -> dict[str, str]:
    if "enhancement" not in stages:
        return dict.fromkeys(("alpha", "alpha_min", "alpha_as", "mlps"), reasons["enhancement"])
    variant = VARIANTS[options.variant]
    if variant.learned_alpha and recipe.alpha is None:
        return {}
    unused = {"alpha_min": "α is not learned"}
    if recipe.alpha in (None, 1):
        unused["alpha_as"] = "α is 1"
    if all(stream in options.custom_stages() for stream in variant.streams):
        unused["mlps"] = "α is not learned, and WHERE and WHAT are your own"
    return unused
