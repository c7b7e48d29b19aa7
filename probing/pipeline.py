"""Stimuli -> features -> scores, for each backbone and the baselines."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from datamodules.utils.errors import require
from probing.backbones import Backbone, open_backbone
from probing.backbones.baselines import BASELINES
from probing.device import pick_device
from probing.measures.units import compare_models
from probing.options import ProbeOptions, options_and_files
from probing.result import Result, Row
from probing.tasks import Tasks, choose_tasks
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
    """Measure binding in each layer of a model, beside the baselines.

    `backbone` is a timm or Hugging Face name, a model's folder, or an nn.Module; or a mapping
    of several by name, which are then compared. The other arguments
    are the options of `mvba probe`, such as `layers=["block6"]` or `objects=[2, 4]`.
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
                source, options.layers, weights, weights_key, tasks.ask_questions
            )
            opened.name = name or opened.name
            if not isinstance(source, nn.Module) or options.device != "auto":
                stack.callback(opened.module.to, opened.device)
                opened.module.to(pick_device(options.device))
            backbones.append(opened)
        return probe_all(backbones, tasks, options)


def probe_all(
    backbones: Sequence[Backbone],
    tasks: Tasks,
    options: ProbeOptions,
    progress: Progress = quiet,
    with_baselines: bool = True,
) -> Result:
    names: list[str] = []
    for backbone in backbones:
        is_free = backbone.name not in (*names, *BASELINES)
        require(is_free, f"backbone {backbone.name}: that name is taken")
        names.append(backbone.name)
        for task in tasks:
            task.check(backbone)

    rows: dict[str, list[Row]] = defaultdict(list)
    notes = list(tasks.notes)

    def measure(backbone: Backbone, some_tasks: Iterable[Task]) -> None:
        subject = Subject(backbone, options, progress, notes)
        for task in some_tasks:
            rows[task.table] += task.measure(subject)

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

    if len(backbones) > 1 or tasks.further:
        ranking, differences = compare_models(itertools.chain(*rows.values()), names)
        for task in tasks:
            scores = task.further_scores([x for x in rows[task.table] if x["backbone"] in names])
            ranking += sorted(scores, key=lambda row: -row["score"])
        rows |= {"ranking": ranking, "differences": differences}
    return Result.of(rows, [*notes, *(note for x in backbones for note in x.notes)])
