"""What needs no model: each floor's scores on the test set, and that set's hash."""

import hashlib

import pandas as pd
import torch
from torch import Tensor

from datamodules.scenes import SceneDataModule
from mvba.metrics.conjunctions import conjunction_scores
from mvba.metrics.floors import colour_components
from mvba.metrics.reconstruction import reconstruction_scores
from mvba.metrics.segmentation import segmentation_scores

_MEAN_IMAGE_SCENES = 8000


def test_set_hash(data: SceneDataModule) -> str:
    """Of its images and masks."""
    digest = hashlib.sha256()
    for batch in data.in_order("test"):
        for row, image in enumerate(batch.pixels):
            digest.update(image.numpy().tobytes())
            digest.update(b"" if batch.masks is None else batch.masks[row].numpy().tobytes())
    return digest.hexdigest()


def floor_means(data: SceneDataModule, pixels: bool, device: torch.device) -> dict[str, pd.Series]:
    """Each floor's mean scores on the test set."""
    device = torch.device("cpu") if device.type == "mps" else device  # it has no float64
    mean = _mean_image(data) if pixels else None
    found: dict[str, list[dict[str, Tensor]]] = {}
    for batch in data.in_order("test"):
        images, truth = batch.images, batch.masks
        if mean is not None:
            rebuilt = mean.expand_as(images)
            scores = reconstruction_scores(mean.to(device).expand_as(images), images.to(device))
            scores |= {} if truth is None else conjunction_scores(rebuilt, images, truth)
            found.setdefault("mean image", []).append(scores)
        if truth is not None:
            scores = segmentation_scores(colour_components(batch.pixels), truth)
            found.setdefault("colour components", []).append(scores)
    return {
        name: pd.Series({k: float(torch.cat([p[k] for p in parts]).nanmean()) for k in parts[0]})
        for name, parts in found.items()
    }


def _mean_image(data: SceneDataModule) -> Tensor | None:
    count = min(len(data.scenes("train")), _MEAN_IMAGE_SCENES)
    if not count:
        return None
    batches = data.in_order("train", limit=count)
    total = sum((batch.pixels.sum(0) for batch in batches), start=torch.zeros((), dtype=torch.long))
    return total.permute(2, 0, 1) / (255 * count)
