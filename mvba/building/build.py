"""Builds the model that a config describes, in the `Predictor` that runs it."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import nn

from datamodules.utils.errors import InputError, first_line, require
from datamodules.utils.own_files import imported_files
from datamodules.utils.plugins import ComponentSpec, file_digest
from mvba.building.custom import CustomModel, wrapped
from mvba.building.stages import FORMS, UserStage, on_trial, run_trial_batch
from mvba.config.architectures import (
    ARCHITECTURES,
    class_of,
    is_ours,
    model_name,
    our_stage,
    parameters_of,
)
from mvba.config.model_options import COMMON_KEYS, ModelOptions
from mvba.config.options import Config
from mvba.models.base import SlotModel
from mvba.nn import stages as our_stages
from mvba.nn.frozen import FrozenBackbone
from mvba.nn.weights import seeded
from mvba.predictor import Predictor, attention_maps

_USUAL_SLOTS = 5  # for the baselines, beside a model that gives labels


def build_predictor(config: Config, home: str | None = None) -> Predictor:
    """Builds an untrained model. `home` is a further folder in which to look for user's classes."""
    if not is_ours(config.model):
        return predictor_of(_build_custom(config, home), config)

    arguments = _arguments(config, home)
    user_stages = [x for x in arguments.values() if isinstance(x, UserStage)]
    name = config.model.architecture.class_path
    try:
        with on_trial(user_stages), seeded(config.seed, "model"):
            model = class_of(name)(**arguments)
            if user_stages:
                run_trial_batch(model)
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:  # torch's, for sizes that do not fit
        raise InputError(f"model: {name} cannot be built ({first_line(error)})") from error
    return predictor_of(model, config, home)


def wrap(net: nn.Module, config: Config) -> Predictor:
    """Makes a predictor of a user's module that is built already. `config` names its class."""
    return predictor_of(_build_custom(config, None, net), config)


def predictor_of(model: SlotModel, config: Config, home: str | None = None) -> Predictor:
    """Wraps a model that is as `config` describes it."""
    options = config.model
    title = f"the model {model_name(options)}"
    custom_classes = {
        FORMS[name].attribute: _spec(options, name, home)
        for name, stage in options.stages().items()
        if stage.is_custom
    }
    if isinstance(model, CustomModel):
        title = model.spec.title
        custom_classes = {"net": model.spec}

    code = {spec.title: spec.digest for spec in custom_classes.values()}
    code |= {name: file_digest(x) for name, x in imported_files(custom_classes.values()).items()}
    predictor = Predictor(
        model,
        config.postprocess,
        title=title,
        seed=config.seed,
        custom_classes=custom_classes,
        code=code,
    )
    if options.masks == "attention" and gives_attention(predictor):
        return predictor.changed(masks_from="attention")
    return predictor


def gives_attention(predictor: Predictor) -> bool:
    """Returns whether the model gives maps that can stand in for its masks."""
    size = predictor.image_size
    with seeded(0, "trial"), predictor.inference():
        image = torch.rand(1, 3, size, size).to(predictor.device)
        return attention_maps(predictor.model(image)) is not None


def build_baselines(model: SlotModel, image_size: int) -> dict[str, Any]:
    """Returns the methods that need no training and that suit `model`, by their names in reports.

    They get its number of slots. Those on colours see the images at `image_size`, and those on
    patches share the model's backbone.
    """
    slots = min(max(model.slot_count, 2), 128)
    backbone = model.backbone
    baselines = {}
    for name, row in ARCHITECTURES.items():
        if row.baseline is None:
            continue

        kind = class_of(name)
        arguments = {"slots": slots} if "slots" in parameters_of(name) else {}
        if "backbone" not in parameters_of(name):
            baselines[row.baseline] = kind(image_size, **arguments)
        elif backbone and (backbone.has_attention or kind.reads == "patches"):
            baselines[row.baseline] = kind(model.image_size, backbone, **arguments)
    return baselines


def _arguments(config: Config, home: str | None) -> dict[str, Any]:
    """Returns the arguments of the constructor of one of our models."""
    options = config.model
    offered = {key: getattr(options, key) for key in COMMON_KEYS if getattr(options, key)}
    offered |= {"image_size": config.data.image_size, "frames": config.data.frames}
    offered |= {"seed": config.seed, **options.arguments}
    offered |= {name: _stage(options, name, home) for name in options.stages()}
    if options.backbone:  # opened here, so that loading it draws none of the model's random numbers
        offered["backbone"] = FrozenBackbone(options.backbone, config.data.image_size)
    parameters = parameters_of(options.architecture.class_path)
    return {key: value for key, value in offered.items() if key in parameters}


def _stage(options: ModelOptions, name: str, home: str | None) -> our_stages.Stage:
    stage = our_stage(options, name)
    if stage is None:
        return UserStage(_spec(options, name, home), FORMS[name])

    kind = our_stages.class_of(stage)
    init_args = getattr(options, name).init_args
    for argument in init_args:
        is_known = argument in inspect.signature(kind).parameters
        require(is_known, f"model.{name}.init_args: {kind.__name__} has no argument {argument}")
    spec = ComponentSpec(
        f"model.{name}", f"{kind.__module__}:{kind.__name__}", nn.Module, init_args
    )
    return partial(stage, **spec.typed_init_args())


def _spec(options: ModelOptions, name: str, home: str | None) -> ComponentSpec:
    chosen = getattr(options, name)
    return ComponentSpec(f"model.{name}", chosen.class_path, nn.Module, chosen.init_args, home)


def _build_custom(config: Config, home: str | None, net: nn.Module | None = None) -> CustomModel:
    spec = _spec(config.model, "architecture", home)
    slots = config.model.slots or _USUAL_SLOTS
    with seeded(config.seed, "model"):
        return wrapped(spec, config.data.image_size, slots, config.data.frames, net)
