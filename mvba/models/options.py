"""The `model` section of the config. It is free of torch, so that options are checked at once."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from datamodules.utils.errors import require

DEFAULT_ARCHITECTURE = "mvba"
STAGES = ("encoder", "attention", "enhancement", "where", "what", "decoder", "loss")


class Variant(NamedTuple):
    """One of the seven models of the MVBA paper's ablation."""

    where: bool
    what: bool
    learned_alpha: bool

    @property
    def streams(self) -> list[str]:
        return [name for name in ("where", "what") if getattr(self, name)]


VARIANTS = {
    "baseline": Variant(where=False, what=False, learned_alpha=False),
    "spatial_fixed": Variant(where=True, what=False, learned_alpha=False),
    "feature_fixed": Variant(where=False, what=True, learned_alpha=False),
    "full_fixed": Variant(where=True, what=True, learned_alpha=False),
    "spatial": Variant(where=True, what=False, learned_alpha=True),
    "feature": Variant(where=False, what=True, learned_alpha=True),
    "full": Variant(where=True, what=True, learned_alpha=True),
}


@dataclass
class ClassOptions:
    """A class of your own.

    Args:
        class_path: `module.Class`, importable from the working folder, or `path/file.py:Class`.
        init_args: Further arguments of its constructor.
    """

    class_path: str | None = None
    init_args: dict[str, Any] = field(default_factory=dict)


@dataclass
class ArchitectureOptions:
    """The kind of model.

    Args:
        class_path: mvba, slot_attention, dinosaur or a baseline's name; or a class of your own, as
            `module.Class` or `path/file.py:Class`.
        init_args: Arguments of its constructor.
    """

    class_path: str = DEFAULT_ARCHITECTURE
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
    architecture: ArchitectureOptions = field(default_factory=ArchitectureOptions)
    encoder: ClassOptions = field(default_factory=ClassOptions)
    attention: ClassOptions = field(default_factory=ClassOptions)
    enhancement: ClassOptions = field(default_factory=ClassOptions)
    where: ClassOptions = field(default_factory=ClassOptions)
    what: ClassOptions = field(default_factory=ClassOptions)
    decoder: ClassOptions = field(default_factory=ClassOptions)
    loss: ClassOptions = field(default_factory=ClassOptions)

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

    def custom_stages(self) -> dict[str, ClassOptions]:
        """The stages that the user replaced, whether or not the model has them."""
        stages = {name: getattr(self, name) for name in STAGES}
        return {name: stage for name, stage in stages.items() if stage.class_path}
