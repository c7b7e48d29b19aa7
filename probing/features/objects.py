"""A model's slots for some scenes, beside the true objects and their properties."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from datamodules.batches import as_floats
from datamodules.sample import Scene, SceneSet
from datamodules.utils.errors import require
from probing.backbones import Backbone
from probing.features.cache import Features
from probing.features.embedding import require_finite

_SCENES_AT_ONCE = 100
_MASKS = "masks of the slots"


@dataclass
class SlotScenes:
    """N scenes. Only the objects that show are listed."""

    layer: str
    slots: Tensor  # N x K x D
    objects: list[list[dict[str, Any]]]  # the properties of each scene's objects
    overlaps: list[Tensor] | None  # each scene's IoU, objects x K; None if there are no masks
    geometry: Tensor | None  # N x K x 3: the centre and the size of each slot's mask


def read_slots(
    backbone: Backbone,
    scenes: SceneSet,
    count: int,
    store: Callable[[Tensor, Callable[[], Features]], Features],
    progress: Callable[[int], None],
) -> SlotScenes:
    """Reads the slots and objects of the first `count` scenes, which must have masks."""
    slots = []
    objects: list[list[dict[str, Any]]] = []
    overlaps = []
    geometry = []
    for first in range(0, count, _SCENES_AT_ONCE):
        some = [scenes[index] for index in range(first, min(count, first + _SCENES_AT_ONCE))]
        pixels = torch.from_numpy(np.stack([scene.image for scene in some]))
        features = dict(store(pixels, partial(_slots_and_labels, backbone, pixels)))
        labels = features.pop(_MASKS, None)
        require_finite(features, backbone.name)
        layer, values = features.popitem()
        slots.append(values)
        objects += map(_visible_objects, some)
        if labels is not None:
            for scene, own in zip(some, labels, strict=True):
                masks = own.numpy() == np.arange(values.shape[1])[:, None, None]
                overlaps.append(_overlaps(np.asarray(scene.mask), masks))
                geometry.append([_centre_and_size(mask) for mask in masks])
        progress(first + len(some))
    require(
        len({values.shape[1] for values in slots}) == 1,
        f"properties: {backbone.name} does not give the same number of slots for all images",
    )
    has_masks = bool(overlaps)
    shapes = torch.tensor(geometry).float() if has_masks else None
    return SlotScenes(layer, torch.cat(slots), objects, overlaps if has_masks else None, shapes)


def _slots_and_labels(backbone: Backbone, pixels: Tensor) -> Features:
    layer, slots, masks = backbone.slots_and_masks(as_floats(pixels))
    features = {layer: slots.float().cpu()}
    if masks is None:
        return features
    if masks.ndim == 3 and 0 <= masks.min() <= masks.max() < slots.shape[1]:
        masks = F.one_hot(masks.long(), slots.shape[1]).movedim(3, 1)
    if masks.ndim == 4 and masks.shape[1] == slots.shape[1]:
        require_finite({"masks": masks}, backbone.name)
        masks = F.interpolate(masks.float(), pixels.shape[1:3], mode="bilinear")
        features[_MASKS] = masks.argmax(1).short().cpu()
    return features


def _labels(mask: NDArray[np.integer]) -> list[int]:
    return list(np.unique(mask[mask > 0]).tolist())


def _visible_objects(scene: Scene) -> list[dict[str, Any]]:
    """Returns what the data states of each object.

    Its mask gives its place, and its size if need be.
    """
    mask = np.asarray(scene.mask)
    objects = []
    for label in _labels(mask):
        x, y, size = _centre_and_size(mask == label)
        properties = _stated(scene, label - 1)
        objects.append({**properties, "size": properties.get("size", size), "place": (x, y)})
    return objects


def _stated(scene: Scene, index: int) -> Mapping[str, Any]:
    if scene.objects:
        return scene.objects[index].properties
    if scene.properties:
        return scene.properties[index]
    return {"class": scene.classes[index]} if scene.classes else {}


def _centre_and_size(mask: NDArray[np.bool_]) -> tuple[float, float, float]:
    """Returns a mask's centre and size, in shares of the image's side.

    The size is the root of the area.
    """
    rows, columns = np.nonzero(mask)
    if not len(rows):
        return 0.5, 0.5, 0.0
    side = len(mask)
    return float(columns.mean() / side), float(rows.mean() / side), len(rows) ** 0.5 / side


def _overlaps(truth: NDArray[np.integer], masks: NDArray[np.bool_]) -> Tensor:
    """Returns the IoU of each object with each of the masks, which are K x H x W."""
    if masks.shape[1:] != truth.shape:
        nearest = (np.arange(len(truth)) + 0.5) * masks.shape[1] // len(truth)
        masks = masks[:, nearest.astype(int)][:, :, nearest.astype(int)]
    objects = torch.from_numpy(truth.ravel() == np.array(_labels(truth))[:, None]).float()
    segments = torch.from_numpy(masks & (truth >= 0)).flatten(1).float()
    shared = objects @ segments.T
    return shared / (objects.sum(1)[:, None] + segments.sum(1) - shared)
