"""For every verdict of every probing task, a model that must get it and one that must not."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.planted.items import write_dots, write_foils
from benchmarks.planted.models import (
    Answers,
    BiasedTowers,
    Cells,
    Checksum,
    Detour,
    Planted,
    Slots,
    Sometimes,
    Squares,
    Textures,
    Tokens,
    Towers,
    Vectors,
)
from probing.backbones import open_backbone
from probing.options import options_and_files
from probing.pipeline import probe_all
from probing.tasks import choose_tasks


class Case(NamedTuple):
    task: str
    model: type[Planted]
    settings: Mapping[str, Any]  # smaller than the defaults, so the power is a lower bound
    write_items: Callable[[Path, int], Path] | None = None
    verdict: str | None = None  # if it is not the task's first


_PAIRS = {"variants": ["original"], "bags": 36, "layouts": 4, "pair_steps": 60}
_BITS = {"stimuli": ["cored"], "bit_scenes": 240, "bit_steps": 60}
_PROPERTIES = {"property_scenes": 200, "property_steps": 50}
_CAPTIONS = {"caption_objects": [2, 4], "caption_trials": 32}
CASES = {
    "objects": Case("objects", Vectors, {"single_images": 288, "surrogates": 0, "mlp": False}),
    "bits": Case("bits", Textures, _BITS),
    "bits, cells": Case("bits", Cells, _BITS),
    "bits, right 65%": Case("bits", Sometimes, _BITS),
    "pairs": Case("pairs", Vectors, _PAIRS),
    "pairs, cored": Case("pairs", Textures, _PAIRS | {"stimuli": ["cored"]}),
    "pairs, cells": Case("pairs", Cells, _PAIRS | {"readout": "set"}),
    "ladder": Case("ladder", Vectors, {"bags": 12, "pair_steps": 60}),
    "patches": Case("patches", Tokens, {"patch_images": 120, "pair_steps": 20}),
    "captions": Case("captions", Towers, _CAPTIONS),
    "captions, biased": Case("captions", BiasedTowers, _CAPTIONS),
    "captions, right 65%": Case("captions", Sometimes, {"caption_objects": [2]}),
    "properties": Case("properties", Slots, _PROPERTIES),
    "properties, squares": Case("properties", Squares, _PROPERTIES),
    "erasure": Case("erasure", Vectors, {}),
    "erasure, needed": Case("erasure", Detour, {}, verdict="needed"),
    "questions": Case("questions", Answers, {"question_objects": [2, 4], "question_trials": 16}),
    "questions, right 65%": Case("questions", Sometimes, {"question_objects": [2]}),
    "interchange": Case("interchange", Answers, {}),
    "interchange, checksum": Case("interchange", Checksum, {}),
    "foils": Case("foils", Towers, {}, write_foils),
    "dots": Case("dots", Tokens, {}, write_dots),
}
RIVALS_ONLY = {
    "bits, tethered": Case("bits", Textures, _BITS | {"stimuli": ["tethered"]}),
    "pairs, tethered": Case("pairs", Textures, _PAIRS | {"stimuli": ["tethered"]}),
}
"""Cases without a binder, since no planted model traces a cord."""


class Outcome(NamedTuple):
    false_alarm: bool
    found: bool


def outcome(case: Case, seed: int, has_binder: bool = True) -> Outcome:
    """Probes the case's two planted models, and returns which of them got the verdict.

    A model gets the verdict if any of its rows does. The seed draws stimuli and noise.
    """
    with tempfile.TemporaryDirectory() as folder:
        settings = {"tasks": [case.task], "seed": seed, "image_size": 64, "cache": None}
        items = case.write_items and case.write_items(Path(folder), seed)
        options, files = options_and_files({**settings, **case.settings, "items": items})
        tasks = choose_tasks(options, files)
        kinds = (False, True) if has_binder else (False,)
        backbones = [open_backbone(case.model(binds, seed)) for binds in kinds]
        for backbone, name in zip(backbones, Outcome._fields, strict=False):
            backbone.name = name
        result = probe_all(backbones, tasks, options, with_baselines=False)

    (task,) = tasks
    table = getattr(result, task.table)
    with_verdict = set(table.loc[table[case.verdict or task.verdict], "backbone"])
    return Outcome(*(name in with_verdict for name in Outcome._fields))
