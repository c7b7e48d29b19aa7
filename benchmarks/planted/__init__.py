"""For every verdict of every probing task, a model that must get it and one that must not."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.planted.items import write_dots, write_foils
from benchmarks.planted.models import Answers, Detour, Planted, Slots, Tokens, Towers, Vectors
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


CASES = {
    "objects": Case("objects", Vectors, {"single_images": 288, "surrogates": 0, "mlp": False}),
    "pairs": Case(
        "pairs", Vectors, {"variants": ["original"], "bags": 36, "layouts": 4, "pair_steps": 60}
    ),
    "ladder": Case("ladder", Vectors, {"bags": 12, "pair_steps": 60}),
    "patches": Case("patches", Tokens, {"patch_images": 120, "pair_steps": 20}),
    "captions": Case("captions", Towers, {"caption_objects": [2, 4]}),
    "properties": Case("properties", Slots, {"property_scenes": 200, "property_steps": 50}),
    "erasure": Case("erasure", Vectors, {}),
    "erasure, needed": Case("erasure", Detour, {}, verdict="needed"),
    "questions": Case("questions", Answers, {"question_objects": [2, 4]}),
    "interchange": Case("interchange", Answers, {}),
    "foils": Case("foils", Towers, {}, write_foils),
    "dots": Case("dots", Tokens, {}, write_dots),
}


class Outcome(NamedTuple):
    false_alarm: bool
    found: bool


def outcome(case: Case, seed: int) -> Outcome:
    """A model gets the verdict if any of its rows does. The seed draws stimuli and noise."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"tasks": [case.task], "seed": seed, "image_size": 64, "cache": None}
        items = case.write_items and case.write_items(Path(folder), seed)
        options, files = options_and_files({**settings, **case.settings, "items": items})
        tasks = choose_tasks(options, files)
        backbones = [open_backbone(case.model(binds, seed)) for binds in (False, True)]
        for backbone, name in zip(backbones, Outcome._fields, strict=True):
            backbone.name = name
        result = probe_all(backbones, tasks, options, with_baselines=False)

    (task,) = tasks
    table = getattr(result, task.table)
    with_verdict = set(table.loc[table[case.verdict or task.verdict], "backbone"])
    return Outcome(*(name in with_verdict for name in Outcome._fields))
