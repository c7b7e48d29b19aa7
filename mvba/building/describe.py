"""Finds the config of a model that was built in Python, so that its checkpoints can be loaded."""

import inspect
import pkgutil
from functools import partial
from typing import Any

import torch
from torch import nn

from datamodules.utils.errors import require
from datamodules.utils.plugins import class_path_of
from mvba.building.build import build_predictor, predictor_of, wrap
from mvba.building.custom import CustomModel
from mvba.building.stages import UserStage
from mvba.config.architectures import ARCHITECTURES, SET_BY_THE_SUITE, class_of, parameters_of
from mvba.config.model_options import OUR_STAGES, STAGES
from mvba.config.options import ARCHITECTURE, INIT_ARGS, Config
from mvba.config.reading import build
from mvba.config.resolving import complete
from mvba.dotted import Settings
from mvba.nn import stages
from mvba.plain import as_yaml_value
from mvba.predictor import Predictor


def described(module: nn.Module, settings: Settings) -> tuple[Config, Predictor]:
    """Returns a config and a predictor for one of our models, a user's module, or a predictor.

    `settings` gives the keys that the module does not settle itself.
    """
    model: Any = module.model if isinstance(module, Predictor) else module
    name = next((name for name in ARCHITECTURES if type(model) is class_of(name)), None)
    if name:
        own = _settings_of_ours(name, model)
    elif isinstance(model, CustomModel):
        own = {ARCHITECTURE: model.spec.class_path, INIT_ARGS: dict(model.spec.init_args)}
        own["data.image_size"] = model.image_size
    else:
        own = {ARCHITECTURE: class_path_of(type(model)), INIT_ARGS: _arguments_of(model)}
        if isinstance(size := own[INIT_ARGS].get("image_size"), int):
            own["data.image_size"] = size

    of_model = ("model.", "postprocess") if isinstance(module, Predictor) else ("model.",)
    others = {k: x for k, x in settings.items() if k == "model.masks" or not k.startswith(of_model)}
    if isinstance(module, Predictor):
        own |= {f"postprocess.{key}": x for key, x in vars(module.postprocess).items()}
        own["model.masks"] = module.masks_from
    config = complete(build(others, own))
    if isinstance(module, Predictor):
        return config, module
    return config, predictor_of(model, config) if name else wrap(model, config)


def can_be_built_again(config: Config, predictor: Predictor) -> bool:
    """Returns whether the config and the weights give a model that does what this one does."""
    if not isinstance(predictor.model, CustomModel):
        return True
    size = predictor.image_size
    images = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    try:
        other = build_predictor(config).to(predictor.device)
        other.load_state_dict(predictor.state_dict())
        expected, found = (vars(x.decompose(images)) for x in (predictor, other))
        tensors = [name for name, part in expected.items() if isinstance(part, torch.Tensor)]
        torch.testing.assert_close([found[x] for x in tensors], [expected[x] for x in tensors])
    except (ValueError, RuntimeError, AssertionError, TypeError):
        return False
    return True


def _settings_of_ours(name: str, model: Any) -> Settings:
    settings: Settings = {ARCHITECTURE: name}
    for argument, value in model.arguments.items():
        if argument in STAGES:
            settings |= _settings_of_stage(argument, value, parameters_of(name)[argument].default)
        elif argument == "backbone":
            settings["model.backbone"] = model.backbone and model.backbone.name
        elif argument != "seed":  # the weights are at hand
            settings[SET_BY_THE_SUITE.get(argument, f"model.{argument}")] = as_yaml_value(value)
    return settings


def _settings_of_stage(name: str, stage: Any, default: Any) -> Settings:
    if stage is default:
        return {}
    kind = stages.class_of(stage)
    init_args = dict(stage.keywords) if isinstance(stage, partial) else {}
    short_names = {pkgutil.resolve_name(path): x for x, path in OUR_STAGES.get(name, {}).items()}
    class_path: str | None = None
    if isinstance(stage, UserStage):
        class_path = stage.spec.class_path
        init_args = dict(stage.spec.init_args)
    elif kind in short_names:
        class_path = short_names[kind]
    elif stages.is_ours(stage):
        # It is the default's class, whose own defaults the model's default may have changed.
        parameters = inspect.signature(kind).parameters
        init_args = {x: parameters[x].default for x in getattr(default, "keywords", {})} | init_args
    else:
        require(isinstance(kind, type), f"{name}: a stage must be a class, or a partial of one")
        class_path = class_path_of(kind)

    require(
        _is_plain(init_args), f"{name}: a checkpoint can keep only plain values as its arguments"
    )
    plain_args = as_yaml_value(init_args)
    return {f"model.{name}.class_path": class_path, f"model.{name}.init_args": plain_args}


def _arguments_of(net: nn.Module) -> dict[str, Any]:
    """Returns the constructor's arguments that a module keeps as `hparams`, or as attributes of
    that name.

    `can_be_built_again` tells whether they are right, and enough.
    """
    kept = vars(net) | dict(getattr(net, "hparams", {})) | getattr(net, "arguments", {})
    names = inspect.signature(type(net)).parameters
    return {
        name: as_yaml_value(kept[name]) for name in names if name in kept and _is_plain(kept[name])
    }


def _is_plain(value: Any) -> bool:
    try:
        as_yaml_value(value)
    except TypeError:
        return False
    return True
