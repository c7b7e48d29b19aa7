"""Any loader's batch, in the one form that the module and the callbacks work on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from datamodules.batches import Batch
from datamodules.support.errors import require
from mvba.model.network import checked_images


class Examples(NamedTuple):
    images: Tensor  # B x 3 x H x W in [0, 1]
    masks: Tensor | None  # B x H x W, the true ones. Training never looks at them.
    position: Tensor  # B: each scene's index in its split; all 0 from a loader of the user's
    inputs: Tensor | None = None  # the model's inputs, where they were stored
    lessons: Tensor | None = None  # the teacher's labels, likewise


def as_examples(batch: Any) -> Examples:
    """From a `Batch`, images alone, (images, masks), or a mapping with `image` and `mask`.

    Class labels in the place of masks, as torchvision's data sets give them, are left out.
    """
    if isinstance(batch, Examples):
        return batch
    if isinstance(batch, Batch):
        return Examples(batch.images, batch.masks, batch.position)
    if isinstance(batch, Mapping):
        batch = [batch.get(name, batch.get(f"{name}s")) for name in ("image", "mask")]
    images, masks, *_ = (*batch, None) if isinstance(batch, tuple | list) else (batch, None)
    require(
        isinstance(images, Tensor),
        "a batch must be images, (images, masks), or a mapping with `image` and `mask`",
    )
    images = checked_images(images)
    if not isinstance(masks, Tensor) or masks.ndim < 3:
        masks = None
    else:
        masks, due = masks.squeeze(1), (len(images), *images.shape[2:])
        require(
            masks.shape == due and not masks.is_floating_point(),
            f"masks must be whole numbers of shape {due}, not {masks.dtype} {tuple(masks.shape)}",
        )
    return Examples(images, masks, torch.zeros(len(images), dtype=torch.long))
