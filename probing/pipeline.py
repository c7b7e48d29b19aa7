"""Stimuli -> features -> scores, for each backbone and the floors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from datamodules.errors import require
from datamodules.module import as_floats
from datamodules.pairs import CONTROLS
from datamodules.stimuli import Images
from probing.arrays import Design
from probing.backbones import Backbone, open_backbone
from probing.backbones.floors import FLOORS, floor_features
from probing.behaviour import pair_scores
from probing.cache import Features, cache_folder
from probing.device import pick_device
from probing.embedding import Embedder, embed_all, embedder
from probing.holm import holm
from probing.measure import ALPHA, measure
from probing.options import ProbeOptions
from probing.result import Result, Row
from probing.tasks import PairTask, Tasks, drawn_tasks, own_tasks

Progress = Callable[[str, int, int], None]
"""Gets what is being done, how much of it is done, and how much there is."""


def _quiet(task: str, done: int, total: int) -> None:
    pass


def probe(
    backbone: str | Path | nn.Module,
    *,
    weights: str | Path | None = None,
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
    opened = open_backbone(backbone, options.layers, weights)
    if (
        not isinstance(backbone, nn.Module) or options.device != "auto"
    ):  # a module stays where it is
        opened.module.to(pick_device(options.device))
    return probe_all([opened], tasks, options)


def probe_all(
    backbones: Sequence[Backbone],
    tasks: Tasks,
    options: ProbeOptions,
    progress: Progress = _quiet,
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
    layers, pairs = list[Row](), list[Row]()
    for name, embed in sources.items():
        if tasks.singles:
            for model, features in _embedded(name, embed, tasks.singles[0], "objects", progress):
                layers += layer_rows(model, features, tasks.singles[1], options, progress)
        for task in tasks.pairs:
            for model, features in _embedded(name, embed, task.images, "pairs", progress):
                pairs += _pair_rows(model, features, task, options, progress)
    return Result.of(layers, pairs, [*tasks.notes, *(n for each in backbones for n in each.notes)])


def _embedded(
    name: str | None, embed: Embedder, images: Images, kind: str, progress: Progress
) -> Iterable[tuple[str, Features]]:
    """A backbone's layers; or, with no name, each floor as a backbone of one layer."""
    step = partial(progress, f"{name or 'floors'}: embedding {kind}")
    features = embed_all(images, embed, lambda done: step(done, len(images)))
    return [(name, features)] if name else [(key, {key: x}) for key, x in features.items()]


def layer_rows(
    name: str,
    features: Mapping[str, Any],
    design: Design,
    options: ProbeOptions,
    progress: Progress = _quiet,
) -> list[Row]:
    """`bound` is corrected over the layers, by Holm's method."""
    rows, count = list[Row](), len(features)
    settings = options.seed, options.l2, options.surrogates, options.mlp
    for at, (layer, values) in enumerate(features.items(), 1):
        found = measure(values, design, f"{name}, layer {layer}", *settings, max(1999, 100 * count))
        rows.append({"backbone": name, "layer": layer, **vars(found), "depth": at / count})
        progress(f"{name}: linear probes", at, count)
    adjusted = holm([row["p"] for row in rows])
    return [row | {"p_holm": p, "bound": p <= ALPHA} for row, p in zip(rows, adjusted, strict=True)]


def _pair_rows(
    name: str, features: Features, task: PairTask, options: ProbeOptions, progress: Progress
) -> list[Row]:
    rows = []
    for done, (variant, (train, test)) in enumerate(task.variants.items(), 1):
        scores = pair_scores(
            features, train, test, options.pair_rank, options.pair_steps, options.seed
        )
        about = {"backbone": name, "variant": variant, "objects": task.objects}
        about |= {"control": variant in CONTROLS, "test_pairs": len(test.a)}
        for at, (layer, found) in enumerate(scores.items(), 1):
            rows.append({"layer": layer, "depth": at / len(scores), **about, **found})
        progress(f"{name}: pair probes", done, len(task.variants))
    return rows
