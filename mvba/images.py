"""Checks the images that a caller passes to a model."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from datamodules.readers.images import to_rgb
from datamodules.utils.errors import require


def checked_images(images: Any) -> Tensor:
    """Returns a batch of images in [0, 1], and refuses what is not one."""
    if isinstance(images, Image.Image):
        pixels = torch.tensor(np.asarray(to_rgb(images)))  # H x W x 3
        return pixels.permute(2, 0, 1)[None] / 255
    batch = torch.as_tensor(images)
    require(
        batch.ndim == 4 and batch.shape[1] == 3 and batch.numel(),
        f"images must be B x 3 x H x W, not {tuple(batch.shape)}",
    )
    require(
        batch.is_floating_point() and batch.min() >= -0.01 and batch.max() <= 1.01,
        "images must be floats in [0, 1]; divide 8-bit pixels by 255, and do not normalise them",
    )
    return batch
