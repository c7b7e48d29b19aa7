"""The `model` section of the config. It is free of torch, so that options are checked at once."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from datamodules.utils.errors import require

DEFAULT_ARCHITECTURE = "fast"

COMMON_KEYS = ("variant", "slots", "slot_dim", "iterations", "backbone")
"""The arguments that several models share, and that stay when a config names another model."""

STAGES = {
    "encoder": ("channels", "side"),
    "attention": ("feature_dim", "slot_dim", "slots"),
    "exponent": ("slot_dim",),
    "enhancement": (),
    "where": ("feature_dim", "slot_dim"),
    "what": ("feature_dim", "slot_dim"),
    "decoder": ("slot_dim", "channels", "side"),
    "loss": (),
}
"""Each stage that can be replaced, with the sizes that the model gives its constructor."""

OUR_STAGES = {
    "encoder": {
        "strided": "mvba.nn.encoders:StridedEncoder",
        "paper": "mvba.models.mvba:Encoder",
    },
    "attention": {
        "local": "mvba.nn.local_attention:LocalSlotAttention",
        "clustered": "mvba.nn.clustered_attention:ClusteredSlotAttention",
        "paper": "mvba.models.mvba:SlotAttention",
        "plain": "mvba.models.plain_attention:PlainSlotAttention",
    },
    "decoder": {
        "relative": "mvba.nn.decoders:RelativeDecoder",
        "broadcast": "mvba.nn.decoders:BroadcastDecoder",
        "paper": "mvba.models.mvba:Decoder",
    },
}
"""The stages that a short name stands for, as in `--model.attention plain`."""


@dataclass
class ClassOptions:
    """Another class for one stage, or other arguments for the usual class.

    Args:
        class_path: A class of your own, as `module.Class` or `path/file.py:Class`; or the short
            name of one of ours.
        init_args: Further arguments of its constructor.
    """

    class_path: str | None = None
    init_args: dict[str, Any] = field(default_factory=dict)

    @property
    def is_custom(self) -> bool:
        return self.class_path is not None and not self.class_path.isidentifier()


@dataclass
class ArchitectureOptions:
    """The kind of model.

    Args:
        class_path: fast, paper, photos, slot_attention, dinosaur, synchrony or a baseline's name;
            or your class, as `module.Class` or `file.py:Class`.
        init_args: Arguments of the constructor of a class of your own.
    """

    class_path: str = DEFAULT_ARCHITECTURE
    init_args: dict[str, Any] = field(default_factory=dict)


@dataclass
class ModelOptions:
    """The model. A key that is null has the value that the model's constructor gives it.

    Args:
        variant: baseline, spatial_fixed, feature_fixed, full_fixed, spatial, feature or full.
        slots: Number of slots: the most objects in a scene, plus one for the background.
        slot_dim: Size of a slot.
        iterations: Rounds of Slot Attention.
        backbone: Reconstruct this frozen backbone's patch features, not pixels.
        masks: Where the masks come from; auto takes what scored better at the last validation.
        arguments: The other arguments of one of our models. Each has the key `model.NAME`.
    """

    variant: str | None = None
    slots: int | None = None
    slot_dim: int | None = None
    iterations: int | None = None
    backbone: str | None = None
    masks: Literal["decoder", "attention", "auto"] = "decoder"
    architecture: ArchitectureOptions = field(default_factory=ArchitectureOptions)
    encoder: ClassOptions = field(default_factory=ClassOptions)
    attention: ClassOptions = field(default_factory=ClassOptions)
    exponent: ClassOptions = field(default_factory=ClassOptions)
    enhancement: ClassOptions = field(default_factory=ClassOptions)
    where: ClassOptions = field(default_factory=ClassOptions)
    what: ClassOptions = field(default_factory=ClassOptions)
    decoder: ClassOptions = field(default_factory=ClassOptions)
    loss: ClassOptions = field(default_factory=ClassOptions)
    arguments: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.variant:
            self.variant = self.variant.strip().lower()

        limits = {"slots": (2, 128), "slot_dim": (4, 4096), "iterations": (1, 100)}
        for name, (low, high) in limits.items():
            value = getattr(self, name)
            is_inside = value is None or low <= value <= high
            require(is_inside, f"model.{name} must be from {low} to {high}")

        require(
            self.loss.class_path or not self.loss.init_args,
            "model.loss.init_args needs model.loss.class_path",
        )
        for name, stage in self.stages().items():
            ours = OUR_STAGES.get(name, {})
            others = f", nor one of {', '.join(ours)}" if ours else ""
            require(
                stage.is_custom or stage.class_path in (None, *ours),
                f"model.{name}: {stage.class_path!r} is not a class, as in mine.py:Stage{others}",
            )

    def stages(self) -> dict[str, ClassOptions]:
        """Returns the stages of which the config says something,
        whether or not the model has them.
        """
        stages = {name: getattr(self, name) for name in STAGES}
        return {name: stage for name, stage in stages.items() if stage != ClassOptions()}


_FIXED_KEYS = {own.name for own in fields(ModelOptions)} - {"arguments"}


def is_model_argument(key: str) -> bool:
    """Returns whether a key is like `model.width`, which belongs to one kind of model."""
    section, _, name = key.partition(".")
    return section == "model" and name.isidentifier() and name not in _FIXED_KEYS
