"""Decoders, which turn each slot into an image and a mask.

A decoder takes slots B x K x D and their maps B x K x h x w. It returns values B x K x C x H x W,
in the units of the model's inputs, and mask logits B x K x H x W.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mvba.nn.layers import MLP, coordinates, full_precision, object_slots
from mvba.nn.moments import map_moments
from mvba.nn.pixel_units import PIXEL_UNITS

_CPU_CACHE_FLOATS = 2**20
_FARTHEST = 5  # spreads from a slot's centre. The MLP sees few pixels beyond, so they are drawn in.
# These gains let flat colours and sharp outlines be learned in few steps.
_COLOUR_GAIN = 3
_LOGIT_GAIN = 4


class Decoded(NamedTuple):
    """A decoder's result at P pixels, in the units of the model's inputs."""

    values: Tensor  # B x K x C x P
    masks: Tensor  # B x K x P
    mixture: Tensor  # B x C x P


def decode_pixels(
    decoder: nn.Module, slots: Tensor, maps: Tensor, pixels: Tensor | None = None
) -> Decoded:
    """Runs any decoder at the pixels numbered B x P, or at all of them, and mixes the slots.

    A decoder that has a method `at_pixels` computes no other pixels.
    """
    if pixels is not None and hasattr(decoder, "at_pixels"):
        values, logits = decoder.at_pixels(slots, maps, pixels)  # type: ignore[operator]
    else:
        values, logits = decoder(slots, maps)
        values = values.flatten(-2)
        logits = logits.flatten(-2)
        if pixels is not None:
            values = values.take_along_dim(pixels[:, None, None], 3)
            logits = logits.take_along_dim(pixels[:, None], 2)
    values = values.float()
    masks = logits.float().softmax(1)
    return Decoded(values, masks, (masks[:, :, None] * values).sum(1))


class BroadcastDecoder(nn.Module):
    """An MLP on a slot and one pixel's coordinates, so that a few sampled pixels can train it.

    With `standardise`, the values are colours in those units, and they are bounded. Otherwise a
    slot could draw an object through a faint mask, and so not own it.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        slot_dim: int,
        channels: int,
        side: int,
        decoder_width: int = 64,
        standardise: str | None = None,
    ) -> None:
        super().__init__()
        self.image_size = side
        self.width = decoder_width
        self.is_bounded = standardise is not None
        self.slot = nn.Linear(slot_dim, self.width)
        self.place = nn.Linear(2, self.width, bias=False)
        self.mlp = MLP(self.width, self.width, self.width, channels + 1)
        self.colour = nn.Linear(slot_dim, channels)
        mean, std = PIXEL_UNITS[standardise or "generic"]
        self.register_buffer("mean", torch.tensor(mean)[:, None], persistent=False)
        self.register_buffer("std", torch.tensor(std)[:, None], persistent=False)

    def forward(self, slots: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        values, logits = self.at_pixels(slots, maps, None)
        size = (self.image_size, self.image_size)
        return values.unflatten(3, size), logits.unflatten(2, size)

    def at_pixels(
        self, slots: Tensor, maps: Tensor, pixels: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        with full_precision(slots):
            grid = coordinates(self.image_size, self.image_size, slots.device)
            points = grid[None] if pixels is None else grid[pixels]
            points, prior = self.locate(points.mT[:, None], maps)  # B x K x 2 x P
            # The first layer is one product: [y, x, 1] times [W_place; W_slot s + b].
            weights = self.place.weight.T.expand(*slots.shape[:2], -1, -1)
            weights = torch.cat([weights, self.slot(slots)[:, :, None]], 2)
            colour = self.colour(slots)[..., None]
        points = F.pad(points, (0, 0, 0, 1), value=1).mT  # B x K x P x 3
        if points.is_cpu and not torch.is_grad_enabled():
            out = self._mlp_in_pieces(points, weights)
        else:
            hidden = points.flatten(0, 1).bmm(weights.flatten(0, 1)).relu_()  # BK x P x width
            out = self.mlp(hidden).mT.unflatten(0, slots.shape[:2]).float().contiguous()
        values = out[:, :, :-1] + _COLOUR_GAIN * colour
        logits = _LOGIT_GAIN * out[:, :, -1] + prior
        if self.is_bounded:
            colours = 1.1 * values.sigmoid() - 0.05  # a plain sigmoid would never reach 0 or 1
            values = (colours - self.mean) / self.std
        return values, logits

    def _mlp_in_pieces(self, points: Tensor, weights: Tensor) -> Tensor:
        """Runs the MLP on a few slots at a time, as 1 x 1 convolutions. A CPU is quicker so."""
        slots_at_once = max(1, _CPU_CACHE_FLOATS // (points.shape[2] * self.width))
        *inner_layers, last = (layer for layer in self.mlp if isinstance(layer, nn.Linear))
        point_pieces = points.flatten(0, 1).split(slots_at_once)
        weight_pieces = weights.flatten(0, 1).split(slots_at_once)
        outputs = []
        for some_points, first_layer in zip(point_pieces, weight_pieces, strict=True):
            hidden = (some_points @ first_layer).relu_()
            hidden = hidden[None].permute(0, 3, 1, 2)  # 1 x width x slots x P
            for layer in inner_layers:
                hidden = F.conv2d(hidden, layer.weight[..., None, None], layer.bias).relu_()
            out = F.conv2d(hidden, last.weight[..., None, None], last.bias)
            outputs.append(out[0].transpose(0, 1))
        return torch.cat(outputs).unflatten(0, points.shape[:2]).float().contiguous()

    def locate(self, points: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the points in each slot's coordinates, B x K x 2 x P, and a prior on logits."""
        return 3 * points.expand(*maps.shape[:2], -1, -1), points.new_zeros(())


class RelativeDecoder(BroadcastDecoder):
    """Measures coordinates from the centre of the slot's map, in units of its spread.

    Invariant Slot Attention does the same, so that one learned outline serves every place and
    size. The map gives only its centre, spread and area. The outline must come from the slot.
    """

    def locate(self, points: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        moments = map_moments(maps)
        points = (points - moments.centre[..., None]) / moments.spread[..., None]
        points = points * torch.rsqrt(1 + points.square().sum(2, keepdim=True) / _FARTHEST**2)
        prior = moments.log_area - 0.5 * points.square().sum(2)
        return points, prior * object_slots(maps.shape[1], maps.device)
