"""Which options act in a given config, and so which changes make another experiment."""

from collections.abc import Iterable

from datamodules.options import OF_FILES, STORED_ONLY, DataOptions
from datamodules.utils.errors import require
from datamodules.utils.plugins import class_name
from mvba.config.architectures import is_ours
from mvba.config.model_options import is_model_argument
from mvba.config.options import ARCHITECTURE, DATASET, INIT_ARGS, Config, settings_of
from mvba.dotted import Settings

_SYNTHETIC_ONLY = (
    *("kind", "min_objects", "max_objects", "shapes", "colours", "any_colour", "same_colour"),
    *("overlap", "seed", "held_out", "draw_held_out", "train_scenes", "test_scenes"),
)
_TRAINER_KEYS_OF_AN_EXPERIMENT = ("max_steps", "init_from", "callbacks", "val_loss")
# Stored data may move, since its content is checked by a fingerprint.
_FREE_DATA_KEYS = ("data.workers", "data.eval_batch_size", "data.root")


def unused_keys(config: Config) -> dict[str, str]:
    """Returns each key of the data and the optimiser that makes no difference
    to this run, and why.
    """
    unused = {f"data.{name}": why for name, why in _unused_in_data(config.data).items()}
    optimizer = config.optimizer
    if optimizer.name in ("adam", "adamw"):
        unused["optimizer.muon_factor"] = f"optimizer.name is {optimizer.name}"
    if optimizer.name == "adam":
        unused["optimizer.weight_decay"] = "optimizer.name is adam, and not adamw"
    if optimizer.schedule == "cosine":
        unused["optimizer.decay"] = "optimizer.schedule is cosine"
    if not optimizer.half_life:
        unused["optimizer.half_life_from"] = "optimizer.half_life is 0"
    if not is_ours(config.model):
        unused["model.slots"] = "a class of your own gets only model.architecture.init_args"
    return unused


def refuse_keys_of_our_optimizer(keys: Iterable[str], title: str) -> None:
    """Raises if any of these keys would not reach a model that has an optimiser of its own."""
    for key in keys:
        require(
            not key.startswith("optimizer.") or key in ("optimizer.name", "optimizer.clip"),
            f"{key} would have no effect: {title} has an optimiser of its own; set optimizer.name "
            "to use ours, or pass the value to the model in model.architecture.init_args",
        )


def acting_settings(config: Config) -> Settings:
    """Returns the settings that are true of this run: no key that its model or its data would
    ignore.
    """
    unused = unused_keys(config)
    return {
        key: value
        for key, value in settings_of(config).items()
        if key not in unused and not _is_unset(key, value)
    }


def _is_unset(key: str, value: object) -> bool:
    return (
        key.startswith(("model.", DATASET)) and value in (None, {}) and not is_model_argument(key)
    )


def _unused_in_data(data: DataOptions) -> dict[str, str]:
    no_dataset = {} if data.dataset.class_path else {"dataset.init_args": "data.dataset is not set"}
    if not data.is_synthetic:
        option = data.origin.partition(":")[0]
        unused = no_dataset | dict.fromkeys(
            _SYNTHETIC_ONLY, f"it is for synthetic scenes, and {option} is set"
        )
        if data.root is None:
            unused |= dict.fromkeys(OF_FILES, "it is for the files of data.root, and not a Dataset")
            del unused["seed"], unused["unlabelled"], unused["ignore"]
        if data.fit == "stretch":
            unused["crop"] = "data.fit is stretch"
        return unused
    unused = dict.fromkeys(STORED_ONLY, "it is for stored images, and data.root is not set")
    unused |= no_dataset
    if data.any_colour:
        unused["colours"] = "data.any_colour is set"
    if data.kind == "tetrominoes":
        unused |= dict.fromkeys(("shapes", "overlap", "held_out"), "data.kind is tetrominoes")
    if data.kind == "outlines":
        unused |= dict.fromkeys(("overlap", "held_out"), "data.kind is outlines")
    return unused


def _alters_experiment(key: str) -> bool:
    if key.startswith("trainer."):
        return key.removeprefix("trainer.") in _TRAINER_KEYS_OF_AN_EXPERIMENT
    return not key.startswith("wandb.") and key not in _FREE_DATA_KEYS


def experiment_changes(old: Config, new: Config) -> dict[str, str]:
    """Returns each key whose change makes `new` another experiment, with a phrase that says so."""
    before = with_arguments(settings_of(old))
    after = with_arguments(settings_of(new))
    ignored = unused_keys(old).keys() & unused_keys(new).keys()
    if old.data.unlabelled and new.data.unlabelled:
        ignored.add("data.unlabelled")  # these folders may move too
    if len({class_name(x[DATASET] or "") for x in (before, after)}) == 1:
        ignored.add(DATASET)  # and so may a Dataset's file
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    changed = [key for key in changed if _alters_experiment(key) and key not in ignored]
    if ARCHITECTURE in changed:  # then all its arguments differ too
        changed = [
            key for key in changed if not (key.startswith(INIT_ARGS) or is_model_argument(key))
        ]
    if (old.data.root is None) != (new.data.root is None):
        changed.append("data.root")
    return {key: f"{key} was {before.get(key)!r} and is now {after.get(key)!r}" for key in changed}


def training_changes(old: Config, new: Config) -> dict[str, str]:
    """Returns `experiment_changes` without post-processing, which a finished run can be scored with
    or without.
    """
    changes = experiment_changes(old, new).items()
    return {key: phrase for key, phrase in changes if not key.startswith("postprocess.")}


def with_arguments(settings: Settings) -> Settings:
    """Gives each argument of a user's model a key of its own."""
    others = {key: value for key, value in settings.items() if key != INIT_ARGS}
    return others | {f"{INIT_ARGS}.{name}": x for name, x in settings.get(INIT_ARGS, {}).items()}
