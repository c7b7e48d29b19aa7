"""The paper's "feature bleeding", counted: objects rebuilt in another object's colour."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CONJUNCTION_KEYS = ("conjunction_error", "miss_rate")


def conjunction_scores(rebuilt: Tensor, images: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """The share of visible objects whose mean rebuilt colour is nearest to another object's
    colour (`conjunction_error`) or to the background's (`miss_rate`).

    A model that draws nothing makes no conjunction error, so the two are read together.
    Both are NaN unless the scene is flat and has at least two object colours.
    """
    rows = [
        _errors(guess.flatten(1).T.numpy(), image.flatten(1).T.numpy(), labels.flatten().numpy())
        for guess, image, labels in zip(rebuilt, images, truth, strict=True)
    ]
    return dict(zip(CONJUNCTION_KEYS, torch.tensor(rows, dtype=torch.float64).T, strict=True))


def _errors(
    rebuilt: NDArray[np.floating], image: NDArray[np.floating], truth: NDArray[np.integer]
) -> tuple[float, float]:
    counted = truth >= 0
    labels, first, inverse = np.unique(truth[counted], return_index=True, return_inverse=True)
    colours = image[counted][first]  # the background's, then each visible object's
    flat = len(labels) and labels[0] == 0 and np.array_equal(colours[inverse], image[counted])
    if not flat or len(np.unique(colours[1:], axis=0)) < 2:
        return np.nan, np.nan
    means = np.stack([rebuilt[truth == label].mean(0) for label in labels[1:]])
    nearest = np.square(means[:, None] - colours).sum(2).argmin(1)
    wrong = (colours[nearest] != colours[1:]).any(1)
    return float((wrong & (nearest > 0)).mean()), float((wrong & (nearest == 0)).mean())
