"""What needs no training: each floor's scores on the test set, and that set's hash."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules.batches import Batch
from datamodules.sample import Split
from datamodules.scenes import SceneDataModule
from mvba.metrics import floors
from mvba.metrics.conjunctions import conjunction_scores
from mvba.metrics.reconstruction import reconstruction_scores
from mvba.metrics.segmentation import at_size, protocol_scores, segmentation_scores
from mvba.model.teacher import POWER
from mvba.module import MVBAModule

_MEAN_IMAGE_SCENES, _TUNING_SCENES = 8000, 40
_ALONG_EDGES = ("colour components", "colour regions")  # no step could fit them closer
Floor = Callable[[Batch], Tensor]
"""Gives labels B x H x W, or soft masks B x K x h x w."""


def test_set_hash(data: SceneDataModule) -> str:
    """Of its images and masks."""
    digest = hashlib.sha256()
    for batch in data.in_order("test"):
        for row, image in enumerate(batch.pixels):
            digest.update(image.numpy().tobytes())
            digest.update(b"" if batch.masks is None else batch.masks[row].numpy().tobytes())
    return digest.hexdigest()


def floor_means(module: MVBAModule, data: SceneDataModule) -> tuple[pd.DataFrame, dict[str, str]]:
    """Each floor's mean scores on the test set, and the setting that validation chose for it."""
    found, settings = dict[str, pd.Series](), {}
    if not module.model.backbone and len(data.scenes("train")):
        found["mean image"] = _means(_of_mean_image(data, module.device))
    if data.batch("test", [0]).masks is None:
        return pd.DataFrame(found), {}
    recipe = module.model.recipe
    steps = 0.0 if module.model.backbone else recipe.colour_noise, recipe.smoothing
    for name, candidates in _candidates(module, data).items():
        settings[name] = best = _choose(candidates, data)
        if any(steps) and name not in _ALONG_EDGES:
            label = ", ".join(filter(None, [best, "fitted to the pixels"]))
            candidates = {label: partial(_fitted, candidates[best], *steps), best: candidates[best]}
            settings[name] = _choose(candidates, data)
        found[name] = _means(_scores(candidates[settings[name]], data, "test"))
    return pd.DataFrame(found), settings


def _fitted(floor: Floor, colour_noise: float, smoothing: int, batch: Batch) -> Tensor:
    return floors.fitted(floor(batch), batch.images, colour_noise, smoothing)


def _candidates(module: MVBAModule, data: SceneDataModule) -> dict[str, dict[str, Floor]]:
    """Each floor under each of its settings. The first is taken if there is no validation set."""
    slots = module.config.model.slots

    def on_pixels(method: Callable[..., Tensor], *settings: float) -> Floor:
        return lambda batch: method(batch.pixels, *settings)

    def features(batch: Batch) -> Tensor:
        examples = module.transfer_batch_to_device(batch, module.device, 0)
        return F.normalize(module.inputs_of(examples).cpu(), dim=1)

    def on_features(mean: Tensor | float, method: str, power: float, batch: Batch) -> Tensor:
        centred = F.normalize(features(batch) - mean, dim=1)
        return floors.feature_clusters(centred, slots, method, power)

    def on_attention(method: str, power: float, batch: Batch) -> Tensor:
        rows = module.attention_of(batch).mT.unflatten(2, (module.model.side, -1))
        return floors.feature_clusters(rows, slots, method, power)

    found = {
        "colour components": {"": on_pixels(floors.colour_components)},
        "colour regions": {
            f"tolerance {n}": on_pixels(floors.colour_components, n) for n in (32, 8, 16, 64, 120)
        },
        "colour k-means": {
            f"place {x}": on_pixels(floors.colour_and_place, slots, x) for x in (0.2, 0.05, 0.5, 1)
        },
    }
    if module.model.backbone:
        means: dict[str, Tensor | float] = {"as they are": 0.0}
        if len(data.scenes("val")):
            sample = torch.cat(list(map(features, data.in_order("val", limit=_TUNING_SCENES))))
            means["centred"] = sample.mean((0, 2, 3), keepdim=True)
        for method in ("k-means", "linkage"):
            found[f"feature {method}"] = {
                name: partial(on_features, mean, method, 1.0) for name, mean in means.items()
            }
        found["feature Ward"] = {
            f"{name}, size to the power {power}": partial(on_features, mean, "Ward", power)
            for name, mean in means.items()
            for power in (1.0, 0.5)
        }
    if module.model.is_taught:
        found["attention linkage"] = {"": partial(on_attention, "linkage", 1.0)}
        found["attention Ward"] = {
            f"size to the power {POWER}": partial(on_attention, "Ward", POWER)
        }
    return found


def _choose(candidates: dict[str, Floor], data: SceneDataModule) -> str:
    if len(candidates) == 1 or not len(data.scenes("val")):
        return next(iter(candidates))
    means = {n: _means(_scores(f, data, "val", _TUNING_SCENES)) for n, f in candidates.items()}
    return max(means, key=lambda name: means[name][["fg_ari", "mbo"]].sum())


def _scores(
    floor: Floor, data: SceneDataModule, split: Split, limit: int | None = None
) -> Iterator[dict[str, Tensor]]:
    for batch in data.in_order(split, limit=limit):
        assert batch.masks is not None
        segments = at_size(floor(batch), batch.masks)
        classes = data.classes(split, batch.position) if data.options.extra_scores else []
        extra = protocol_scores(segments, batch.masks, classes, data.options.extra_scores)
        yield segmentation_scores(segments, batch.masks) | extra


def _means(scores: Iterator[dict[str, Tensor]]) -> pd.Series:
    parts = list(scores)
    return pd.Series({key: float(torch.cat([p[key] for p in parts]).nanmean()) for key in parts[0]})


def _of_mean_image(data: SceneDataModule, device: torch.device) -> Iterator[dict[str, Tensor]]:
    device = torch.device("cpu") if device.type == "mps" else device  # it has no float64
    count = min(len(data.scenes("train")), _MEAN_IMAGE_SCENES)
    sums = (batch.pixels.sum(0) for batch in data.in_order("train", limit=count))
    mean = sum(sums, start=torch.zeros((), dtype=torch.long)).permute(2, 0, 1) / (255 * count)
    for batch in data.in_order("test"):
        images, truth = batch.images, batch.masks
        scores = reconstruction_scores(mean.to(device).expand_as(images), images.to(device))
        if truth is not None and truth.shape[1:] == images.shape[2:]:
            scores |= conjunction_scores(mean.expand_as(images), images, truth)
        yield scores
