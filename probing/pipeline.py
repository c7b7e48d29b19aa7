"""Stimuli -> features -> scores, for each backbone and the baselines."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from datamodules.utils.errors import require
from probing.backbones import Backbone, open_backbone
from probing.backbones.baselines import BASELINES
from probing.device import pick_device
from probing.measures.units import compare_models
from probing.options import ProbeOptions, options_and_files
from probing.plotting.words import listed
from probing.result import Result, Row
from probing.tasks import ask_questions, choose_tasks
from probing.tasks.base import Progress, Subject, Task, quiet


def probe(
    backbone: str | Path | nn.Module | Mapping[str, str | Path | nn.Module],
    *,
    weights: str | Path | None = None,
    weights_key: str | None = None,
    labels: str | Path | None = None,
    pairs: str | Path | None = None,
    images: str | Path | None = None,
    scenes: str | Path | None = None,
    items: str | Path | None = None,
    **settings: Any,
) -> Result:
    """Measures binding in each layer of a model, beside the baselines.

    Args:
        backbone: A timm or Hugging Face name, a model's folder, or an nn.Module. A mapping of
            several by name ranks them.
        weights: A file of weights for the backbone.
        weights_key: Which model of that file to take, such as "teacher".
        labels: A CSV file of your images and their concepts, for the task `objects`.
        pairs: A CSV file of your pairs of images, for the task `pairs`.
        images: The folder of the images that those files name.
        scenes: Stored scenes with masks, for `patches` and `properties`.
        items: A published test, for `foils` or `dots`.
        **settings: The options of `mvba probe`, such as `tasks=["bits"]` or `layers=["block6"]`.

    Returns:
        A table for each task, as in `result.bits`.
    """
    files = {"labels": labels, "pairs": pairs, "images": images, "scenes": scenes, "items": items}
    options, own_files = options_and_files(settings | files)
    tasks = choose_tasks(options, own_files)
    given = backbone if isinstance(backbone, Mapping) else {"": backbone}
    require(weights is None or len(given) == 1, "weights are for one backbone")
    backbones = []
    with ExitStack() as stack:
        for name, source in given.items():
            opened = open_backbone(
                source, options.layers, weights, weights_key, ask_questions(tasks)
            )
            opened.name = name or opened.name
            if not isinstance(source, nn.Module) or options.device != "auto":
                stack.callback(opened.module.to, opened.device)
                opened.module.to(pick_device(options.device))
            backbones.append(opened)
        return probe_all(backbones, tasks, options)


def probe_all(
    backbones: Sequence[Backbone],
    tasks: list[Task],
    options: ProbeOptions,
    progress: Progress = quiet,
    with_baselines: bool = True,
) -> Result:
    """Runs each task on each backbone and on the baselines, and ranks the backbones."""
    names: list[str] = []
    for backbone in backbones:
        is_free = backbone.name not in (*names, *BASELINES)
        require(is_free, f"backbone {backbone.name}: that name is taken")
        names.append(backbone.name)
        for task in tasks:
            task.check(backbone)

    rows: dict[str, list[Row]] = defaultdict(list)
    notes = [note for task in tasks for note in task.notes]
    ranking_options = options
    if options.readout == "auto" and len({repr(backbone.module) for backbone in backbones}) > 1:
        ranking_options = replace(options, readout="set")
        if ranked := [task.table for task in tasks if task.ranks_by_readout]:
            notes.append(f"In {listed(ranked)}, all models get the same readout, which is set.")

    def measure(backbone: Backbone, some_tasks: Iterable[Task]) -> None:
        for task in some_tasks:
            own_options = ranking_options if task.ranks_by_readout else options
            rows[task.table] += task.measure(Subject(backbone, own_options, progress, notes))

    for backbone in backbones:
        measure(backbone, tasks)
    for_untrained = [
        task
        for task in tasks
        if (task.needs_untrained and with_baselines) or (task.takes_untrained and options.untrained)
    ]
    for backbone in backbones if for_untrained else ():
        measure(backbone.untrained(options.seed), for_untrained)
    for task in tasks if with_baselines else ():
        rows[task.table] += task.baselines(options, progress)
    for task in tasks:
        task.judge(rows[task.table])

    if len(backbones) > 1 or {task.table for task in tasks} - {"layers", "pairs"}:
        ranking, differences = compare_models(itertools.chain(*rows.values()), names)
        for task in tasks:
            scores = task.further_scores([x for x in rows[task.table] if x["backbone"] in names])
            ranking += sorted(scores, key=lambda row: -row["score"])
        rows |= {"ranking": ranking, "differences": differences}
    return Result.of(rows, [*notes, *(note for x in backbones for note in x.notes)])
