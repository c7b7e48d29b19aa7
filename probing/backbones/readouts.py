"""Turns a layer's tokens into one vector for each image."""

from typing import NamedTuple

import torch
from torch import Tensor

_SET_WIDTH = 32  # wider slots are projected to this size before their products are taken


class Activation(NamedTuple):
    """Holds one layer's tokens for a batch of images."""

    patches: Tensor  # B x N x C: patches, cells or slots
    cls: Tensor | None = None  # B x C
    are_slots: bool = False  # or else the tokens are places in the image


def read(layer: Activation, readout: str) -> Tensor:
    """Pools a layer's tokens into one vector.

    A layer that has no [CLS] gives its mean for `cls`.
    """
    if readout == "set":
        return set_readout(layer.patches.float())
    if readout == "slots":
        return torch.cat([layer.patches.mean(1), layer.patches.amax(1)], 1)
    if readout == "cls" and layer.cls is not None:
        return layer.cls.clone()  # a view would keep all tokens alive
    return layer.patches.mean(1)


def set_readout(slots: Tensor) -> Tensor:
    """Returns the mean and the covariance of each image's slots, given slots B x K x D.

    Neither depends on the order of the slots. The mean is a bag of features, and the covariance
    says which features lie together in one slot.
    """
    count, width = slots.shape[1:]
    mean = slots.mean(1)
    if count == 1:
        return mean
    centred = slots - mean[:, None]
    if width > _SET_WIDTH:
        directions = torch.randn(width, _SET_WIDTH, generator=torch.Generator().manual_seed(0))
        centred = centred @ torch.linalg.qr(directions).Q.to(slots)
    covariance = centred.mT @ centred / count
    rows, columns = torch.triu_indices(*covariance.shape[1:], device=slots.device)
    return torch.cat([mean, covariance[:, rows, columns]], 1)
