"""Expands a study's config into cells: one training run for each arm and seed."""

import itertools
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from datamodules.support.draws import stable_hash
from datamodules.support.errors import InputError, require
from mvba.config.options import Config, Settings, settings_of
from mvba.config.reading import build, checked, find_config, read_settings, with_absolute_paths
from mvba.config.shifts import shifted
from mvba.model.options import VARIANTS
from mvba.study.options import MAX_CELLS, Plan, StudyConfig, in_paper_order, planned_pairs


@dataclass
class Cell:
    arm: str
    config: Config
    number: int = -1

    @property
    def name(self) -> str:
        """Its folder: the arm's name if that is safe on every file system, else a form that is."""
        safe = re.sub(r"[^a-z0-9_.,=+-]+|^[.-]", "_", self.arm.lower())[:80]
        suffix = "" if safe == self.arm else f"-{stable_hash(self.arm) % 16**6:06x}"
        return f"{safe}{suffix}-seed{self.config.seed}"


def arm_overrides(
    arms: list[str] | Mapping[str, Any], with_files: bool = True
) -> dict[str, Settings]:
    """An arm named after a variant is that variant. `config: NAME` brings in a config file."""
    found = {}
    for name, given in (arms if isinstance(arms, Mapping) else dict.fromkeys(arms)).items():
        where = f"study.arms: {name}: "
        require(
            isinstance(given, Mapping) or (given is None and name in VARIANTS),
            f"{where}not one of {', '.join(VARIANTS)}, so it needs a mapping of overrides",
        )
        values = dict(given or {})
        found[name] = (
            read_settings(find_config(str(values.pop("config")))) if "config" in values else {}
        )
        if not with_files:  # their classes are still the arm's own choice
            found[name] = {k: v for k, v in found[name].items() if k.endswith(".class_path")}
        found[name] |= {"model.variant": name} if name in VARIANTS else {}
        found[name] |= checked(values, where)
        require("seed" not in found[name], f"{where}seeds are the study's, so that arms pair up")
    return {name: found[name] for name in in_paper_order(list(found))}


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
    """Seed by seed, so that a study cut short has whole seeds."""
    study, shared = config.study, settings_of(config)
    shared = {key: value for key, value in shared.items() if not key.startswith("study.")}
    arms, points = arm_overrides(study.arms), _axis_points(study.axes)
    count = len(arms) * len(points) * study.seeds
    require(count <= MAX_CELLS, f"study: {count:,} cells are over the limit of {MAX_CELLS:,}")
    cells = []
    seeds = range(config.seed, config.seed + study.seeds)
    for seed, (suffix, point), (arm, overrides) in itertools.product(
        seeds, points.items(), arms.items()
    ):
        try:
            own = build(shared, overrides, point, {"seed": seed})
        except InputError as error:
            raise InputError(f"arm {arm}{suffix}: {error}") from error
        shifted(study.shifts, own.data, "study.shifts")
        cells.append(Cell(arm + suffix, with_absolute_paths(own)))
    names = list(dict.fromkeys(cell.arm for cell in cells))
    try:
        between_arms = planned_pairs(study.contrasts, list(arms))
    except InputError:  # they may be by full name; if not, the same error follows below
        between_arms = []
    pairs = [(a + suffix, b + suffix) for suffix in points for a, b in between_arms]
    # A single arm, or contrasts by full name, compare along the axes.
    pairs = pairs or planned_pairs(study.contrasts, names)
    return cells, Plan(names, pairs, study.metric, study.margin, table=study.table)
