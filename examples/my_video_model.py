"""A slot model for video that imports nothing of mvba. docs/your_model.md describes its contract.

mvba train --model.architecture examples/my_video_model.py:Net --data.frames 4 --data.image_size 32
"""

from typing import Any

import torch
from torch import Tensor, nn


class Net(nn.Module):
    """Slots compete for pixels by look and place, and start each frame where the last one ended."""

    takes_clips = True

    def __init__(self, slots: int = 5, width: int = 16, rounds: int = 2) -> None:
        super().__init__()
        self.slot_count = slots
        self.rounds = rounds
        self.encoder = nn.Sequential(
            nn.Linear(3, width), nn.ReLU(), nn.Linear(width, width), nn.LayerNorm(width)
        )
        self.place_weight = nn.Parameter(torch.tensor(1.0))
        self.colour = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3))

    def forward(self, clips: Tensor) -> dict[str, Tensor]:
        """Clips are B x T x 3 x H x W, in [0, 1]."""
        looks = self.encoder(2 * clips.flatten(3).mT - 1)  # B x T x N x C
        steps = torch.linspace(-1, 1, clips.shape[3], device=clips.device)
        places = self.place_weight * torch.cartesian_prod(steps, steps)  # N x 2
        features = torch.cat([looks, places.expand(*looks.shape[:2], -1, -1)], 3)

        slots = self.first_slots(features[:, 0])  # B x K x (C + 2)
        frame_masks = []
        frame_colours = []
        for pixels in features.unbind(1):
            for _ in range(self.rounds):
                closeness = slots @ pixels.mT - slots.square().sum(2, keepdim=True) / 2
                masks = closeness.softmax(1)  # B x K x N, summing to 1 over slots
                # A slot that holds nothing stays where it is, and waits for its object.
                slots = (masks @ pixels + slots) / (masks.sum(2, keepdim=True) + 1)
            frame_masks.append(masks)
            frame_colours.append(self.colour(slots[..., :-2]).sigmoid())

        masks = torch.stack(frame_masks, 1)  # B x T x K x N
        colours = torch.stack(frame_colours, 1)  # B x T x K x 3
        return {
            "masks": masks.unflatten(3, clips.shape[3:]),
            "reconstruction": (colours.mT @ masks).view_as(clips),
        }

    def first_slots(self, pixels: Tensor) -> Tensor:
        """Starts each slot at the pixel that is least like the slots before it."""
        slots = pixels.mean(1, keepdim=True)
        for _ in range(self.slot_count - 1):
            farthest = torch.cdist(pixels, slots).amin(2).argmax(1)
            slots = torch.cat([slots, pixels.take_along_dim(farthest[:, None, None], 1)], 1)
        return slots

    def loss(self, clips: Tensor, step: Tensor) -> dict[str, Tensor]:
        out = self(clips)
        areas = out["masks"].mean((3, 4))
        ramp = (step / 100).clamp(max=1)
        return {
            "error": (out["reconstruction"] - clips).square().mean(),
            "area_cost": 0.01 * ramp * (areas + 1e-4).sqrt().sum(2).mean(),  # spare slots empty
        }

    def configure_optimizers(self) -> dict[str, Any]:
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3)
        falling = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": falling, "interval": "step"}}
