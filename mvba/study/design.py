"""Expands a study's config into cells: one training run for each arm and seed."""

import itertools
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from datamodules.utils.draws import stable_hash
from datamodules.utils.errors import InputError, require
from mvba.config.files import read_settings
from mvba.config.options import Config, Settings, merged, settings_of
from mvba.config.reading import build, checked, with_absolute_paths
from mvba.config.shifts import shifted
from mvba.metrics import PROPERTY_KEYS
from mvba.models.build import has_variants, model_name
from mvba.models.options import VARIANTS
from mvba.study.options import MAX_CELLS, Plan, StudyConfig, in_paper_order, planned_pairs


@dataclass
class Cell:
    arm: str
    config: Config
    number: int = -1

    @property
    def name(self) -> str:
        """The name of its folder, in a form that is safe on every file system."""
        safe = re.sub(r"[^a-z0-9_.,=+-]+|^[.-]", "_", self.arm.lower())[:80]
        suffix = "" if safe == self.arm else f"-{stable_hash(self.arm) % 16**6:06x}"
        return f"{safe}{suffix}-seed{self.config.seed}"


def arm_overrides(config: StudyConfig, with_files: bool = True) -> dict[str, Settings]:
    """What each arm sets. An arm that is named after a variant is that variant.

    `config: NAME` in an arm brings in a config file. Without `with_files`, only the classes that
    it names count, since those are still the arm's own choice.
    """
    arms = config.study.arms
    if arms == list(VARIANTS) and not has_variants(config.model):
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
        if not with_files:
            from_files = {k: v for k, v in from_files.items() if k.endswith(".class_path")}
        variant = {"model.variant": name} if name in VARIANTS else {}
        overrides[name] = merged(from_files, variant, checked(values, where))
        require("seed" not in overrides[name], f"{where}seeds are the study's, so arms pair up")
    return {name: overrides[name] for name in in_paper_order(list(overrides))}


def _axis_points(axes: Mapping[str, Any]) -> dict[str, Settings]:
    """Each combination of the axes' values, by the suffix that it gives an arm's name."""
    for key, values in axes.items():
        require(isinstance(values, list) and values, f"study.axes: {key} needs a list of values")
        require(key != "seed", "study.axes: use study.seeds for seeds")
    require(
        math.prod(map(len, axes.values())) <= MAX_CELLS, f"study.axes: over {MAX_CELLS:,} cells"
    )
    points = {}
    for values in itertools.product(*axes.values()):
        settings = checked(dict(zip(axes, values, strict=True)), "study.axes: ")
        texts = [v if isinstance(v, str) else json.dumps(v) for v in settings.values()]
        points["".join(f",{k}={text}" for k, text in zip(settings, texts, strict=True))] = settings
    return points


def expand(config: StudyConfig) -> tuple[list[Cell], Plan]:
    """Lists the cells seed by seed, so that a study cut short has whole seeds."""
    study = config.study
    shared = settings_of(config)
    shared = {key: value for key, value in shared.items() if not key.startswith("study.")}
    arms = arm_overrides(config)
    points = _axis_points(study.axes)
    count = len(arms) * len(points) * study.seeds
    require(count <= MAX_CELLS, f"study: {count:,} cells are over the limit of {MAX_CELLS:,}")
    cells = []
    seeds = range(config.seed, config.seed + study.seeds)
    for seed, (suffix, point), (arm, overrides) in itertools.product(
        seeds, points.items(), arms.items()
    ):
        try:
            cell_config = build(shared, overrides, point, {"seed": seed})
        except InputError as error:
            raise InputError(f"arm {arm}{suffix}: {error}") from error
        scores = cell_config.data.extra_scores
        if {study.metric, *(study.table or ())} & set(PROPERTY_KEYS) and "properties" not in scores:
            cell_config.data.extra_scores = [*scores, "properties"]
        shifted(study.shifts, cell_config.data, "study.shifts")
        cells.append(Cell(arm + suffix, with_absolute_paths(cell_config)))
    names = list(dict.fromkeys(cell.arm for cell in cells))
    try:
        between_arms = planned_pairs(study.contrasts, list(arms))
    except InputError:  # they may be by full name; if not, the same error follows below
        between_arms = []
    pairs = [(a + suffix, b + suffix) for suffix in points for a, b in between_arms]
    # A single arm, or contrasts by full name, compare along the axes.
    pairs = pairs or planned_pairs(study.contrasts, names)
    return cells, Plan(names, pairs, study.metric, study.margin, table=study.table)
