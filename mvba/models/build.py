"""The table of models, and how a config becomes one. No other part of the suite names a model.

A new model is one file and one row of `ARCHITECTURES`. Its constructor is its config: the keys of
`model` go to the arguments of the same name, and `init_args` to the others. This file imports
torch only when it needs a model's class.
"""

import inspect
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Protocol

from jsonargparse import ArgumentError, ArgumentParser

from datamodules.options import DataOptions
from datamodules.utils.errors import InputError, require
from datamodules.utils.plugins import ComponentSpec, class_name
from mvba.models.options import COMMON_KEYS, ArchitectureOptions, ClassOptions, ModelOptions
from mvba.postprocess.options import PostprocessOptions

if TYPE_CHECKING:
    from torch import nn

    from mvba.models.base import SlotModel
    from mvba.nn.frozen import FrozenBackbone

DEFAULT_BACKBONE = "facebook/dinov2-small"

_FROM_THE_SUITE = ("image_size", "frames", "stages")  # arguments that no key of `model` sets
_USUAL_SLOTS = 5  # for the baselines, beside a model that gives labels


@dataclass(frozen=True)
class Architecture:
    """One of our models.

    Args:
        class_path: Its class, below `mvba.models`.
        baseline: For a method that needs no training, its name in reports.
    """

    class_path: str
    baseline: str | None = None


ARCHITECTURES = {
    "fast": Architecture("fast:Fast"),
    "paper": Architecture("mvba:MVBA"),
    "photos": Architecture("photos:Photos"),
    "slot_attention": Architecture("slot_attention:SlotAttention"),
    "dinosaur": Architecture("dinosaur:Dinosaur"),
    "synchrony": Architecture("synchrony:ComplexAutoEncoder"),
    "colour_components": Architecture("baselines:ColourComponents", "colour components"),
    "colour_regions": Architecture("baselines:ColourRegions", "colour regions"),
    "colour_k_means": Architecture("baselines:ColourKMeans", "colour k-means"),
    "feature_k_means": Architecture("baselines:FeatureKMeans", "feature k-means"),
    "feature_linkage": Architecture("baselines:FeatureLinkage", "feature linkage"),
    "feature_ward": Architecture("baselines:FeatureWard", "feature Ward"),
    "attention_linkage": Architecture("baselines:AttentionLinkage", "attention linkage"),
    "attention_ward": Architecture("baselines:AttentionWard", "attention Ward"),
}


class ModelConfig(Protocol):
    """The parts of a run's config that a model is built from."""

    seed: int
    model: ModelOptions
    data: DataOptions
    postprocess: PostprocessOptions


# Names.


def table_name(text: str) -> str | None:
    """The row that some text names, as 'colour k-means' names colour_k_means."""

    def letters(name: str) -> str:
        return re.sub(r"[\s_-]", "", name.lower()).replace("color", "colour")

    if letters(text) == "mvba":
        return ArchitectureOptions.class_path
    return next((name for name in ARCHITECTURES if letters(name) == letters(text)), None)


def is_ours(options: ModelOptions) -> bool:
    return options.architecture.class_path in ARCHITECTURES


def check_architecture(options: ModelOptions) -> None:
    given = options.architecture.class_path
    require(
        is_ours(options) or "." in given or ":" in given,
        f"model.architecture: {given!r} is not a class, as in mine.py:Net, nor one of "
        f"{', '.join(ARCHITECTURES)}",
    )


def model_name(options: ModelOptions) -> str:
    """A short name for folders and reports: the variant, or else the architecture.

    A user's class is named with its file, as in mine.Net, since many classes are called Net.
    """
    class_path = options.architecture.class_path
    if options.variant or is_ours(options):
        return options.variant or class_path
    name = class_name(class_path)
    source = class_path.removesuffix(name)[:-1].partition(":")[0]
    file = PurePath(source).stem if source.endswith(".py") else source.rpartition(".")[2]
    return name if file == "__main__" else f"{file}.{name}"


def custom_classes(options: ModelOptions) -> list[str]:
    """The classes of the user's that this config names, and that building may import."""
    stages = [str(stage.class_path) for stage in options.stages().values() if stage.is_custom]
    return stages if is_ours(options) else [options.architecture.class_path, *stages]


def custom_attributes(options: ModelOptions) -> set[str]:
    """The attributes of the model that hold a stage of the user's."""
    from mvba.models.stages import FORMS

    return {FORMS[name].attribute for name, stage in options.stages().items() if stage.is_custom}


# A constructor as a config.


def _class_of(name: str) -> Any:
    return pkgutil.resolve_name(f"mvba.models.{ARCHITECTURES[name].class_path}")


@cache
def _parameters(name: str) -> Mapping[str, inspect.Parameter]:
    """The arguments of one of our models. A class of the user's gets only its `init_args`."""
    return inspect.signature(_class_of(name)).parameters if name in ARCHITECTURES else {}


def takes(options: ModelOptions, argument: str) -> bool:
    return argument in _parameters(options.architecture.class_path)


@cache
def argument_parser(name: str) -> ArgumentParser:
    """Parses the `init_args` of one of our models."""
    parser = ArgumentParser(exit_on_error=False, add_help=False)
    parser.add_class_arguments(_class_of(name), skip={*_FROM_THE_SUITE, *COMMON_KEYS})
    return parser


def argument_names(name: str) -> list[str]:
    """The `experimental` keys of a model."""
    return list(argument_parser(name).get_defaults().keys()) if name in ARCHITECTURES else []


def completed(options: ModelOptions) -> ModelOptions:
    """Writes out the constructor's defaults, and clears the keys that it does not take.

    So a stored config says what is true of its model, and no later default can change that.
    """
    name = options.architecture.class_path
    parameters = _parameters(name)
    changes: dict[str, Any] = {}
    for key in COMMON_KEYS:
        if key not in parameters:
            changes[key] = None
        elif getattr(options, key) is None:
            is_needed = parameters[key].default is inspect.Parameter.empty  # only a backbone is
            changes[key] = DEFAULT_BACKBONE if is_needed else parameters[key].default

    own_stages = []
    if "stages" in parameters:
        own_stages = _class_of(name).stage_names(options.variant or changes["variant"])
    changes |= {stage: ClassOptions() for stage in options.stages() if stage not in own_stages}
    if is_ours(options):
        changes["architecture"] = ArchitectureOptions(name, _arguments(options.architecture))
    else:
        changes["slots"] = options.slots  # the baselines may get it
    return replace(options, **changes)


def _arguments(architecture: ArchitectureOptions) -> dict[str, Any]:
    name = architecture.class_path
    parser = argument_parser(name)
    known = argument_names(name)
    for key in architecture.init_args:
        require(key not in COMMON_KEYS, f"experimental.{key}: set it as model.{key}")
        require(
            key in known,
            f"experimental.{key}: the model {name} takes no such argument, only "
            f"{', '.join(known) or 'the keys of `model`'}",
        )

    # A baseline's settings are left open, since an evaluation tunes those that are not given.
    with_defaults = ARCHITECTURES[name].baseline is None
    try:
        arguments = parser.parse_object(architecture.init_args, defaults=with_defaults).as_dict()
    except ArgumentError as error:
        problem = " ".join(str(error).split())[:200]
        raise InputError(f"experimental: a bad argument of the model {name} ({problem})") from error

    for key, value in arguments.items():
        if isinstance(value, int | float):
            lowest = 1 if key.endswith(("width", "_size")) else 0
            require(lowest <= value <= 10**6, f"experimental.{key} must be from {lowest} to 10^6")
    return dict(arguments)


# Building.


def build_model(config: ModelConfig, home: str | None = None) -> "SlotModel":
    """`home` is a further folder in which to look for the user's classes."""
    from mvba.nn.frozen import FrozenBackbone

    options = completed(config.model)
    image_size = config.data.image_size
    backbone = FrozenBackbone(options.backbone, image_size) if options.backbone else None
    blueprint = Blueprint(
        options, image_size, config.data.frames, config.postprocess, config.seed, backbone, home
    )
    return blueprint.build()


def wrap(net: "nn.Module", config: ModelConfig) -> "SlotModel":
    """Makes a model of a user's module that is built already. `config` names its class."""
    data = config.data
    return Blueprint(config.model, data.image_size, data.frames, config.postprocess).build(net)


def build_baselines(model: "SlotModel", image_size: int) -> dict[str, Any]:
    """The methods that need no training and that suit `model`, by their names in reports.

    They get its number of slots. Those on colours see the images at `image_size`, and those on
    patches share the model's backbone.
    """
    slots = min(max(model.slot_count, 2), 128)
    backbone = model.backbone
    baselines = {}
    for name, row in ARCHITECTURES.items():
        if row.baseline is None:
            continue

        options = ModelOptions(slots=slots, architecture=ArchitectureOptions(name))
        if not takes(options, "backbone"):
            baselines[row.baseline] = Blueprint(options, image_size).build()
        elif backbone and (backbone.has_attention or _class_of(name).reads == "image"):
            baselines[row.baseline] = Blueprint(
                options, model.image_size, backbone=backbone
            ).build()
    return baselines


@dataclass(frozen=True)
class Blueprint:
    """All that a model is built from. The model keeps it, to be built again with a change."""

    options: ModelOptions
    image_size: int
    frames: int = 1  # of a training clip
    postprocess: PostprocessOptions = field(default_factory=PostprocessOptions)
    seed: int = 0
    backbone: "FrozenBackbone | None" = None
    home: str | None = None

    def takes(self, argument: str) -> bool:
        return takes(self.options, argument)

    def changed(self, **options: Any) -> "Blueprint":
        return replace(self, options=replace(self.options, **options))

    def sections(self) -> dict[str, Any]:
        """The part of a config that it stands for."""
        return {
            "seed": self.seed,
            "model": asdict(self.options),
            "data": {"image_size": self.image_size},
            "postprocess": asdict(self.postprocess),
        }

    def build(self, net: "nn.Module | None" = None) -> "SlotModel":
        """`net` is the user's module, if it is built already."""
        from mvba.nn.weights import seeded

        with seeded(self.seed, "model"):
            model = self._build_ours() if is_ours(self.options) else self._build_custom(net)

        model.blueprint = self
        if self.options.masks != "decoder" and model.has_attention:
            model.chooses_masks = self.options.masks == "auto"
            model.masks_from = "decoder" if model.chooses_masks else "attention"
        model.use_postprocess(self.postprocess)
        return model

    def _build_ours(self) -> "SlotModel":
        from torch import nn

        from mvba.models.stages import Stages

        name = self.options.architecture.class_path
        stages = Stages(self.seed, self.options.stages(), self.home)
        offered = {key: getattr(self.options, key) for key in COMMON_KEYS}
        offered |= {"image_size": self.image_size, "frames": self.frames}
        offered |= {"backbone": self.backbone, "stages": stages}
        arguments = {key: value for key, value in offered.items() if self.takes(key)}

        class_path = f"mvba.models.{ARCHITECTURES[name].class_path}"
        init_args = self.options.architecture.init_args
        spec = ComponentSpec("model.architecture", class_path, nn.Module, init_args)
        model: SlotModel = spec.build(**arguments)
        model.title = f"the model {model_name(self.options)}"
        return model

    def _build_custom(self, net: "nn.Module | None") -> "SlotModel":
        from torch import nn

        from mvba.models.custom import CustomModel

        given = self.options.architecture
        spec = ComponentSpec(
            "model.architecture", given.class_path, nn.Module, given.init_args, self.home
        )
        if net is None:
            net = spec.build("a constructor that takes model.architecture.init_args alone")
        slots = self.options.slots or _USUAL_SLOTS
        return CustomModel(net, spec, self.image_size, slots, self.frames)
