"""A frozen backbone, whose patch features are a model's input and target, as in DINOSAUR."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from datamodules.utils.errors import require
from probing.backbones import open_backbone

_MOST_PREFIX_TOKENS = 16  # [CLS] and registers, which come before the patches


class FrozenBackbone:
    """Turns images in [0, 1] into the last layer's patches, each scaled to unit variance.

    It is not an nn.Module, so checkpoints hold only its name and a digest of its weights.
    """

    def __init__(self, name: str, image_size: int) -> None:
        self.backbone = open_backbone(name)
        self.digest = self.backbone.weights_digest()
        patches = self(torch.zeros(1, 3, image_size, image_size))
        self.channels = patches.shape[1]
        self.grid_size = patches.shape[2]
        require(
            self.grid_size >= 4,
            f"data.image_size: {name} gives only {self.grid_size} x {self.grid_size} patches at "
            f"{image_size} pixels; use larger images",
        )

    def __call__(self, images: Tensor) -> Tensor:
        """B x 3 x H x W -> B x C x h x w."""
        self.backbone.module.to(images.device)
        *_, last_layer = self.backbone.run(images).values()
        patches = last_layer.patches.float()
        patches = F.layer_norm(patches, patches.shape[2:])
        patches = patches.half().float()  # as the cache stores them, so both give the same
        return patches.mT.unflatten(2, (math.isqrt(patches.shape[1]), -1))

    def with_attention(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the patches, and what each patch attends to in the last block, B x N x N.

        A row is the square root of the attention, averaged over heads, so it has unit length.
        """
        with _AttentionRecorder() as recorder:
            patches = self(images)
        query, key = recorder.last or (torch.empty(0), torch.empty(0))
        count = self.grid_size**2
        is_whole_batch = query.ndim == 4 and len(query) == len(images)
        require(
            is_whole_batch and 0 <= query.shape[2] - count <= _MOST_PREFIX_TOKENS,
            f"experimental.teacher_cost: {self.backbone.name} has no attention among all its "
            "patches to learn from; use a vision transformer, or --config features",
        )
        logits = query[:, :, -count:].float() @ key[:, :, -count:].float().mT
        attention = (logits * query.shape[3] ** -0.5).softmax(3).mean(1)
        return patches, attention.sqrt().half().float()


def as_channels(attention: Tensor) -> Tensor:
    """B x N x N -> B x N x h x w: each patch holds what it attends to."""
    return attention.mT.unflatten(2, (math.isqrt(attention.shape[1]), -1))


def joined(patches: Tensor, attention: Tensor) -> Tensor:
    """B x (C + N) x h x w: the inputs of a model that the backbone's attention guides."""
    return torch.cat([patches, as_channels(attention)], 1)


class _AttentionRecorder(TorchFunctionMode):
    """Keeps the queries and keys of the last self-attention that any model computes."""

    last: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.scaled_dot_product_attention and len(args) > 1:
            query, key = args[:2]
            if query.shape == key.shape:
                self.last = query, key
        return func(*args, **(kwargs or {}))
