"""The configs of older releases, in today's keys. This file is free of torch."""

import re
from collections.abc import Mapping
from typing import Any

from mvba.dotted import Settings, flatten, nested
from mvba.migrate.version_1 import from_version_1, has_recipe
from mvba.migrate.version_2 import from_version_2

# Keys that only a config.yaml of a run or a study has all together.
_OF_A_WHOLE_CONFIG = {"model.loss.init_args", "trainer.cuda_graph", "postprocess.smoothing_size"}


def upgraded_if_whole(settings: Settings) -> Settings:
    """Upgrades a config file that a release wrote, and leaves any other as it is."""
    is_of_version_2 = (
        settings.keys() >= _OF_A_WHOLE_CONFIG and "trainer.evaluate_on" not in settings
    )
    if not (has_recipe(settings) or is_of_version_2):
        return settings
    # A run's manifest has taken the place of the rules by which its files were listed.
    settings = {key: value for key, value in settings.items() if key != "data.rules"}
    return from_version_2(from_version_1(settings) if has_recipe(settings) else settings)


def as_stored(settings: Settings) -> Settings:
    """Upgrades the config of a stored run or study, which must go on as it began."""
    as_then = {"trainer.val_loss": "error"} if has_recipe(settings) else {}
    return as_then | upgraded_if_whole(settings)


def upgraded_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades the nested config of a checkpoint or an evaluation."""
    return nested(as_stored(dict(flatten(config))))


def kept_settings(stored: Settings, info: Mapping[str, Any]) -> Settings:
    """Returns what a run or a study began with, for the keys whose defaults have changed since.

    `info` is its run.json or study.json.
    """
    version = info["first_format_version"]
    keys: tuple[str, ...] = ()
    if version == 1:
        keys += ("trainer.val_loss", "optimizer.name")
    if version in (1, 2):
        keys += ("postprocess.",)
        class_name = re.split("[.:]", stored["model.architecture.class_path"])[-1]
        keys += ("study.arms",) * (stored.get("study.arms") == {class_name: {}})
    return {key: value for key, value in stored.items() if key.startswith(keys)}
