"""Finds what would make a study compare nothing, or fail in every cell, before any cell runs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from datamodules.support.errors import InputError
from mvba.config.effects import experiment_changes, idle_keys
from mvba.config.options import Config, Settings, settings_of
from mvba.config.resolving import idle_options
from mvba.model.options import Stage
from mvba.study.design import Cell, arm_overrides
from mvba.study.options import Plan, StudyConfig


def first_seed(cells: Sequence[Cell]) -> dict[str, Config]:
    return {cell.arm: cell.config for cell in cells if cell.config.seed == cells[0].config.seed}


def idle_in_study(
    config: StudyConfig,
    cells: Sequence[Cell],
    plan: Plan,
    given: Settings,
    layers: Sequence[tuple[Path, Settings]],
) -> Iterator[str]:
    """A shared option must act in some arm, and an arm's own in it. Contrasted arms must differ."""
    arms = first_seed(cells)
    yield from idle_options(list(arms.values()), given, layers)
    for name, overrides in arm_overrides(config.study.arms, with_files=False).items():
        own = [arms[arm] for arm in arms if arm == name or arm.startswith(f"{name},")]
        yield from (f"arm {name}: {text}" for text in idle_options(own, overrides, start=config))
    for a, b in plan.contrasts:
        if not experiment_changes(arms[a], arms[b]):
            first, second, idle = settings_of(arms[a]), settings_of(arms[b]), idle_keys(arms[b])
            for key in (key for key in idle if first[key] != second[key]):
                name = key.removesuffix(".class_path")
                yield f"{a} and {b} differ only in {name}, which would have no effect: {idle[key]}"


def without_idle_stages(config: Config) -> Config:
    """A class that all arms share is left out of those whose variant lacks its stage."""
    idle = idle_keys(config)
    unused = {
        name: Stage() for name in config.model.own_stages() if f"model.{name}.class_path" in idle
    }
    return replace(config, model=replace(config.model, **unused))  # type: ignore[arg-type]


def try_own_classes(cells: Sequence[Cell]) -> None:
    for arm, config in {cell.arm: cell.config for cell in cells}.items():
        if config.model.own_stages() or config.trainer.callbacks:
            from mvba.callbacks.own import build_callbacks  # torch is slow to import
            from mvba.checkpoint import build_model

            try:
                build_model(config)
                build_callbacks(config.trainer.callbacks)
            except InputError as error:
                raise InputError(f"arm {arm}: {error}") from error
