"""Stimuli -> features -> scores, for each backbone and the floors."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch import nn

from datamodules.utils.errors import require
from probing.backbones import Backbone, open_backbone
from probing.backbones.floors import FLOORS
from probing.device import pick_device
from probing.measures.units import compare_models
from probing.options import ProbeOptions
from probing.result import Result, Row
from probing.tasks import Tasks, choose_tasks
from probing.tasks.base import Progress, Subject, quiet


def probe(
    backbone: str | Path | nn.Module | Mapping[str, str | Path | nn.Module],
    *,
    weights: str | Path | None = None,
    weights_key: str | None = None,
    labels: str | Path | None = None,
    pairs: str | Path | None = None,
    images: str | Path | None = None,
    scenes: str | Path | None = None,
    **settings: Any,
) -> Result:
    """Measure binding in each layer of a model, beside the floors.

    `backbone` is a timm or Hugging Face name, a model's folder, or an nn.Module; or a mapping
    of several by name, which are then compared. The other arguments
    are the options of `mvba probe`, such as `layers=["block6"]` or `objects=[2, 4]`.
    """
    unknown = settings.keys() - {option.name for option in fields(ProbeOptions)}
    require(not unknown, f"unknown option {', '.join(sorted(unknown))}")
    options = ProbeOptions(**settings)
    files = [None if path is None else Path(path) for path in (labels, pairs, images, scenes)]
    tasks = choose_tasks(options, *files)
    given = backbone if isinstance(backbone, Mapping) else {"": backbone}
    require(weights is None or len(given) == 1, "weights are for one backbone")
    opened = []
    with ExitStack() as stack:
        for name, source in given.items():
            opened.append(each := open_backbone(source, options.layers, weights, weights_key))
            each.name = name or each.name
            if not isinstance(source, nn.Module) or options.device != "auto":
                stack.callback(each.module.to, each.device)
                each.module.to(pick_device(options.device))
        return probe_all(opened, tasks, options)


def probe_all(
    backbones: Sequence[Backbone],
    tasks: Tasks,
    options: ProbeOptions,
    progress: Progress = quiet,
    floors: bool = True,
) -> Result:
    models, names = [Subject(each, options, progress) for each in backbones], [*FLOORS]
    for each in backbones:
        require(each.name not in names, f"backbone {each.name}: that name is taken")
        names.append(each.name)
        for task in tasks:
            task.check(each)
    is_twinned = options.untrained or (floors and any(task.needs_untrained for task in tasks))
    twins = [Subject(x.untrained(options.seed), options, progress) for x in backbones if is_twinned]
    rows: dict[str, list[Row]] = defaultdict(list)
    for subject, task in itertools.product([*models, *twins], tasks):
        wants_twin = task.needs_untrained or (options.untrained and task.takes_untrained)
        if wants_twin or any(subject is model for model in models):
            rows[task.table] += task.measure(subject)
    for task in tasks if floors else ():
        rows[task.table] += task.floors(options, progress)
    if len(models) > 1 or tasks.further:
        every = list(itertools.chain(*rows.values()))
        rows["ranking"], rows["differences"] = compare_models(every, [x.name for x in backbones])
    return Result.of(rows, [*tasks.notes, *(note for each in backbones for note in each.notes)])
