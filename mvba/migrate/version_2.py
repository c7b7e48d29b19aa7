"""Turns a config of format version 2 into one of version 3.

In version 2, an argument of one of our models was one of `model.architecture.init_args`, or for
short `experimental.NAME`. A stage's `init_args` could override it. Now it is `model.NAME` alone.
"""

import re
from collections.abc import Mapping
from typing import Any

from mvba.dotted import Settings, flatten
from mvba.migrate.axes import VARIANTS, axes_as_arms
from mvba.migrate.names import RENAMED_ARCHITECTURES, RENAMED_CONFIGS

_ARCHITECTURE = "model.architecture.class_path"
_INIT_ARGS = "model.architecture.init_args"

# For each model and stage, the arguments that the model gave to that stage and to no other.
_SHARED = {"encoder": "width", "attention": "slots iterations"}
_SHARED |= {"exponent": "alpha_min", "what": "binding_width"}
_SET_BY_MODEL = {
    "paper": _SHARED | {"attention": "slots iterations heads weighted_mean"},
    "fast": _SHARED
    | {"attention": "slots iterations seeding locality rivalry", "decoder": "decoder_width"},
    "photos": _SHARED
    | {"encoder": "width feature_dropout", "decoder": "decoder_width"}
    | {"attention": "slots iterations join_above place_weight"},
}
_RENAMED_IN_STAGES = {("exponent", "low"): "alpha_min", ("what", "width"): "binding_width"}


def from_version_2(settings: Settings) -> Settings:
    """Turns a whole config, of a run or a study, into the same one in today's keys."""
    upgraded = _with_model_keys(settings, settings)
    if settings.get(_ARCHITECTURE) == "paper":
        upgraded.setdefault("model.weighted_mean", False)
    if "study.arms" in settings:
        upgraded |= _design(settings)
    return upgraded


def _is_ours(class_path: str) -> bool:
    return not re.search("[.:]", class_path)


def _with_model_keys(layer: Settings, shared: Settings) -> Settings:
    """Upgrades a whole config, or an arm that is laid over the `shared` config."""
    layer = dict(layer)
    known = shared | layer
    architecture = known.get(_ARCHITECTURE, "fast")
    if _ARCHITECTURE in layer:
        architecture = layer[_ARCHITECTURE] = RENAMED_ARCHITECTURES.get(architecture, architecture)
    if _is_ours(architecture):
        layer |= {f"model.{name}": x for name, x in layer.pop(_INIT_ARGS, {}).items()}

    for stage, names in _SET_BY_MODEL.get(architecture, {}).items():
        key = f"model.{stage}.init_args"
        if not layer.get(key) or not _is_ours(known.get(f"model.{stage}.class_path") or ""):
            continue
        own = {_RENAMED_IN_STAGES.get((stage, name), name): x for name, x in layer[key].items()}
        lifted = set(names.split())
        if (architecture, stage) == ("paper", "attention") and not _is_as_released(shared, layer):
            lifted.add("dropout")  # WHAT has it too only in the authors' release
        layer |= {f"model.{name}": x for name, x in own.items() if name in lifted}
        layer[key] = {name: x for name, x in own.items() if name not in lifted}
    return layer


def _is_as_released(shared: Settings, layer: Settings) -> bool:
    return bool(layer.get("model.as_released", shared.get(_INIT_ARGS, {}).get("as_released")))


def _design(settings: Settings) -> Settings:
    """Returns the arms and axes of a study, whose cells keep their names."""
    design = {key: value for key, value in settings.items() if key.startswith("study.")}
    architecture = settings[_ARCHITECTURE]
    if design["study.arms"] == list(VARIANTS) and not _is_ours(architecture):
        # The one arm of a user's model was named by its class alone.
        design["study.arms"] = {re.split("[.:]", architecture)[-1]: {}}

    def is_renamed(key: str, value: Any) -> bool:
        return _arm(settings, {key: value}) != _in_full({key: value})

    axes = design["study.axes"]
    has_old_key = any(key.startswith("experimental.") for key in axes)
    if has_old_key or any(is_renamed(key, x) for key, values in axes.items() for x in values):
        design |= axes_as_arms(settings | design)
    if isinstance(arms := design["study.arms"], Mapping):
        design["study.arms"] = {name: own and _arm(settings, own) for name, own in arms.items()}
    return design


def _arm(shared: Settings, overrides: Mapping[str, Any]) -> Settings:
    arm = _with_model_keys(_in_full(overrides), shared)
    if isinstance(files := arm.get("config"), list):
        arm["config"] = [RENAMED_CONFIGS.get(name, name) for name in files]
    elif files:
        arm["config"] = RENAMED_CONFIGS.get(files, files)
    return arm


def _in_full(overrides: Mapping[str, Any]) -> Settings:
    """Spells an arm's keys of the model as a whole config of version 2 does."""
    full: Settings = {}
    for key, value in flatten(overrides):
        if key == "experimental.attention":
            key = "model.attention"
        key = key.replace("experimental.", f"{_INIT_ARGS}.", 1)
        owner, is_argument, argument = key.partition(".init_args.")
        if is_argument and key.startswith("model."):
            key, value = f"{owner}.init_args", {argument: value}
        if key.endswith(".init_args"):
            value = full.get(key, {}) | dict(value or {})
        is_class = re.fullmatch(
            r"model\.(architecture|encoder|attention|exponent|what|decoder)", key
        )
        full[f"{key}.class_path" if is_class else key] = value
    return full
