"""What the model hands out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

VISIBLE = 0.0025  # the share of an image from which a segment or object is counted


@dataclass
class Decomposition:
    """What a model makes of B images. A part that the model lacks is None."""

    reconstruction: Tensor | None  # B x 3 x H x W in [0, 1]
    masks: Tensor  # B x K x H x W, summing to 1 over slots
    slots: Tensor  # B x K x D, as the decoder receives them
    slot_images: Tensor | None  # B x K x 3 x H x W, before masking
    attention: Tensor  # B x K x h x w, from Slot Attention
    where: Tensor | None  # B x K x h x w
    alpha_where: Tensor | None  # B x K
    alpha_what: Tensor | None  # B x K
    features: Tensor | None = None  # B x C x h x w: a backbone's features, rebuilt
    painted_masks: Tensor | None = None  # the decoder's, where `masks` are not

    @property
    def presence(self) -> Tensor:
        """B x K in [0, 1]: above 0.5 where a slot holds an object, as `count_accuracy` counts.

        It rises with the share of the image that the slot wins. The background, which has 0, is the
        slot that wins most of the image's border.
        """
        winners = self.masks.max(1).indices
        border = torch.cat([winners[:, [0, -1]], winners.mT[:, [0, -1]]], 2)

        def shares(labels: Tensor) -> Tensor:
            ones = self.masks.new_ones(labels.flatten(1).shape)
            counts = ones.new_zeros(self.masks.shape[:2]).scatter_add_(1, labels.flatten(1), ones)
            return counts / ones.shape[1]

        found = (shares(winners) / (2 * VISIBLE)).clamp(max=1)
        return found.scatter_(1, shares(border).argmax(1, keepdim=True), 0)


def joined(parts: Sequence[Decomposition]) -> Decomposition:
    names = [name for name, value in vars(parts[0]).items() if value is not None]
    return replace(parts[0], **{n: torch.cat([getattr(part, n) for part in parts]) for n in names})


class Binding(NamedTuple):
    """The result of each stage before the decoder."""

    features: Tensor
    raw_slots: Tensor
    attention: Tensor
    where: Tensor | None
    alpha_where: Tensor | None
    alpha_what: Tensor | None
    slots: Tensor

    @property
    def maps(self) -> Tensor:
        """Those that the decoder receives."""
        return self.attention if self.where is None else self.where


class Painting(NamedTuple):
    """The decoder's result at P pixels, in the units of the model's inputs."""

    values: Tensor  # B x K x C x P
    masks: Tensor  # B x K x P
    mixture: Tensor  # B x C x P


@dataclass
class Rendering:
    """What a loss term of your own gets. Every part carries gradients.

    Training may paint only a sample of the pixels. `masks` and `reconstruction` then paint all of
    them when first read, which costs time. `sampled_masks` is free, and with `weights` a mean
    over its pixels is unbiased.
    """

    inputs: Tensor  # B x C x H x W: standardised pixels, or a backbone's features
    slots: Tensor  # B x K x D, as the decoder receives them
    maps: Tensor  # B x K x h x w, likewise
    sampled_masks: Tensor  # B x K x P
    weights: Tensor  # B x P
    _paint_all: Callable[[], Painting]

    @cached_property
    def _whole(self) -> Painting:
        return self._paint_all()

    @property
    def masks(self) -> Tensor:
        """B x K x H x W, summing to 1 over slots."""
        return self._whole.masks.unflatten(2, self.inputs.shape[2:])

    @property
    def reconstruction(self) -> Tensor:
        """B x C x H x W, in the units of `inputs`."""
        return self._whole.mixture.unflatten(2, self.inputs.shape[2:])
