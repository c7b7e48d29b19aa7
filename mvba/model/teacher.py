"""A transformer's own attention as a teacher: patches that look at the same places go together.

That tells two objects of one kind apart better than the patches' features do.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from datamodules.support.errors import require
from mvba.model.clustering import ward
from mvba.model.layers import tokens, unit_length

POWER = 0.3
_COUNTS = (10, 7, 5)  # several, so that the student learns how likely two patches are to be one
_MOST_PREFIX = 16  # [CLS] and registers, which come before the patches
_GAIN, _BIAS = 7, -4  # from a cosine to the logit that two patches are one


class AttentionSpy(TorchFunctionMode):
    """Inside, keeps the queries and keys of the last self-attention that any model computes."""

    last: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.scaled_dot_product_attention and args[1:] and args[0].shape == args[1].shape:
            self.last = args[0], args[1]
        return func(*args, **(kwargs or {}))

    def rows(self, name: str, images: int, count: int) -> Tensor:
        """B x N x N, of unit length: the root of each patch's attention, as a mean over heads."""
        query, key = self.last or (torch.empty(0), torch.empty(0))
        require(
            query.ndim == 4
            and len(query) == images
            and 0 <= query.shape[2] - count <= _MOST_PREFIX,
            f"experimental.teacher_cost: {name} has no attention among all its patches to learn "
            "from; use a vision transformer, or --config features",
        )
        logits = query[:, :, -count:].float() @ key[:, :, -count:].float().mT
        return (logits * query.shape[3] ** -0.5).softmax(3).mean(1).sqrt()


def lessons_from(rows: Tensor, width: int) -> Tensor:
    """Labels B x L x N, for several numbers of clusters."""
    found = [ward(own, width, _COUNTS, POWER) for own in rows.float().cpu().numpy()]
    return torch.tensor(found, dtype=torch.uint8, device=rows.device)


def teacher_loss(features: Tensor, maps: Tensor, lessons: Tensor, anchors: Tensor | None) -> Tensor:
    """How far the features' cosines and the maps' overlaps are from the share of lessons in which
    two patches are one. Each of the patches numbered B x P, or of all, is paired with every patch.
    """
    side = round(lessons.shape[2] ** 0.5)
    features, maps = (
        x if x.shape[2:] == (side, side) else F.interpolate(x, side, mode="bilinear")
        for x in (features, maps)
    )

    def chosen(x: Tensor) -> Tensor:
        return x if anchors is None else x.take_along_dim(anchors[..., None], 1)

    points, shares, labels = unit_length(tokens(features)), tokens(maps), lessons.mT
    with torch.autocast(points.device.type, enabled=False):
        same = (chosen(labels).mT[..., None] == lessons[:, :, None]).float().mean(1)
        weights = same.mean(2, keepdim=True).rsqrt()  # or small objects would hardly count
        logits = _GAIN * chosen(points) @ points.mT + _BIAS
        losses = F.binary_cross_entropy_with_logits(logits, same, reduction="none")
        losses = losses + (chosen(shares) @ shares.mT - same).square()
        return (losses * weights / weights.mean(1, keepdim=True)).mean()
