"""A frozen backbone's patch features as the model's input and target, as in DINOSAUR."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules.support.errors import require
from mvba.model.teacher import AttentionSpy
from probing.backbones import open_backbone


class FrozenBackbone:
    """Images in [0, 1] -> the last layer's patches, B x C x h x w, each scaled to unit variance.

    It is no nn.Module, so checkpoints hold only its name and a digest of its weights.
    """

    def __init__(self, name: str, image_size: int) -> None:
        self.backbone = open_backbone(name)
        self.digest = self.backbone.weights_digest()
        _, self.channels, self.side, _ = self(torch.zeros(1, 3, image_size, image_size)).shape
        require(
            self.side >= 4,
            f"data.image_size: {name} gives only {self.side} x {self.side} patches at "
            f"{image_size} pixels; use larger images",
        )

    def __call__(self, images: Tensor) -> Tensor:
        self.backbone.module.to(images.device)
        patches = list(self.backbone.run(images).values())[-1].patches.float()
        patches = F.layer_norm(patches, patches.shape[2:])
        # Rounded as the cache stores them, so that cached and fresh features are the same.
        return patches.half().float().mT.unflatten(2, (math.isqrt(patches.shape[1]), -1))

    def with_attention(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The same, and what each patch attends to in the last block, B x N x N."""
        with AttentionSpy() as spy:
            patches = self(images)
        rows = spy.rows(self.backbone.name, len(images), self.side**2)
        return patches, rows.half().float()
