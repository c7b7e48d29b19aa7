"""Finds what would make a study compare nothing, or fail in every cell, before any cell runs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from datamodules.utils.errors import InputError
from mvba.config.effects import experiment_changes, unused_keys
from mvba.config.files import ConfigFile
from mvba.config.options import Config, Settings, settings_of
from mvba.config.resolving import unused_options
from mvba.models.build import build_model, custom_classes
from mvba.models.options import ClassOptions
from mvba.study.design import Cell, arm_overrides
from mvba.study.options import Plan, StudyConfig


def unused_in_study(
    config: StudyConfig,
    cells: Sequence[Cell],
    plan: Plan,
    given: Settings,
    files: Sequence[ConfigFile],
) -> Iterator[str]:
    """Yields a complaint for each option that cannot act.

    A shared option must act in some arm, and an arm's own option in that arm. Two arms that are
    contrasted must differ.
    """
    first_seed = cells[0].config.seed
    arms = {cell.arm: cell.config for cell in cells if cell.config.seed == first_seed}
    yield from unused_options(list(arms.values()), given, files)
    for name, overrides in arm_overrides(config, with_files=False).items():
        along_axes = [arms[arm] for arm in arms if arm == name or arm.startswith(f"{name},")]
        for complaint in unused_options(along_axes, overrides, start=config):
            yield f"arm {name}: {complaint}"
    for a, b in plan.contrasts:
        if experiment_changes(arms[a], arms[b]):
            continue
        settings_a = settings_of(arms[a])
        settings_b = settings_of(arms[b])
        for key, reason in unused_keys(arms[b]).items():
            if settings_a[key] != settings_b[key]:
                name = key.removesuffix(".class_path")
                yield f"{a} and {b} differ only in {name}, which would have no effect: {reason}"


def without_unused_stages(config: Config) -> Config:
    """A stage that all arms share is left out of those whose model lacks it."""
    unused = unused_keys(config)
    model = replace(config.model)
    for name in config.model.custom_stages():
        if f"model.{name}.class_path" in unused:
            setattr(model, name, ClassOptions())
    return replace(config, model=model)


def try_custom_classes(cells: Sequence[Cell]) -> None:
    for arm, config in {cell.arm: cell.config for cell in cells}.items():
        if not (custom_classes(config.model) or config.trainer.callbacks):
            continue
        from mvba.callbacks.custom import build_callbacks  # torch is slow to import

        try:
            build_model(config).check_trainable()
            build_callbacks(config.trainer.callbacks)
        except InputError as error:
            raise InputError(f"arm {arm}: {error}") from error
