"""Stage 6: each slot to colours and a mask logit.

A decoder takes slots B x K x D, their maps B x K x h x w and pixel numbers B x P (None for all).
It returns values B x K x channels x P and logits B x K x P, in float32.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mvba.model.layers import MLP, coordinates, frame_of, full_precision, object_slots
from mvba.model.options import Recipe


class PixelDecoder(nn.Module):
    """An MLP on a slot and one pixel's coordinates, so a few sampled pixels can train it.

    `relative` measures the coordinates from the centre of the slot's map in units of its spread,
    as Invariant Slot Attention does, so one learned outline serves every place and size. Only
    those four numbers and the area come from the map: the outline must come from the slot.
    """

    def __init__(self, slot_dim: int, channels: int, side: int, recipe: Recipe) -> None:
        super().__init__()
        width = recipe.decoder_width
        self.side, self.relative = side, recipe.decoder == "relative"
        self.slot = nn.Linear(slot_dim, width)
        self.place = nn.Linear(2, width, bias=False)
        self.mlp = MLP(width, width, width, channels + 1)
        self.colour = nn.Linear(slot_dim, channels)

    def forward(self, slots: Tensor, maps: Tensor, pixels: Tensor | None) -> tuple[Tensor, Tensor]:
        with full_precision(slots):
            grid = coordinates(self.side, self.side, slots.device)
            points = (grid[None] if pixels is None else grid[pixels]).mT[:, None]  # B x 1 x 2 x P
            if self.relative:
                cells = coordinates(maps.shape[2], maps.shape[3], maps.device)
                frame = frame_of(maps.flatten(2), cells)
                points = (points - frame.centre[..., None]) / frame.spread[..., None]
                # Far pixels are drawn in to a radius of 5, where the MLP has seen data.
                points = points * torch.rsqrt(1 + points.square().sum(2, keepdim=True) / 25)
                prior = frame.log_area - 0.5 * points.square().sum(2)
                prior = prior * object_slots(slots.shape[1], slots.device)
            else:
                points, prior = 3 * points.expand(*slots.shape[:2], -1, -1), slots.new_zeros(())
            # The first layer is one product: [y, x, 1] times [W_place; W_slot s + b].
            weights = self.place.weight.T.expand(*slots.shape[:2], -1, -1)
            weights = torch.cat([weights, self.slot(slots)[:, :, None]], 2)
            colour = self.colour(slots)[..., None]
        hidden = F.pad(points, (0, 0, 0, 1), value=1).mT @ weights  # B x K x P x width
        out = self.mlp(hidden.relu()).mT.float().contiguous()
        # The factors let flat colours and sharp outlines be learned in few steps.
        return out[:, :, :-1] + 3 * colour, 4 * out[:, :, -1] + prior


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

    def forward(self, slots: Tensor, maps: Tensor, pixels: Tensor | None) -> tuple[Tensor, Tensor]:
        grid = self.mlp(slots).relu().view(-1, 64, self.start, self.start)
        out = self.convs(grid.contiguous(memory_format=torch.channels_last))
        out = out[..., : self.side, : self.side].flatten(2).unflatten(0, slots.shape[:2]).float()
        if pixels is not None:
            out = out.take_along_dim(pixels[:, None, None], 3)
        return out[:, :, :-1], out[:, :, -1]
