"""Brings a model's segments to the size of the picture that it saw a part of."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datamodules.sample import IGNORE
from mvba.models.decomposition import Decomposition


def segments_in(
    result: Decomposition, image: Image.Image, box: tuple[int, int, int, int]
) -> NDArray[np.integer]:
    """Returns the labels of an image of which the model saw `box`. The rest is IGNORE."""
    left, top, right, bottom = box
    segments = np.full((image.height, image.width), IGNORE)
    segments[top:bottom, left:right] = _segments_at(result, (right - left, bottom - top))
    return segments


def _segments_at(result: Decomposition, size: tuple[int, int]) -> NDArray[np.integer]:
    """Returns the first image's labels at this width and height.

    Masks are enlarged one at a time.
    """
    if result.labels is not None:
        labels = Image.fromarray(result.labels[0].int().numpy())
        return np.asarray(labels.resize(size, Image.Resampling.NEAREST))
    highest = np.zeros(size[::-1], np.float32)
    segments = np.zeros(size[::-1], np.int32)
    for label, mask in enumerate(result.masks[0].numpy()):
        enlarged = np.asarray(Image.fromarray(mask).resize(size, Image.Resampling.BILINEAR))
        segments[enlarged > highest] = label
        np.maximum(highest, enlarged, out=highest)
    return segments
