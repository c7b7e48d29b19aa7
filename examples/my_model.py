"""A whole slot model that imports nothing of mvba. docs/your_model.md trains, scores and probes it.

mvba train --model.architecture examples/my_model.py:Net --data.image_size 32
"""

import torch
from torch import Tensor, nn


class Net(nn.Module):
    """Slots compete for the pixels by soft k-means, and each fills its pixels with a colour."""

    def __init__(self, slots: int = 5, width: int = 32, rounds: int = 3) -> None:
        super().__init__()
        self.slot_count = slots
        self.rounds = rounds
        self.encoder = nn.Sequential(
            nn.Conv2d(3, width, 3, padding=1, padding_mode="replicate"),
            nn.ReLU(),
            nn.Conv2d(width, width, 1),
            nn.GroupNorm(1, width),
        )
        self.update = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.colour = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Splits images B x 3 x H x W, in [0, 1], into slots."""
        features = self.encoder(2 * images - 1).flatten(2).mT  # B x N x C
        slots = self.first_slots(features)  # B x K x C
        for _ in range(self.rounds):
            closeness = slots @ features.mT - slots.square().sum(2, keepdim=True) / 2
            masks = closeness.softmax(1)  # B x K x N, summing to 1 over slots
            slots = masks @ features / (masks.sum(2, keepdim=True) + 1e-3)
        slots = slots + self.update(slots)
        colours = self.colour(slots).sigmoid()  # B x K x 3
        return {
            "masks": masks.unflatten(2, images.shape[2:]),  # all that is required
            "slots": slots,
            "reconstruction": (colours.mT @ masks).view_as(images),
        }

    def first_slots(self, features: Tensor) -> Tensor:
        """Starts each slot at the pixel that is least like the slots before it."""
        slots = features.mean(1, keepdim=True)
        for _ in range(self.slot_count - 1):
            farthest = torch.cdist(features, slots).amin(2).argmax(1)
            slots = torch.cat([slots, features.take_along_dim(farthest[:, None, None], 1)], 1)
        return slots

    def loss(self, images: Tensor) -> dict[str, Tensor]:
        """Returns the loss terms.

        Without this method, the loss is the squared error of the reconstruction.
        """
        out = self(images)
        areas = out["masks"].mean((2, 3))
        return {
            "error": (out["reconstruction"] - images).square().mean(),
            "area_cost": 0.01 * (areas + 1e-4).sqrt().sum(1).mean(),  # so spare slots stay empty
        }
