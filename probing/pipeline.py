"""Stimuli -> features -> scores, for each backbone and the floors."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from datamodules.batches import as_floats
from datamodules.drawn.stimuli import Images
from datamodules.support.errors import require
from probing.backbones import Backbone, open_backbone
from probing.backbones.floors import FLOORS, floor_features
from probing.device import pick_device
from probing.features.cache import Features, cache_folder
from probing.features.embedding import Embedder, embed_all, embedder
from probing.options import ProbeOptions
from probing.result import Result, Row
from probing.tasks import Tasks, drawn_tasks, own_tasks
from probing.tasks.base import Progress, quiet


def probe(
    backbone: str | Path | nn.Module,
    *,
    weights: str | Path | None = None,
    weights_key: str | None = None,
    labels: str | Path | None = None,
    pairs: str | Path | None = None,
    images: str | Path | None = None,
    **settings: Any,
) -> Result:
    """Measure binding in each layer of a model, beside the floors.

    `backbone` is a timm or Hugging Face name, a model's folder, or an nn.Module. The other
    arguments are the options of `mvba probe`, such as `layers=["block6"]` or `objects=[2, 4]`.
    """
    unknown = settings.keys() - {option.name for option in fields(ProbeOptions)}
    require(not unknown, f"unknown option {', '.join(sorted(unknown))}")
    options = ProbeOptions(**settings)
    files = [None if path is None else Path(path) for path in (labels, pairs, images)]
    tasks = own_tasks(options, *files) if labels or pairs else drawn_tasks(options)
    opened = open_backbone(backbone, options.layers, weights, weights_key)
    if isinstance(backbone, nn.Module) and options.device == "auto":  # it stays where it is
        return probe_all([opened], tasks, options)
    home = opened.device
    try:
        opened.module.to(pick_device(options.device))
        return probe_all([opened], tasks, options)
    finally:
        opened.module.to(home)


def probe_all(
    backbones: Sequence[Backbone],
    tasks: Tasks,
    options: ProbeOptions,
    progress: Progress = quiet,
    floors: bool = True,
) -> Result:
    cache = None if options.cache is None else cache_folder(options.cache)
    twins = [each.untrained(options.seed) for each in backbones if options.untrained]
    sources: dict[str | None, Embedder] = {}
    for each in [*backbones, *twins]:
        require(each.name not in (*sources, *FLOORS), f"backbone {each.name}: that name is taken")
        sources[each.name] = embedder(
            each, options.readout, options.layers, options.image_size, cache
        )
    if floors:
        sources[None] = lambda pixels: floor_features(as_floats(pixels))
    rows: dict[str, list[Row]] = {"layers": [], "pairs": []}
    for (name, embed), task in itertools.product(sources.items(), tasks):
        for model, features in _embedded(name, embed, task.images, progress):
            rows[task.table] += task.rows(model, features, options, progress)
    return Result.of(**rows, notes=[*tasks.notes, *(n for each in backbones for n in each.notes)])


def _embedded(
    name: str | None, embed: Embedder, images: Images, progress: Progress
) -> Iterable[tuple[str, Features]]:
    """A backbone's layers; or, with no name, each floor as a backbone of one layer."""
    step = partial(progress, f"{name or 'floors'}: embedding")
    features = embed_all(images, embed, lambda done: step(done, len(images)))
    return [(name, features)] if name else [(key, {key: x}) for key, x in features.items()]
