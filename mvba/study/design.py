"""Expands a study's config into cells: one training run for each arm and seed."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from datamodules.utils.errors import InputError, require
from datamodules.utils.random_streams import stable_hash
from mvba.config.architectures import model_name, takes
from mvba.config.files import read_settings
from mvba.config.options import Config, merged, settings_of
from mvba.config.reading import build, checked
from mvba.config.resolving import complete
from mvba.config.shifts import shifted
from mvba.dotted import Settings
from mvba.metrics import PROPERTY_KEYS
from mvba.study.ablation import VARIANTS, in_paper_order
from mvba.study.options import MAX_CELLS, Plan, StudyConfig, planned_pairs


@dataclass
class Cell:
    """One training run of a study: an arm with one seed."""

    arm: str
    config: Config
    overrides: Settings = field(default_factory=dict)  # what its arm and the axes set
    candidate: dict[str, Any] = field(default_factory=dict)  # its values of `study.search`
    number: int = -1

    @property
    def title(self) -> str:
        """Its arm, with its candidate if the study has a search."""
        return self.arm + _suffix(self.candidate)

    @property
    def name(self) -> str:
        """The name of its folder, in a form that is safe on every file system."""
        title = self.title
        safe = re.sub(r"[^a-z0-9_.,=+-]+|^[.-]", "_", title.lower())[:80]
        suffix = "" if safe == title else f"-{stable_hash(title) % 16**6:06x}"
        return f"{safe}{suffix}-seed{self.config.seed}"


def arm_overrides(config: StudyConfig, with_files: bool = True) -> dict[str, Settings]:
    """Returns what each arm sets. An arm that is named after a variant is that variant.

    `config: NAME` in an arm brings in a config file. Without `with_files`, only the classes that
    it names count, since those are still the arm's own choice.
    """
    arms = config.study.arms
    if arms == list(VARIANTS) and not takes(config.model, "variant"):
        return {model_name(config.model): {}}  # the default arms are MVBA's
    overrides = {}
    for name, given in (arms if isinstance(arms, Mapping) else dict.fromkeys(arms)).items():
        where = f"study.arms: {name}: "
        require(
            isinstance(given, Mapping) or (given is None and name in VARIANTS),
            f"{where}not one of {', '.join(VARIANTS)}, so it needs a mapping of overrides",
        )
        values = dict(given or {})
        files = values.pop("config", [])
        from_files = read_settings(list(map(str, files)) if isinstance(files, list) else str(files))
        from_files = {k: v for k, v in from_files.items() if not k.startswith("postprocess")}
        if not with_files:
            from_files = {k: v for k, v in from_files.items() if k.endswith(".class_path")}
        variant = {"model.variant": name} if name in VARIANTS else {}
        overrides[name] = merged(from_files, variant, checked(values, where))
        require("seed" not in overrides[name], f"{where}seeds are the study's, so arms pair up")
        _refuse_own_postprocessing(overrides[name], where)
    return {name: overrides[name] for name in in_paper_order(list(overrides))}


def _refuse_own_postprocessing(settings: Settings, where: str) -> None:
    require(
        not any(key.startswith("postprocess") for key in settings),
        f"{where}post-processing is the same for all arms; set it for the whole study, whose "
        "tables then give the raw scores too",
    )


def _combinations(grid: Mapping[str, Any], option: str) -> list[dict[str, Any]]:
    """Returns each combination of the values of `study.axes` or `study.search`."""
    for key, values in grid.items():
        require(isinstance(values, list) and values, f"{option}: {key} needs a list of values")
        require(key != "seed", f"{option}: use study.seeds for seeds")
        _refuse_own_postprocessing(checked({key: values[0]}, f"{option}: "), f"{option}: ")
    require(math.prod(map(len, grid.values())) <= MAX_CELLS, f"{option}: over {MAX_CELLS:,} cells")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _suffix(point: Mapping[str, Any]) -> str:
    """Returns what a point on the axes, or a candidate of the search, adds to an arm's name."""
    suffix = ""
    for spelled, given in point.items():
        ((key, value),) = checked({spelled: given}).items()
        suffix += f",{key}={value if isinstance(value, str) else json.dumps(value)}"
    return suffix


@contextmanager
def naming_arm(arm: str) -> Iterator[None]:
    """Adds the arm's name to any `InputError` that is raised within the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"arm {arm}: {error}") from error


def _cell_config(config: StudyConfig, *layers: Settings) -> Config:
    study = config.study
    shared = {key: x for key, x in settings_of(config).items() if not key.startswith("study.")}
    cell_config: Config = complete(build(shared, *layers))
    scores = cell_config.data.extra_scores
    if {study.metric, *(study.table or ())} & set(PROPERTY_KEYS) and "properties" not in scores:
        cell_config.data.extra_scores = [*scores, "properties"]
    require(
        cell_config.trainer.evaluate_on == "test",
        "trainer.evaluate_on: a study compares test scores; choose on validation with study.search",
    )
    if study.search:
        cell_config.trainer.evaluate_on = "val"
    shifted(study.shifts, cell_config.data, "study.shifts")
    return cell_config


def expand(config: StudyConfig) -> tuple[list[Cell], Plan]:
    """Lists the cells seed by seed, so that a study cut short has whole seeds."""
    study = config.study
    arms = arm_overrides(config)
    points = _combinations(study.axes, "study.axes")
    candidates = _combinations(study.search, "study.search")
    count = len(arms) * len(points) * len(candidates) * study.seeds
    require(count <= MAX_CELLS, f"study: {count:,} cells are over the limit of {MAX_CELLS:,}")

    first_cells = {}
    suffixes = []
    for point, candidate in itertools.product(points, candidates):
        on_axes = checked(point, "study.axes: ")
        searched = checked(candidate, "study.search: ")
        configs = {}
        for arm, overrides in arms.items():
            with naming_arm(arm + "".join(f",{k}={x}" for k, x in (point | candidate).items())):
                configs[arm] = _cell_config(config, overrides, on_axes, searched)

        suffix = _suffix(point)
        suffixes.append(suffix)
        for arm, overrides in arms.items():
            cell = Cell(arm + suffix, configs[arm], merged(overrides, on_axes), candidate)
            first_cells[cell.title] = cell

    seeds = range(config.seed, config.seed + study.seeds)
    cells = [
        replace(cell, config=replace(cell.config, seed=seed))
        for seed, cell in itertools.product(seeds, first_cells.values())
    ]
    names = list(dict.fromkeys(cell.arm for cell in cells))
    try:
        between_arms = planned_pairs(study.contrasts, list(arms))
    except InputError:  # they may be by full name; if not, the same error follows below
        between_arms = []
    pairs = [(a + end, b + end) for end in dict.fromkeys(suffixes) for a, b in between_arms]
    # A single arm, or contrasts by full name, compare along the axes.
    pairs = pairs or planned_pairs(study.contrasts, names)
    return cells, Plan(names, pairs, study.metric, study.margin, table=study.table)
