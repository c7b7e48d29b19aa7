"""Segmentation without learning, which a model has to be set beside."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor


def colour_components(pixels: Tensor) -> Tensor:
    """Regions of equal colour that share sides: B x H x W x 3, uint8 -> labels B x H x W."""
    count, height, width, _ = pixels.shape
    colour = pixels.numpy().astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
    # At twice the size, the cell between two pixels is set where they are alike.
    joined = np.zeros((count, 2 * height - 1, 2 * width - 1), bool)
    joined[:, ::2, ::2] = True
    joined[:, ::2, 1::2] = colour[:, :, 1:] == colour[:, :, :-1]
    joined[:, 1::2, ::2] = colour[:, 1:] == colour[:, :-1]
    return torch.from_numpy(np.stack([ndimage.label(x)[0][::2, ::2] - 1 for x in joined])).long()
