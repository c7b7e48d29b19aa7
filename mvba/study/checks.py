"""Finds what would make a study compare nothing, or fail in every cell, before any cell runs."""

from collections.abc import Collection, Sequence

from datamodules.utils.errors import require
from mvba.config.effects import experiment_changes, with_arguments
from mvba.config.options import Settings
from mvba.config.reading import checked
from mvba.config.resolving import refuse_unused, unused_in
from mvba.models.build import build_model, custom_classes
from mvba.study.design import Cell, arm_overrides, naming_arm
from mvba.study.options import Plan, StudyConfig


def refuse_overridden(config: StudyConfig, given: Settings) -> None:
    """Refuses an option that an axis, or every arm, sets anew."""
    first_point = {key: values[0] for key, values in config.study.axes.items()}
    on_axes = with_arguments(checked(first_point))
    arms = [with_arguments(overrides) for overrides in arm_overrides(config).values()]
    for key in with_arguments(given):
        is_void = key in on_axes or all(key in arm for arm in arms)
        require(not is_void, f"--{key} would have no effect: every arm sets it (see --study.arms)")


def check_arms(
    config: StudyConfig, cells: Sequence[Cell], plan: Plan, begun: Collection[str]
) -> None:
    """An arm's own option must act in that arm, and two arms that are contrasted must differ.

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


def try_models(cells: Sequence[Cell]) -> None:
    """Builds each arm's model that may be refused: a user's, or one that is to be restarted."""
    for arm, config in {cell.arm: cell.config for cell in cells}.items():
        callbacks = config.trainer.callbacks
        if not (custom_classes(config.model) or callbacks or config.postprocess.restarts):
            continue
        from mvba.callbacks.custom import build_callbacks  # Lightning is slow to import

        with naming_arm(arm):
            build_model(config).check_trainable()
            build_callbacks(callbacks)
