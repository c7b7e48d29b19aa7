"""Finds what would make a study compare nothing, or fail in every cell, before any cell runs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from datamodules.utils.errors import require
from mvba.config.architectures import custom_classes
from mvba.config.effects import experiment_changes, refuse_keys_of_our_optimizer, with_arguments
from mvba.config.options import Config
from mvba.config.reading import checked
from mvba.config.resolving import refuse_unused, unused_in
from mvba.dotted import Settings
from mvba.study.design import Cell, arm_overrides, naming_arm
from mvba.study.options import Plan, StudyConfig

_KEYS_OF_TRAINING_DATA = ("data.batch_size", "data.train_scenes", "data.augment", "data.unlabelled")


def refuse_overridden(config: StudyConfig, given: Settings) -> None:
    """Refuses an option that an axis, the search, or every arm, sets anew."""
    on_axes = _keys_of(config.study.axes) | _keys_of(config.study.search)
    arms = [with_arguments(overrides) for overrides in arm_overrides(config).values()]
    for key in with_arguments(given):
        is_void = key in on_axes or all(key in arm for arm in arms)
        require(not is_void, f"--{key} would have no effect: every arm sets it (see --study.arms)")


def _keys_of(grid: Mapping[str, Any]) -> set[str]:
    return set(with_arguments(checked({key: values[0] for key, values in grid.items()})))


def check_search(config: StudyConfig, cells: Sequence[Cell]) -> None:
    """Refuses a search whose candidates could not be ranked fairly, or would all be alike."""
    searched = _keys_of(config.study.search)
    for key in sorted(searched):
        require(
            not key.startswith("data.") or key in _KEYS_OF_TRAINING_DATA,
            f"study.search: {key} would change the validation images; make it one of study.axes",
        )
        require(key not in _keys_of(config.study.axes), f"study.search: {key} is an axis too")
        for arm, overrides in arm_overrides(config, with_files=False).items():
            require(
                key not in with_arguments(overrides),
                f"study.search: the arm {arm} sets {key} too, but all arms get the same candidates",
            )

    first_configs: dict[str, Config] = {}
    acting: set[str] = set()
    for cell in cells:
        acting |= experiment_changes(
            first_configs.setdefault(cell.arm, cell.config), cell.config
        ).keys()
    for key, values in config.study.search.items():
        has_effect = len(values) == 1 or _keys_of({key: values}) & acting
        require(has_effect, f"study.search: {key} would have no effect in any arm")


def check_arms(
    config: StudyConfig, cells: Sequence[Cell], plan: Plan, begun: Collection[str]
) -> None:
    """Raises unless an arm's own options act in that arm, and two arms that are contrasted differ.

    Cells that have `begun` must go on, so a contrast of theirs gets only a note.
    """
    arms = {cell.arm: cell for cell in cells if cell.config.seed == config.seed}
    for name, overrides in arm_overrides(config, with_files=False).items():
        along_axes = [arms[arm] for arm in arms if arm == name or arm.startswith(f"{name},")]
        if not any(cell.name in begun for cell in along_axes):
            with naming_arm(name):
                refuse_unused([cell.config for cell in along_axes], overrides, start=config)

    for a, b in plan.contrasts:
        if complaint := _same_experiment(arms[a], arms[b]):
            require(arms[a].name in begun and arms[b].name in begun, complaint)
            plan.notes.append(f"{complaint}.")


def _same_experiment(a: Cell, b: Cell) -> str | None:
    if experiment_changes(a.config, b.config):
        return None
    for key, reason in unused_in(b.config).items():
        if a.overrides.get(key) != b.overrides.get(key):
            name = key.removesuffix(".class_path")
            return (
                f"{a.arm} and {b.arm} differ only in {name}, which would have no effect: {reason}"
            )
    return None


def try_models(cells: Sequence[Cell], given: Collection[str]) -> None:
    """Builds each arm's model and callbacks, if they may be refused. `given` are the options."""
    arms = {cell.title: cell for cell in cells}
    with_own_optimizer = []
    for title, cell in arms.items():
        config = cell.config
        callbacks = config.trainer.callbacks
        is_changed = custom_classes(config.model) or config.model.stages()
        if not (is_changed or callbacks or config.postprocess.restarts):
            continue
        from mvba.building.build import build_predictor  # Lightning is slow to import
        from mvba.callbacks.custom import build_callbacks
        from mvba.models.base import has

        with naming_arm(title):
            model = build_predictor(config)
            model.check_trainable()
            build_callbacks(callbacks).check()
            if config.optimizer.name == "auto" and has(model, "configure_optimizers"):
                refuse_keys_of_our_optimizer(
                    [*cell.overrides, *checked(cell.candidate)], model.title
                )
                with_own_optimizer.append(model.title)
    if arms and len(with_own_optimizer) == len(arms):
        refuse_keys_of_our_optimizer(given, with_own_optimizer[0])
