"""The table of models, and how a config becomes one. No other part of the suite names a model.

A new model is one file and one row of `ARCHITECTURES`. This file imports torch only when it
builds, so that options are checked at once.
"""

import pkgutil
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Protocol

from datamodules.options import DataOptions
from datamodules.utils.errors import InputError, require
from mvba.models import mvba_recipe
from mvba.models.mvba_recipe import Recipe
from mvba.models.options import STAGES, ArchitectureOptions, ModelOptions
from mvba.plugins import ComponentSpec, class_name

if TYPE_CHECKING:
    from torch import nn

    from mvba.models.base import SlotModel
    from mvba.nn.frozen import FrozenBackbone
    from mvba.postprocess.refinement import Refinement

DEFAULT_BACKBONE = "facebook/dinov2-small"


@dataclass(frozen=True)
class Architecture:
    """One of our models.

    Args:
        builder: Its class, or a function that returns it, below `mvba.models`.
        keys: The `model` keys that act on it. All but `masks` go to the builder, by their names.
            A model that has the key `backbone` needs one.
        baseline: For a method that needs no training, its name in reports.
        unused_keys: For a model that reads the whole `model` and `experimental` sections in place
            of `keys`, a function that says which of their keys make no difference.
    """

    builder: str
    keys: tuple[str, ...] = ()
    baseline: str | None = None
    unused_keys: Callable[[ModelOptions, Recipe], dict[str, str]] | None = None


_SLOT_KEYS = ("slots", "slot_dim", "iterations", "masks")
_PATCH_KEYS = ("backbone", "slots")
ARCHITECTURES = {
    "mvba": Architecture("mvba_stages:assemble", unused_keys=mvba_recipe.unused_keys),
    "slot_attention": Architecture("slot_attention:SlotAttention", _SLOT_KEYS),
    "dinosaur": Architecture("dinosaur:Dinosaur", ("backbone", *_SLOT_KEYS)),
    "colour_components": Architecture("baselines:ColourComponents", (), "colour components"),
    "colour_regions": Architecture("baselines:ColourRegions", (), "colour regions"),
    "colour_k_means": Architecture("baselines:ColourKMeans", ("slots",), "colour k-means"),
    "feature_k_means": Architecture("baselines:FeatureKMeans", _PATCH_KEYS, "feature k-means"),
    "feature_linkage": Architecture("baselines:FeatureLinkage", _PATCH_KEYS, "feature linkage"),
    "feature_ward": Architecture("baselines:FeatureWard", _PATCH_KEYS, "feature Ward"),
    "attention_linkage": Architecture(
        "baselines:AttentionLinkage", _PATCH_KEYS, "attention linkage"
    ),
    "attention_ward": Architecture("baselines:AttentionWard", _PATCH_KEYS, "attention Ward"),
}


class ModelConfig(Protocol):
    """The parts of a run's config that a model is built from."""

    seed: int
    model: ModelOptions
    data: DataOptions
    experimental: Recipe


def table_name(text: str) -> str | None:
    """The row that some text names, as 'colour k-means' names colour_k_means."""

    def letters(name: str) -> str:
        return re.sub(r"[\s_-]", "", name.lower()).replace("color", "colour")

    return next((name for name in ARCHITECTURES if letters(name) == letters(text)), None)


def _row(options: ModelOptions) -> Architecture | None:
    """None for a class of the user's."""
    return ARCHITECTURES.get(options.architecture.class_path)


def has_variants(options: ModelOptions) -> bool:
    row = _row(options)
    return row is not None and row.unused_keys is not None


def model_name(options: ModelOptions) -> str:
    """A short name for folders and reports: the variant, or else the architecture."""
    return options.variant if has_variants(options) else class_name(options.architecture.class_path)


def check_options(config: ModelConfig) -> None:
    """Refuses a model that cannot be built, and spells the architecture as the table does."""
    architecture = config.model.architecture
    given = architecture.class_path
    architecture.class_path = table_name(given) or given
    require(
        _row(config.model) or "." in given or ":" in given,
        f"model.architecture: {given!r} is not a class, as in mine.py:Net, nor one of "
        f"{', '.join(ARCHITECTURES)}",
    )
    if has_variants(config.model):
        require(
            not architecture.init_args,
            f"model.architecture.init_args: {given} takes none; its settings are under "
            "`model` and `experimental`",
        )
        mvba_recipe.check_sizes(config.model, config.experimental, config.data.image_size)


def unused_model_keys(config: ModelConfig) -> dict[str, str]:
    """Each `model` and `experimental` key that makes no difference to this model, and why."""
    row = _row(config.model)
    if row and row.unused_keys:
        return row.unused_keys(config.model, config.experimental)
    reason = f"model.architecture is {config.model.architecture.class_path}"
    if row is None:
        reason += ", which gets only model.architecture.init_args"
    used = {"architecture", *STAGES, *(row.keys if row else ())}
    keys = [f"model.{field.name}" for field in fields(ModelOptions) if field.name not in used]
    keys += [f"model.{stage}.{part}" for stage in STAGES for part in ("class_path", "init_args")]
    keys += [f"experimental.{field.name}" for field in fields(Recipe)]
    return dict.fromkeys(keys, reason)


def custom_classes(options: ModelOptions) -> list[str]:
    """The classes of the user's that this config names, and that building may import."""
    stages = [str(stage.class_path) for stage in options.custom_stages().values()]
    return stages if _row(options) else [options.architecture.class_path, *stages]


def backbone_name(options: ModelOptions) -> str | None:
    """The frozen backbone that this model runs on, if any."""
    row = _row(options)
    if row and "backbone" in row.keys:
        return options.backbone or DEFAULT_BACKBONE
    return options.backbone if has_variants(options) else None


def refinement_of(config: ModelConfig) -> "Refinement":
    """The recipe's mask refinement. Features have no colours to compare the pixels with."""
    from mvba.postprocess.refinement import Refinement

    recipe = config.experimental
    colour_noise = 0.0 if backbone_name(config.model) else recipe.colour_noise
    return Refinement(colour_noise, recipe.smoothing, recipe.smoothing_size)


def build_model(config: ModelConfig, home: str | None = None) -> "SlotModel":
    """`home` is a further folder in which to look for the user's classes."""
    from mvba.nn.frozen import FrozenBackbone

    name = backbone_name(config.model)
    image_size = config.data.image_size
    backbone = FrozenBackbone(name, image_size) if name else None
    blueprint = Blueprint(
        config.model,
        config.experimental,
        refinement_of(config),
        image_size,
        config.seed,
        backbone,
        home,
        config.data.frames,
    )
    return blueprint.build()


def build_baselines(model: "SlotModel", image_size: int) -> dict[str, Any]:
    """The methods that need no training and that suit `model`, by their names in reports.

    They get its number of slots. Those on colours see the images at `image_size`, and those on
    patches share the model's backbone.
    """
    slots = min(max(model.slot_count, 2), 128)
    baselines = {}
    for name, row in ARCHITECTURES.items():
        needs_backbone = "backbone" in row.keys
        if row.baseline is None or (needs_backbone and not model.backbone):
            continue
        options = ModelOptions(slots=slots, architecture=ArchitectureOptions(name))
        size = model.image_size if needs_backbone else image_size
        method = Blueprint(options, Recipe(), None, size, 0, model.backbone, None).build()
        has_attention = model.has_teacher or model.takes_attention or model.is_guided
        if has_attention or not method.takes_attention:
            baselines[row.baseline] = method
    return baselines


def wrap(net: "nn.Module", config: ModelConfig) -> "SlotModel":
    """Makes a model of a user's module that is built already. `config` names its class."""
    from torch import nn

    from mvba.models.custom import CustomModel

    spec = ComponentSpec("model", config.model.architecture.class_path, nn.Module)
    return CustomModel(net, spec, config.data.image_size, config.model.slots)


@dataclass(frozen=True)
class Blueprint:
    """All that a model is built from. The model keeps it, to be built again with a change."""

    options: ModelOptions
    recipe: Recipe
    refinement: "Refinement | None"
    image_size: int
    seed: int
    backbone: "FrozenBackbone | None"
    home: str | None
    frames: int = 1  # of a training clip

    def build(self) -> "SlotModel":
        from mvba.nn.weights import seeded

        row = _row(self.options)
        with seeded(self.seed, "model"):
            model = self._build_custom() if row is None else self._build_row(row)
        model.built_from = {
            "seed": self.seed,
            "model": asdict(self.options),
            "data": {"image_size": self.image_size},
            "experimental": asdict(self.recipe),
        }
        if row is None:
            return model
        model.title = f"the model {model_name(self.options)}"
        if row.unused_keys or "slots" in row.keys:
            model.rebuild = self.rebuild
        if row.unused_keys or "masks" in row.keys:
            model.masks_from = "attention" if self.options.masks == "attention" else "decoder"
            model.chooses_masks = self.options.masks == "auto"
        return model

    def rebuild(self, slots: int | None = None, **changes: Any) -> "SlotModel":
        options = replace(self.options, slots=slots or self.options.slots)
        return replace(self, options=options, **changes).build()

    def _build_row(self, row: Architecture) -> "SlotModel":
        from torch import nn

        builder = f"mvba.models.{row.builder}"
        model: SlotModel
        if row.unused_keys:
            model = pkgutil.resolve_name(builder)(**vars(self))
            return model
        values = vars(self.options) | {"backbone": self.backbone}
        arguments = {key: values[key] for key in row.keys if key != "masks"}
        init_args = self.options.architecture.init_args
        if repeated := init_args.keys() & arguments.keys():
            key = min(repeated)
            raise InputError(f"model.architecture.init_args.{key}: set it as model.{key}")
        spec = ComponentSpec("model.architecture", builder, nn.Module, init_args)
        model = spec.build(image_size=self.image_size, **arguments)
        return model

    def _build_custom(self) -> "SlotModel":
        from torch import nn

        from mvba.models.custom import CustomModel

        given = self.options.architecture
        spec = ComponentSpec(
            "model.architecture", given.class_path, nn.Module, given.init_args, self.home
        )
        net = spec.build("a constructor that takes model.architecture.init_args alone")
        return CustomModel(net, spec, self.image_size, self.options.slots)
