"""A frozen backbone, whose patch features are a model's input and target, as in DINOSAUR."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from datamodules.utils.errors import require
from mvba.nn.layers import resize
from probing.backbones import open_backbone

DEFAULT_BACKBONE = "facebook/dinov2-small"

_MOST_PREFIX_TOKENS = 16  # [CLS] and registers, which come before the patches


class FrozenBackbone:
    """Turns images in [0, 1] into the last layer's patches, each scaled to unit variance.

    It is not an nn.Module, so checkpoints hold only its name and a digest of its weights. Its
    results are rounded to half precision, as the cache stores them, so that both give the same.
    """

    def __init__(self, name: str, image_size: int) -> None:
        self.name = name
        self.image_size = image_size
        self.backbone = open_backbone(name)
        self.digest = self.backbone.weights_digest()
        with _AttentionRecorder() as recorder:
            patches = self(torch.zeros(1, 3, image_size, image_size))

        self.channels = patches.shape[1]
        self.grid_size = patches.shape[2]
        require(
            self.grid_size >= 4,
            f"data.image_size: {name} gives only {self.grid_size} x {self.grid_size} patches at "
            f"{image_size} pixels; use larger images",
        )
        self.has_attention = recorder.spans(self.grid_size**2)

    @classmethod
    def of(cls, backbone: "str | FrozenBackbone", image_size: int) -> "FrozenBackbone":
        """Opens a backbone by its name, unless it is open already."""
        return cls(backbone, image_size) if isinstance(backbone, str) else backbone

    def __repr__(self) -> str:
        return f"FrozenBackbone({self.name!r}, {self.image_size})"

    def __call__(self, images: Tensor) -> Tensor:
        """Embeds images B x 3 x H x W as features B x C x h x w."""
        images = resize(images, (self.image_size, self.image_size))
        self.backbone.module.to(images.device)
        *_, last_layer = self.backbone.run(images).values()
        patches = last_layer.patches.float()
        patches = F.layer_norm(patches, patches.shape[2:]).half().float()
        return patches.mT.unflatten(2, (math.isqrt(patches.shape[1]), -1))

    def with_attention(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the patches, and what each patch attends to in the last block, B x N x N.

        A row is the square root of the attention, averaged over heads, so it has unit length.
        """
        with _AttentionRecorder() as recorder:
            patches = self(images)

        count = self.grid_size**2
        logits = recorder.query[:, :, -count:].float() @ recorder.key[:, :, -count:].float().mT
        attention = (logits * recorder.query.shape[3] ** -0.5).softmax(3).mean(1)
        return patches, attention.sqrt().half().float()


class _AttentionRecorder(TorchFunctionMode):
    """Keeps the queries and keys of the last self-attention that any model computes."""

    query = key = torch.empty(0)  # B x heads x tokens x d

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_attention = func is F.scaled_dot_product_attention and len(args) > 1
        if is_attention and args[0].shape == args[1].shape:
            self.query, self.key = args[:2]
        return func(*args, **(kwargs or {}))

    def spans(self, patches: int) -> bool:
        """Returns whether it saw one image's attention among all its patches, and not within
        windows.
        """
        if self.query.ndim != 4 or len(self.query) != 1:
            return False
        return 0 <= self.query.shape[2] - patches <= _MOST_PREFIX_TOKENS
