"""Which options act in a given config, and so which changes make another experiment."""

from datamodules.options import STORED_ONLY, DataOptions
from mvba.config.options import Config, settings_of
from mvba.models.build import unused_model_keys

_DRAWN_ONLY = (
    *("kind", "min_objects", "max_objects", "shapes", "colours", "any_colour", "same_colour"),
    *("overlap", "seed", "held_out", "draw_held_out", "train_scenes", "test_scenes"),
)
_TRAINER_KEYS_OF_AN_EXPERIMENT = ("trainer.max_steps", "trainer.init_from", "trainer.callbacks")
# Stored data may move, since its content is checked by a fingerprint.
_FREE_DATA_KEYS = ("data.workers", "data.eval_batch_size", "data.root")


def unused_keys(config: Config) -> dict[str, str]:
    """Each key whose value makes no difference to this run, and why."""
    unused = unused_model_keys(config)
    if config.optimizer.name != "muon":
        unused["optimizer.muon_factor"] = f"optimizer.name is {config.optimizer.name}"
    return unused | {f"data.{name}": why for name, why in _unused_in_data(config.data).items()}


def _unused_in_data(data: DataOptions) -> dict[str, str]:
    if data.root is not None:
        unused = dict.fromkeys(_DRAWN_ONLY, "it is for drawn scenes, and data.root is set")
        if data.fit == "stretch":
            unused["crop"] = "data.fit is stretch"
        return unused
    unused = dict.fromkeys(STORED_ONLY, "it is for stored images, and data.root is not set")
    if data.any_colour:
        unused["colours"] = "data.any_colour is set"
    if data.kind == "tetrominoes":
        unused |= dict.fromkeys(("shapes", "overlap", "held_out"), "data.kind is tetrominoes")
    return unused


def _alters_experiment(key: str) -> bool:
    if key.startswith("trainer."):
        return key in _TRAINER_KEYS_OF_AN_EXPERIMENT
    return not key.startswith("wandb.") and key not in _FREE_DATA_KEYS


def experiment_changes(old: Config, new: Config) -> dict[str, str]:
    """Each key whose change makes `new` another experiment, with a phrase that says so."""
    before = settings_of(old)
    after = settings_of(new)
    ignored = unused_keys(old).keys() & unused_keys(new).keys()
    if old.data.unlabelled and new.data.unlabelled:
        ignored.add("data.unlabelled")  # these folders may move too
    changed = [key for key in before if before[key] != after[key] and key not in ignored]
    changed = list(filter(_alters_experiment, changed))
    if (old.data.root is None) != (new.data.root is None):
        changed.append("data.root")
    return {key: f"{key} was {before[key]!r} and is now {after[key]!r}" for key in changed}
