"""Decoders: slots B x K x D and their maps B x K x h x w -> values B x K x C x H x W, in the
units of the model's inputs, and mask logits B x K x H x W.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mvba.model.layers import MLP, coordinates, frame_of, full_precision, object_slots
from mvba.model.options import PIXEL_UNITS

_CACHED = 2**20  # hidden units that stay in a processor's cache
_FAR = 5  # spreads from a slot's centre: the MLP sees few pixels beyond, so they are drawn in
_COLOUR_GAIN, _LOGIT_GAIN = 3, 4  # so that flat colours and sharp outlines take few steps to learn


def paint(
    decoder: nn.Module, slots: Tensor, maps: Tensor, pixels: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Any decoder's values B x K x C x P and logits B x K x P, at the pixels numbered B x P or
    at all. One that has a method `at_pixels` computes no others.
    """
    if pixels is not None and hasattr(decoder, "at_pixels"):
        values, logits = decoder.at_pixels(slots, maps, pixels)  # type: ignore[operator]
        return values.float(), logits.float()
    values, logits = (part.flatten(-2).float() for part in decoder(slots, maps))
    if pixels is None:
        return values, logits
    return values.take_along_dim(pixels[:, None, None], 3), logits.take_along_dim(
        pixels[:, None], 2
    )


class BroadcastDecoder(nn.Module):
    """An MLP on a slot and one pixel's coordinates, so a few sampled pixels can train it.

    With `standardise`, values are colours in those units, and bounded: or a slot could paint an
    object through a faint mask, and so not own it.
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
        self.side, self.width, self.is_bounded = side, decoder_width, standardise is not None
        self.slot = nn.Linear(slot_dim, self.width)
        self.place = nn.Linear(2, self.width, bias=False)
        self.mlp = MLP(self.width, self.width, self.width, channels + 1)
        self.colour = nn.Linear(slot_dim, channels)
        for name, values in zip(
            ("mean", "std"), PIXEL_UNITS[standardise or "generic"], strict=True
        ):
            self.register_buffer(name, torch.tensor(values)[:, None], persistent=False)

    def forward(self, slots: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        values, logits = self.at_pixels(slots, maps, None)
        return values.unflatten(3, (self.side, -1)), logits.unflatten(2, (self.side, -1))

    def at_pixels(
        self, slots: Tensor, maps: Tensor, pixels: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        with full_precision(slots):
            grid = coordinates(self.side, self.side, slots.device)
            points = (grid[None] if pixels is None else grid[pixels]).mT[:, None]  # B x 1 x 2 x P
            points, prior = self.locate(points, maps)
            # The first layer is one product: [y, x, 1] times [W_place; W_slot s + b].
            weights = self.place.weight.T.expand(*slots.shape[:2], -1, -1)
            weights = torch.cat([weights, self.slot(slots)[:, :, None]], 2)
            colour = self.colour(slots)[..., None]
        points = F.pad(points, (0, 0, 0, 1), value=1).mT  # B x K x P x 3
        if points.is_cpu and not torch.is_grad_enabled():
            out = self._in_cache(points, weights)
        else:
            out = self.mlp((points @ weights).relu()).mT.float().contiguous()
        values, logits = out[:, :, :-1] + _COLOUR_GAIN * colour, _LOGIT_GAIN * out[:, :, -1] + prior
        if self.is_bounded:  # a little past 0 and 1, which a sigmoid would never reach
            values = (1.1 * values.sigmoid() - 0.05 - self.mean) / self.std
        return values, logits

    def _in_cache(self, points: Tensor, weights: Tensor) -> Tensor:
        """The same, quicker on a CPU: a few slots at a time, and by 1 x 1 convolutions."""
        count, parts = max(1, _CACHED // (points.shape[2] * self.width)), []
        *inner, last = (layer for layer in self.mlp if isinstance(layer, nn.Linear))
        for some, first in zip(
            *(x.flatten(0, 1).split(count) for x in (points, weights)), strict=True
        ):
            hidden = (some @ first).relu_()[None].permute(0, 3, 1, 2)  # 1 x width x slots x P
            for layer in inner:
                hidden = F.conv2d(hidden, layer.weight[..., None, None], layer.bias).relu_()
            parts.append(
                F.conv2d(hidden, last.weight[..., None, None], last.bias)[0].transpose(0, 1)
            )
        return torch.cat(parts).unflatten(0, points.shape[:2]).float().contiguous()

    def locate(self, points: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Each slot's coordinates of the points, B x K x 2 x P, and a prior on its logits."""
        return 3 * points.expand(*maps.shape[:2], -1, -1), points.new_zeros(())


class RelativeDecoder(BroadcastDecoder):
    """Measures the coordinates from the centre of the slot's map in units of its spread, as
    Invariant Slot Attention does, so one learned outline serves every place and size. Only those
    four numbers and the area come from the map: the outline must come from the slot.
    """

    def locate(self, points: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        frame = frame_of(maps)
        points = (points - frame.centre[..., None]) / frame.spread[..., None]
        points = points * torch.rsqrt(1 + points.square().sum(2, keepdim=True) / _FAR**2)
        prior = frame.log_area - 0.5 * points.square().sum(2)
        return points, prior * object_slots(maps.shape[1], maps.device)


class ConvDecoder(nn.Module):
    """The paper's: an MLP to a 64-channel grid, then three transposed convolutions."""

    def __init__(self, slot_dim: int, channels: int, side: int) -> None:
        super().__init__()
        self.side, self.start = side, math.ceil(side / 8)
        self.mlp = MLP(slot_dim, 256, 64 * self.start**2)
        self.convs = nn.Sequential()
        for before, after in (64, 32), (32, 16), (16, 16):
            up = nn.ConvTranspose2d(before, after, 4, stride=2, padding=1)
            self.convs.extend([up, nn.GroupNorm(8, after), nn.ReLU(True)])
        self.convs.append(nn.Conv2d(16, channels + 1, 3, padding=1))

    def forward(self, slots: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        grid = self.mlp(slots).relu().view(-1, 64, self.start, self.start)
        out = self.convs(grid.contiguous(memory_format=torch.channels_last))
        out = out[..., : self.side, : self.side].unflatten(0, slots.shape[:2]).float()
        return out[:, :, :-1], out[:, :, -1]
