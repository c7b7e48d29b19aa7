"""The table of our models. No other part of the suite names one.

A new model is one file and one row of `ARCHITECTURES`. Its constructor is its config: the key
`model.NAME` is its argument NAME. This file imports torch only when it needs a model's class.
"""

import inspect
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import PurePath
from typing import Any

from datamodules.utils.errors import InputError, require
from datamodules.utils.plugins import class_name
from mvba.config.model_options import COMMON_KEYS, OUR_STAGES, STAGES, ClassOptions, ModelOptions
from mvba.migrate.names import RENAMED_ARCHITECTURES

SET_BY_THE_SUITE = {"image_size": "data.image_size", "frames": "data.frames", "seed": "seed"}
"""The arguments of a model whose keys lie outside the section `model`."""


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
    "slot_attention": Architecture("slot_attention:SlotAttentionAutoencoder"),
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


# Names.


def table_name(text: str) -> str | None:
    """Returns the row that some text names, as 'colour k-means' names colour_k_means."""

    def letters(name: str) -> str:
        return re.sub(r"[\s_-]", "", name.lower()).replace("color", "colour")

    return next((name for name in ARCHITECTURES if letters(name) == letters(text)), None)


def is_ours(options: ModelOptions) -> bool:
    """Says whether the options name a shipped model."""
    return options.architecture.class_path in ARCHITECTURES


def check_architecture(options: ModelOptions) -> None:
    """Raises if the config names no model, or gives it arguments under the wrong key."""
    given = options.architecture.class_path
    if not (is_ours(options) or "." in given or ":" in given):
        problem = (
            f"{given!r} is not a class, as in mine.py:Net, nor one of {', '.join(ARCHITECTURES)}"
        )
        renamed = RENAMED_ARCHITECTURES.get(given.lower())
        advice = f"; did you mean {renamed}?" if renamed else ""
        raise InputError(f"model.architecture: {problem}{advice}")

    for name in options.architecture.init_args if is_ours(options) else ():
        key = SET_BY_THE_SUITE.get(name, f"model.{name}")
        raise InputError(
            f"model.architecture.init_args.{name} is for a class of your own; did you mean {key}?"
        )
    for name in () if is_ours(options) else options.arguments:
        raise InputError(
            f"model.{name} is for our models; did you mean model.architecture.init_args.{name}?"
        )


def model_name(options: ModelOptions) -> str:
    """Returns a short name for folders and reports: the variant, or else the architecture.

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
    """Returns the classes of the user's that this config names, and that building may import."""
    stages = [str(stage.class_path) for stage in options.stages().values() if stage.is_custom]
    return stages if is_ours(options) else [options.architecture.class_path, *stages]


# A constructor as a config.


def class_of(name: str) -> Any:
    """Imports the class of a shipped model by its name."""
    return pkgutil.resolve_name(f"mvba.models.{ARCHITECTURES[name].class_path}")


@cache
def parameters_of(name: str) -> Mapping[str, inspect.Parameter]:
    """Returns the parameters of one of our models.

    A class of the user's gets only its `init_args`.
    """
    return inspect.signature(class_of(name)).parameters if name in ARCHITECTURES else {}


def takes(options: ModelOptions, argument: str) -> bool:
    """Says whether the chosen model's constructor has this argument."""
    return argument in parameters_of(options.architecture.class_path)


def argument_names(name: str) -> list[str]:
    """Returns the arguments that are particular to one of our models."""
    others = {*SET_BY_THE_SUITE, *COMMON_KEYS, *STAGES}
    return [argument for argument in parameters_of(name) if argument not in others]


@cache
def argument_types() -> dict[str, Any]:
    """Returns the type of each key `model.NAME` that is particular to some of our models."""
    return {
        f"model.{argument}": parameters_of(name)[argument].annotation
        for name in ARCHITECTURES
        for argument in argument_names(name)
    }


def completed(options: ModelOptions) -> ModelOptions:
    """Writes out the constructor's defaults, and clears the keys that it does not take.

    So a stored config says what is true of its model, and no later default can change that.
    """
    name = options.architecture.class_path
    parameters = parameters_of(name)
    changes: dict[str, Any] = {}
    for key in COMMON_KEYS:
        if key not in parameters:
            changes[key] = None
        elif getattr(options, key) is None:
            changes[key] = parameters[key].default

    own_stages = []
    if "variant" in parameters:
        own_stages = class_of(name).stage_names(options.variant or changes["variant"])
    changes |= {stage: ClassOptions() for stage in options.stages() if stage not in own_stages}
    if is_ours(options):
        changes["arguments"] = _completed_arguments(name, options.arguments)
    else:
        changes["slots"] = options.slots  # the baselines may get it
    return replace(options, **changes)


def _completed_arguments(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    known = argument_names(name)
    for key, value in given.items():
        others = f", only {', '.join(known)}" if known else ""
        require(key in known, f"model.{key}: the model {name} takes no such argument{others}")
        if isinstance(value, int | float):
            lowest = 1 if key.endswith(("width", "_size")) else 0
            require(lowest <= value <= 10**6, f"model.{key} must be from {lowest} to 10^6")

    if ARCHITECTURES[name].baseline:  # an evaluation tunes the settings that are not given
        return dict(given)
    return {key: given.get(key, parameters_of(name)[key].default) for key in known}


# Stages.


def our_stage(options: ModelOptions, name: str) -> Any:
    """Returns the stage of ours that a short name chooses, or else the model's default one.

    It returns None for a class of the user's, and where the model has no default.
    """
    chosen: ClassOptions = getattr(options, name)
    if chosen.is_custom or not takes(options, name):
        return None
    if chosen.class_path:
        return pkgutil.resolve_name(OUR_STAGES[name][chosen.class_path])
    default = parameters_of(options.architecture.class_path)[name].default
    if default is None and name == "encoder":
        return class_of(options.architecture.class_path).default_encoder(bool(options.backbone))
    return default


def refuse_second_spelling(options: ModelOptions, name: str, argument: str) -> None:
    """Raises if the model itself gives this argument to the stage `name`."""
    stage = our_stage(options, name)
    kind = stage.func if isinstance(stage, partial) else stage
    is_shared = kind and takes(options, argument) and argument in inspect.signature(kind).parameters
    if is_shared or (takes(options, name) and argument in STAGES[name]):
        key = f"model.{argument}" if takes(options, argument) else None
        key = SET_BY_THE_SUITE["image_size"] if argument == "side" else key
        advice = f"; did you mean {key}?" if key else ""
        raise InputError(f"model.{name}.init_args.{argument}: the model sets this itself{advice}")
