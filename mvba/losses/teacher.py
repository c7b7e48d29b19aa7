"""A transformer's own attention as a teacher: patches that look at the same places go together.

That tells two objects of one kind apart better than the patches' features do.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mvba.nn.clustering import ward
from mvba.nn.layers import full_precision, tokens

WARD_POWER = 0.3
_CLUSTER_COUNTS = (10, 7, 5)  # several, so that the student learns how likely two patches are one
# These turn a cosine into the logit that two patches are in one cluster.
_GAIN = 7
_BIAS = -4


def pseudo_labels_from(attention: Tensor, width: int) -> Tensor:
    """Clusters a backbone's attention, B x N x N, in L ways. Returns labels B x L x N."""
    rows_by_image = attention.float().cpu().numpy()
    labels = [ward(rows, width, _CLUSTER_COUNTS, WARD_POWER) for rows in rows_by_image]
    return torch.tensor(labels, dtype=torch.uint8, device=attention.device)


def teacher_loss(
    features: Tensor, maps: Tensor, pseudo_labels: Tensor, anchors: Tensor | None
) -> Tensor:
    """Compares the model's grouping of patches with the teacher's.

    The target for two patches is the share of clusterings that put them together. The cosine of
    their features and the overlap of their maps should both predict it. Each anchor, of the
    patches numbered B x P or of all patches, is paired with every patch.
    """
    grid_size = math.isqrt(pseudo_labels.shape[2])

    def on_grid(x: Tensor) -> Tensor:
        if x.shape[2:] != (grid_size, grid_size):
            x = F.interpolate(x, grid_size, mode="bilinear")
        return tokens(x)

    def at_anchors(x: Tensor) -> Tensor:
        return x if anchors is None else x.take_along_dim(anchors[..., None], 1)

    directions = F.normalize(on_grid(features), dim=2)  # B x N x C
    shares = on_grid(maps)  # B x N x K
    with full_precision(features):
        anchor_labels = at_anchors(pseudo_labels.mT).mT  # B x L x P
        together = (anchor_labels[..., None] == pseudo_labels[:, :, None]).float().mean(1)
        logits = _GAIN * at_anchors(directions) @ directions.mT + _BIAS  # B x P x N
        losses = F.binary_cross_entropy_with_logits(logits, together, reduction="none")
        losses = losses + (at_anchors(shares) @ shares.mT - together).square()
        weights = together.mean(2, keepdim=True).rsqrt()  # or small objects would hardly count
        return (losses * weights / weights.mean(1, keepdim=True)).mean()
