"""Which options act in a given config, and so which changes make another experiment."""

from dataclasses import fields

from datamodules.options import STORED_ONLY
from mvba.config.options import Config, settings_of
from mvba.model.options import STAGES, VARIANTS, Recipe, choose_parts
from mvba.model.parts import ON_PATCHES, PARTS, WHAT, WHERE

_DRAWING = (
    "kind min_objects max_objects shapes colours any_colour same_colour overlap seed held_out "
    "draw_held_out"
)
SIZES = ("data.train_scenes", "data.test_scenes")


def idle_keys(config: Config) -> dict[str, str]:
    """Each key whose value makes no difference to this run, and why."""
    idle, data = _idle_in_model(config), config.data
    if config.optimizer.name != "muon":
        idle["optimizer.muon_factor"] = f"optimizer.name is {config.optimizer.name}"
    if data.root is not None:
        idle |= {"data.crop": "data.fit is stretch"} if data.fit == "stretch" else {}
        drawn = [*(f"data.{name}" for name in _DRAWING.split()), *SIZES]
        return idle | dict.fromkeys(drawn, "it is for drawn scenes, and data.root is set")
    for name in STORED_ONLY:
        idle[f"data.{name}"] = "it is for stored images, and data.root is not set"
    if data.any_colour:
        idle["data.colours"] = "data.any_colour is set"
    if data.kind == "tetrominoes":
        idle |= dict.fromkeys(
            ("data.shapes", "data.overlap", "data.held_out"), "data.kind is tetrominoes"
        )
    return idle


def _idle_in_model(config: Config) -> dict[str, str]:
    model, recipe = config.model, config.experimental
    parts, own, switches = choose_parts(model, recipe), model.own_stages(), VARIANTS[model.variant]
    why = {name: f"experimental.{name} is {getattr(recipe, name)}" for name in PARTS}
    why |= {"encoder": "model.backbone is set"} if model.backbone else {}
    why |= {name: f"model.{name} is a class of your own" for name in own}
    lacking = [name for name in STAGES if name not in parts and name != "loss"]
    why |= {name: f"the variant {model.variant} has no {name} stage" for name in lacking}

    rows = [(name, row) for name in PARTS for row in PARTS[name].values()]
    rows += [("encoder", ON_PATCHES), ("what", WHAT["plain"]), ("where", WHERE["plain"])]
    taken = {key for name in parts.keys() - own.keys() for key in parts[name].init_args}
    taken |= {"build_on_slots"} if switches.what and not switches.where else set()
    idle = {key: why[name] for name, row in rows for key in set(row.options.split()) - taken}
    idle.pop("standardise", None)  # the model's inputs are in these units too
    idle |= {name: why[name] for name in PARTS if name in own}
    if model.backbone:
        idle |= dict.fromkeys(("encoder", "standardise", "colour_noise"), "model.backbone is set")
    else:
        idle |= dict.fromkeys(("feature_dropout", "teacher_cost"), "model.backbone is not set")
    if recipe.attention != "local" or "attention" in own:
        idle["retries"] = why["attention"]
    if not recipe.where_kernels:
        idle.setdefault("where_channels", "experimental.where_kernels is empty")
    if not recipe.pixels:
        idle["edge_share"] = "experimental.pixels is 0"
    if not (recipe.segment_cost or recipe.blur_cost):
        idle["cost_ramp"] = "both costs are 0"
    if not switches.learned_alpha or recipe.alpha is not None:
        idle["alpha_min"] = "α is not learned"
        idle |= {"alpha_as": "α is 1"} if recipe.alpha in (None, 1) else {}
        if not {"where", "what"} & (parts.keys() - own.keys()):
            idle["mlps"] = "α is not learned, and WHERE and WHAT are your own"
    if "enhancement" in lacking:
        idle |= dict.fromkeys(("alpha", "alpha_min", "alpha_as", "mlps"), why["enhancement"])

    knobs = {field.name for field in fields(Recipe)}
    found = {f"{'experimental' if key in knobs else 'model'}.{key}": idle[key] for key in idle}
    for name in lacking:
        found |= dict.fromkeys((f"model.{name}.class_path", f"model.{name}.init_args"), why[name])
    return found


def _alters_experiment(key: str) -> bool:
    if key.startswith("trainer."):
        return key in ("trainer.max_steps", "trainer.init_from", "trainer.callbacks")
    # Stored data may move; its content is checked by fingerprint.
    return not key.startswith("wandb.") and key not in ("data.workers", "data.root")


def experiment_changes(old: Config, new: Config) -> dict[str, str]:
    """Each key whose change makes `new` another experiment, with a phrase that says so."""
    before, after = settings_of(old), settings_of(new)
    idle = idle_keys(old).keys() & idle_keys(new).keys()
    keys = [key for key in before if before[key] != after[key] and key not in idle]
    keys = list(filter(_alters_experiment, keys))
    if old.data.unlabelled and new.data.unlabelled and "data.unlabelled" in keys:
        keys.remove("data.unlabelled")  # they may move too
    if (old.data.root is None) != (new.data.root is None):
        keys.append("data.root")
    return {key: f"{key} was {before[key]!r} and is now {after[key]!r}" for key in keys}
