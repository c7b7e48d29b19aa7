"""Scores a model, and the two floors, on each image of a split."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules.module import Batch, SceneDataModule
from datamodules.scene import Split
from mvba.metrics.conjunctions import conjunction_scores
from mvba.metrics.floors import colour_components
from mvba.metrics.reconstruction import reconstruction_scores, slot_mse
from mvba.metrics.segmentation import VISIBLE, segmentation_scores
from mvba.model.network import MVBA, Decomposition
from mvba.training.ranks import gather, place
from probing.device import exact_float32

_MEAN_IMAGE_SCENES = 8000


@dataclass
class Scores:
    table: pd.DataFrame  # a row for each image; empty where a metric does not apply to it
    loss: float  # mean squared error in the units of the model's inputs
    alphas: dict[str, NDArray[np.float32]]  # of the slots that own a part of their image

    def means(self) -> dict[str, float]:
        return {str(key): float(value) for key, value in self.table.mean().items()}


@dataclass
class Scorer:
    """Works in float32 on the model's device. Under DDP, every rank must call `score`."""

    model: MVBA
    data: SceneDataModule
    cached: dict[Split, Callable[[Tensor], Tensor]] = field(default_factory=dict)

    def score(self, split: Split) -> Scores:
        parts = [self._score(split, batch) for batch in self.data.in_order(split, *place())]
        parts = sorted((p for rank in gather(parts) for p in rank), key=lambda p: p[0]["index"][0])
        table = _table(rows for rows, _ in parts)
        loss = float(table.pop("loss").mean(skipna=False))
        alphas = {name: np.concatenate([found[name] for _, found in parts]) for name in parts[0][1]}
        return Scores(table.dropna(axis=1, how="all"), loss, alphas)

    def _decompose(self, split: Split, batch: Batch) -> tuple[Tensor, Decomposition]:
        with torch.no_grad(), exact_float32():
            if split in self.cached:
                inputs = self.cached[split](batch.position)
            else:
                inputs = self.model.prepare(batch.images.to(self.model.mean)).cpu()
            size = batch.pixels.shape[1], batch.pixels.shape[2]
            return inputs, self.model.decompose_prepared(inputs, lambda ready: ready, size)

    def _score(self, split: Split, batch: Batch) -> tuple[dict[str, Any], dict[str, Any]]:
        (inputs, out), images = self._decompose(split, batch), batch.images
        scores = _image_scores(batch, out.reconstruction, out.masks.argmax(1))
        if out.features is not None:
            scores["feature_mse"] = (out.features - inputs).double().square().mean((1, 2, 3))
            scores["loss"] = scores["feature_mse"]
        elif out.reconstruction is not None and out.slot_images is not None:
            scores["slot_mse"] = slot_mse(out.slot_images, out.masks, images)
            error = (out.reconstruction - images) / self.model.std.cpu()
            scores["loss"] = error.double().square().mean((1, 2, 3))
        in_use = out.masks.mean((2, 3)) >= VISIBLE
        alphas = {"alpha_where": out.alpha_where, "alpha_what": out.alpha_what}
        return (
            {key: values.numpy() for key, values in scores.items()},
            {name: alpha[in_use].numpy() for name, alpha in alphas.items() if alpha is not None},
        )

    def examples(self, split: Split, indices: list[int]) -> dict[str, NDArray[Any]]:
        """What a report shows of these scenes."""
        batch = self.data.batch(split, indices)
        found = picture_arrays(batch.images, self._decompose(split, batch)[1])
        if batch.masks is not None:
            found["truth"] = batch.masks.numpy()
        return {"index": np.array(indices), **found}


def picture_arrays(images: Tensor, out: Decomposition) -> dict[str, NDArray[Any]]:
    """A decomposition as compact arrays; pictures and maps are 8-bit, with channels first."""
    found = {"segments": out.masks.argmax(1).short().numpy()}
    for name in ("image", "reconstruction", "masks", "slot_images", "where", "attention"):
        if (part := images if name == "image" else getattr(out, name)) is not None:
            found[name] = (part * 255).round().byte().numpy()
    for name in ("alpha_where", "alpha_what"):
        if (alpha := getattr(out, name)) is not None:
            found[name] = alpha.numpy()
    return found


def _image_scores(
    batch: Batch, rebuilt: Tensor | None, segments: Tensor | None
) -> dict[str, Tensor]:
    scores = {"index": batch.position}
    if rebuilt is not None:
        scores |= reconstruction_scores(rebuilt, batch.images)
    if batch.masks is not None and segments is not None:
        scores |= segmentation_scores(segments, batch.masks)
    if batch.masks is not None and rebuilt is not None:
        scores |= conjunction_scores(rebuilt, batch.images, batch.masks)
    return scores


def _table(parts: Iterable[dict[str, Any]]) -> pd.DataFrame:
    frames = [pd.DataFrame({key: np.asarray(v) for key, v in part.items()}) for part in parts]
    return pd.concat(frames).set_index("index")


def floors_and_hash(data: SceneDataModule, pixels: bool) -> tuple[dict[str, pd.Series], str]:
    """Each floor's mean scores on the test set, and a hash of its images and masks."""
    mean, digest = _mean_image(data) if pixels else None, hashlib.sha256()
    found: dict[str, list[dict[str, Tensor]]] = {}
    for batch in data.in_order("test"):
        for row, image in enumerate(batch.pixels):
            digest.update(image.numpy().tobytes())
            digest.update(b"" if batch.masks is None else batch.masks[row].numpy().tobytes())
        if mean is not None:
            scores = _image_scores(batch, mean.expand_as(batch.images), None)
            found.setdefault("mean image", []).append(scores)
        if batch.masks is not None:
            scores = _image_scores(batch, None, colour_components(batch.pixels))
            found.setdefault("colour components", []).append(scores)
    return {name: _table(parts).mean() for name, parts in found.items()}, digest.hexdigest()


def _mean_image(data: SceneDataModule) -> Tensor | None:
    count = min(len(data.scenes("train")), _MEAN_IMAGE_SCENES)
    if not count:
        return None
    batches = data.in_order("train", limit=count)
    total = sum((batch.pixels.sum(0) for batch in batches), start=torch.zeros((), dtype=torch.long))
    return total.permute(2, 0, 1) / (255 * count)
