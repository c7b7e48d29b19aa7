"""Segmentation without learning, which a model has to be set beside."""

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor


def colour_components(pixels: Tensor) -> Tensor:
    """Regions of equal colour that share sides: B x H x W x 3 -> labels B x H x W."""
    _, height, width, _ = pixels.shape
    cell, labels = np.arange(height * width).reshape(height, width), []
    for image in pixels.numpy():
        right, below = (image[:, 1:] == image[:, :-1]).all(2), (image[1:] == image[:-1]).all(2)
        start = np.concatenate([cell[:, :-1][right], cell[:-1][below]])
        end = np.concatenate([cell[:, 1:][right], cell[1:][below]])
        graph = coo_array((np.ones(len(start)), (start, end)), shape=(cell.size, cell.size))
        labels.append(connected_components(graph, directed=False)[1].reshape(height, width))
    return torch.from_numpy(np.stack(labels)).long()
