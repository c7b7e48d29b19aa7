"""The paper's "feature bleeding", counted: objects reconstructed in another object's colour."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CONJUNCTION_KEYS = ("conjunction_error", "miss_rate")


def conjunction_scores(reconstructed: Tensor, images: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Matches each visible object's mean reconstructed colour to the nearest colour of its scene.

    `conjunction_error` is the share that get another object's colour, and `miss_rate` the share
    that get the background's.

    A model that draws nothing makes no conjunction error, so the two are read together.
    Both are NaN unless the scene is flat and has at least two object colours.
    """
    arrays = (x.flatten(-2).contiguous().numpy() for x in (reconstructed, images, truth))
    rows = [_errors(*each) for each in zip(*arrays, strict=True)]
    return dict(zip(CONJUNCTION_KEYS, torch.tensor(rows, dtype=torch.float64).T, strict=True))


def _errors(
    reconstructed: NDArray[np.floating], image: NDArray[np.floating], truth: NDArray[np.integer]
) -> tuple[float, float]:
    """Returns the shares of objects in another's colour and in the background's.

    Colours are 3 x N, and `truth` is N long.
    """
    if truth.min() < 0:
        counted = truth >= 0
        reconstructed = reconstructed[:, counted]
        image = image[:, counted]
        truth = truth[counted]
    if not len(truth) or truth.min() > 0:
        return np.nan, np.nan
    if truth.max() > 255:
        truth = np.unique(truth, return_inverse=True)[1]
    truth = truth.astype(np.intp)
    areas = np.bincount(truth)
    example = np.zeros(len(areas), np.intp)  # a pixel of each label
    example[truth] = np.arange(len(truth))
    colours = image[:, example[areas > 0]].T  # the background's, then each visible object's
    is_flat = np.array_equal(image[:, example].take(truth, axis=1), image)
    if not is_flat or (colours[1:] == colours[1:2]).all():
        return np.nan, np.nan
    sums = np.stack([np.bincount(truth, channel) for channel in reconstructed], 1)
    means = (sums[areas > 0] / areas[areas > 0, None])[1:]
    nearest = np.square(means[:, None] - colours).sum(2).argmin(1)
    wrong = (colours[nearest] != colours[1:]).any(1)
    return float((wrong & (nearest > 0)).mean()), float((wrong & (nearest == 0)).mean())
