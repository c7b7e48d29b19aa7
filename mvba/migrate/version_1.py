"""Turns a config of format version 1 into one of version 2.

Up to mvba 0.3, which wrote version 1 of every format, MVBA's three models were one class, and a
section `experimental` held the `recipe` that chose among its layers.
"""

from collections.abc import Mapping
from typing import Any

from mvba.dotted import Settings
from mvba.migrate.axes import axes_as_arms

_ARCHITECTURE = "model.architecture.class_path"
_ARGUMENTS = "model.architecture.init_args"

# The keys of a recipe that mvba 0.1 or 0.2 did not store, with the values that give their results.
_LATER_KEYS = {
    **{"first_weights": "torch", "mlps": "plain", "alpha": None, "alpha_min": 1.0},
    **{"alpha_as": "power", "retries": 0, "colour_noise": 0.0, "smoothing": 0},
    **{"smoothing_size": 56, "feature_dropout": 0.0, "join_above": 0.7, "place_weight": 0.15},
    **{"guide_weight": 0.0, "teacher_cost": 0.0, "carry": False, "contrast_cost": 0.0},
}

# The keys of a recipe that are arguments of each model now.
_SHARED = "width binding_width alpha alpha_min alpha_as"
_SAMPLED = "decoder_width pixels edge_share segment_cost blur_cost cost_ramp carry contrast_cost"
_ARGUMENTS_OF = {
    "paper": f"{_SHARED} heads dropout",
    "fast": f"{_SHARED} {_SAMPLED} standardise seeding locality rivalry",
    "photos": f"{_SHARED} {_SAMPLED} feature_dropout join_above place_weight guide_weight "
    "teacher_cost",
}
_PAPERS_RECIPE = {
    **{"standardise": "published", "encoder": "paper", "position_channels": 8, "decoder": "paper"},
    **{"where_kernels": [3, 5, 7], "where_channels": 16, "build_on_slots": False},
    **{"pixels": 0, "segment_cost": 0, "blur_cost": 0},
}

# Each layer's arguments, with the defaults that it has now.
_LAYER_DEFAULTS: dict[str, Settings] = {
    "patch encoder": {"position_channels": 0, "feature_dropout": 0.0},
    "strided encoder": {"stride": 2, "position_channels": 0},
    "paper encoder": {"position_channels": 8},
    "local attention": {"dropout": 0.0, "seeding": True, "locality": 3.0, "rivalry": True},
    "clustered attention": {"dropout": 0.0, "join_above": 0.7, "place_weight": 0.15},
    "paper attention": {"dropout": 0.0, "heads": 1},
    "plain attention": {"dropout": 0.0, "heads": 1},
}
_PUBLISHED_MODELS = {  # whose default arguments were not stored
    "slot_attention": {
        **{"width": 64, "mlp_width": 128, "broadcast_size": 8},
        **{"decoder_layers": 1, "encoder_kernel": 5, "learned_slots": False},
    },
    "dinosaur": {"decoder_width": 2048},
}
_STAGES = ("encoder", "attention", "exponent", "enhancement", "where", "what", "decoder", "loss")
_LACKING = {  # the stages that each variant lacks
    "baseline": ["enhancement", "where", "what"],
    "spatial": ["what"],
    "feature": ["where"],
    "full": [],
}
_POSTPROCESSING = ("retries", "colour_noise", "smoothing", "smoothing_size")


# Configs.


def has_recipe(settings: Settings) -> bool:
    """Returns whether this is a whole config of an older release.

    No model takes all these keys now.
    """
    return {"experimental.encoder", "experimental.build_on_slots", "experimental.cost_ramp"} <= {
        *settings
    }


def from_version_1(settings: Settings) -> Settings:
    """Turns a whole config of version 1, of a run or a study, into the same one in version 2."""
    if "study.arms" in settings:
        return _study(settings)
    return _without_lacking_stages(_without_recipe(settings))


def _without_recipe(settings: Settings) -> Settings:
    recipe = _LATER_KEYS | {
        key.removeprefix("experimental."): value
        for key, value in settings.items()
        if key.startswith("experimental.")
    }
    settings = {key: x for key, x in settings.items() if not key.startswith("experimental.")}
    is_mvba = settings.get(_ARCHITECTURE, "mvba") == "mvba"
    return settings | (_mvba(settings, recipe) if is_mvba else _other_model(settings))


def _without_lacking_stages(settings: Settings) -> Settings:
    """Clears the user's stages in the variants that lack them, where the first release stored them
    too.
    """
    for stage in _lacking_stages(settings):
        settings |= {f"model.{stage}.class_path": None, f"model.{stage}.init_args": {}}
    return settings


def _mvba(settings: Settings, recipe: Settings) -> Settings:
    name = _model_of(settings, recipe)
    arguments = {key: recipe[key] for key in _ARGUMENTS_OF[name].split()}
    changes = {_ARCHITECTURE: name, _ARGUMENTS: arguments}
    if name == "paper":
        arguments["as_released"] = recipe["mlps"] == "release"
    else:
        for stage, (short_name, init_args) in _stages(name, settings, recipe).items():
            if not settings.get(f"model.{stage}.class_path"):
                changes[f"model.{stage}.class_path"] = short_name
                changes[f"model.{stage}.init_args"] = init_args

    has_places = recipe["attention"] == "local" and not settings.get("model.attention.class_path")
    return changes | {
        "postprocess.restarts": recipe["retries"] if has_places else 0,
        "postprocess.colour_noise": 0.0 if settings["model.backbone"] else recipe["colour_noise"],
        "postprocess.smoothing": recipe["smoothing"],
        "postprocess.smoothing_size": recipe["smoothing_size"],
        "postprocess.relink": name != "paper",
    }


def _model_of(settings: Settings, recipe: Settings) -> str:
    """Returns the architecture of an older recipe.

    A recipe that mixes the three becomes `fast` or `photos`, with some stages replaced.
    """
    if settings["model.backbone"]:
        return "photos" if recipe["teacher_cost"] or recipe["attention"] == "clustered" else "fast"

    has_papers_layers = all(recipe[key] == value for key, value in _PAPERS_RECIPE.items())
    forms = recipe["attention"], recipe["mlps"]
    is_papers = has_papers_layers and forms in (("paper", "plain"), ("release", "release"))
    return "paper" if is_papers else "fast"


def _stages(name: str, settings: Settings, recipe: Settings) -> dict[str, tuple[Any, Settings]]:
    """Returns each stage's short name and arguments, as far as they differ from the model's own."""

    def arguments_of(layer: str) -> Settings:
        from_model = _ARGUMENTS_OF[name].split()
        defaults = _LAYER_DEFAULTS[layer].items()
        return {k: recipe[k] for k, usual in defaults if recipe[k] != usual and k not in from_model}

    def unless(usual: str, chosen: str) -> str | None:
        return None if chosen == usual else chosen

    encoder = "patch" if settings["model.backbone"] else recipe["encoder"]
    attention = "paper" if recipe["attention"] == "release" else recipe["attention"]
    attention_arguments = arguments_of(f"{attention} attention")
    if recipe["attention"] == "release":
        attention_arguments["as_released"] = True

    as_released = {"as_released": True} if recipe["mlps"] == "release" else {}
    where: Settings = dict(as_released)
    what: Settings = as_released | {"dropout": recipe["dropout"]} if as_released else {}
    if recipe["where_kernels"]:
        where |= {"kernels": recipe["where_kernels"], "channels": recipe["where_channels"]}
    if not recipe["build_on_slots"]:
        where["build_on_slots"] = what["build_on_slots"] = False

    usual_attention = "clustered" if name == "photos" else "local"
    return {
        "encoder": ("paper" if encoder == "paper" else None, arguments_of(f"{encoder} encoder")),
        "attention": (unless(usual_attention, attention), attention_arguments),
        "exponent": (None, as_released),
        "where": (None, where),
        "what": (None, what),
        "decoder": (unless("relative", recipe["decoder"]), {}),
    }


def _other_model(settings: Settings) -> Settings:
    """Upgrades the config of a model that is not MVBA.

    Older releases stored MVBA's keys for it, and never post-processed it.
    """
    name = settings[_ARCHITECTURE]
    changes: Settings = {"model.variant": None}
    if name in _PUBLISHED_MODELS:
        changes[_ARGUMENTS] = _PUBLISHED_MODELS[name] | settings[_ARGUMENTS]
    else:
        changes |= {"model.slot_dim": None, "model.iterations": None, "model.masks": "decoder"}

    has_backbone = name == "dinosaur" or name.startswith(("feature_", "attention_"))
    is_users = "." in name or ":" in name
    backbone = settings["model.backbone"] or "facebook/dinov2-small"
    return changes | {"model.backbone": backbone if has_backbone and not is_users else None}


def _lacking_stages(settings: Settings) -> list[str]:
    variant = settings["model.variant"]
    if variant is None:
        return list(_STAGES)

    lacking = _LACKING[variant.removesuffix("_fixed")]
    learns_alpha = variant in ("spatial", "feature", "full")
    return lacking if learns_alpha else [*lacking, "exponent"]


# Studies.


def _study(settings: Settings) -> Settings:
    """Upgrades a study's config.

    A study keeps the names of its arms, and its post-processing if all arms had the same.
    """
    shared = _without_recipe(settings)
    design = repr([settings["study.arms"], settings["study.axes"]]).lower()
    words = ("config", "architecture", "attention", "backbone", *_POSTPROCESSING)
    if any(word in design for word in words):
        shared = {key: x for key, x in shared.items() if not key.startswith("postprocess.")}

    if any(key.startswith("experimental.") for key in settings["study.axes"]):
        shared |= axes_as_arms(settings)
    if isinstance(arms := shared["study.arms"], Mapping):
        shared["study.arms"] = {name: _arm(settings, own) for name, own in arms.items()}
    return shared


def _arm(settings: Settings, overrides: Any) -> Any:
    """Turns an arm's changes to the recipe into its changes to the model."""
    if not isinstance(overrides, Mapping):
        return overrides

    own = {key: value for key, value in overrides.items() if key != "experimental"}
    own |= {f"experimental.{key}": x for key, x in (overrides.get("experimental") or {}).items()}
    own = {key: x for key, x in own.items() if key.rpartition(".")[2] not in _POSTPROCESSING}
    recipe = {key: value for key, value in own.items() if key.startswith("experimental.")}
    if not recipe or "config" in own:  # a shipped config has today's keys
        return own

    before = _without_recipe(settings)
    after = _without_recipe(settings | recipe)
    changed = [key for key in after if key.startswith("model.") and after[key] != before.get(key)]
    return {key: after[key] for key in changed} | {k: x for k, x in own.items() if k not in recipe}
