"""What a model makes of a batch of images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from mvba.metrics import VISIBLE_AREA
from mvba.nn.layers import resize, resize_labels

MAX_SLOTS = 128


@dataclass
class Decomposition:
    """What a model makes of B images. Only `masks` is needed; a part that it lacks is None."""

    reconstruction: Tensor | None = None  # B x 3 x H x W in [0, 1]
    masks: Tensor = None  # type: ignore[assignment]  # B x K x H x W, summing to 1 over slots
    slots: Tensor | None = None  # B x K x D, as the decoder receives them
    slot_images: Tensor | None = None  # B x K x 3 x H x W, before masking
    attention: Tensor | None = None  # B x K x h x w, from Slot Attention
    where: Tensor | None = None  # B x K x h x w
    alpha_where: Tensor | None = None  # B x K
    alpha_what: Tensor | None = None  # B x K
    features: Tensor | None = None  # B x C x h x w: a backbone's features, rebuilt
    painted_masks: Tensor | None = None  # the decoder's masks, if `masks` are other ones
    labels: Tensor | None = None  # B x H x W, from a model that gives labels and not soft masks

    @property
    def maps(self) -> Tensor | None:
        """Where the model put each slot before it decoded them: `where`, or else `attention`."""
        return self.attention if self.where is None else self.where

    @property
    def presence(self) -> Tensor:
        """B x K in [0, 1]. It is above 0.5 where a slot holds an object.

        It rises with the share of the image that the slot wins, as `count_accuracy` counts. The
        slot that wins most of the image's border is taken as the background, and has 0.
        """
        winners = self.masks.max(1).indices
        border = torch.cat([winners[:, [0, -1]], winners.mT[:, [0, -1]]], 2)

        def shares(labels: Tensor) -> Tensor:
            labels = labels.flatten(1)
            counts = self.masks.new_zeros(self.masks.shape[:2])
            counts.scatter_add_(1, labels, self.masks.new_ones(labels.shape))
            return counts / labels.shape[1]

        presence = (shares(winners) / (2 * VISIBLE_AREA)).clamp(max=1)
        background = shares(border).argmax(1, keepdim=True)
        return presence.scatter_(1, background, 0)


def map_parts(out: Decomposition, change: Callable[[Tensor], Tensor]) -> Decomposition:
    """Applies `change` to every part that is there."""
    return Decomposition(**{name: change(x) for name, x in vars(out).items() if x is not None})


def from_labels(labels: Tensor) -> Decomposition:
    """Wraps label maps B x h x w, in which any whole numbers name the segments.

    Each image's segments are numbered anew from the largest. The masks show the 128 largest, and
    the last of them takes any others too. Scores come from `labels`, which has them all.
    """
    renumbered = []
    for image in labels:
        _, segments, areas = image.unique(return_inverse=True, return_counts=True)
        rank_by_area = areas.argsort(descending=True, stable=True).argsort()
        renumbered.append(rank_by_area[segments])
    labels = torch.stack(renumbered)
    count = min(int(labels.max()) + 1, MAX_SLOTS)
    return Decomposition(masks=one_hot(labels, count), labels=labels)


def one_hot(labels: Tensor, count: int) -> Tensor:
    """Labels B x H x W -> `count` masks. The last one takes all higher labels too."""
    slots = torch.arange(count, device=labels.device)
    return (labels.clamp(max=count - 1)[:, None] == slots[:, None, None]).float()


def resized(out: Decomposition, size: Sequence[int]) -> Decomposition:
    """Brings the masks and pictures to the size of the images, and clamps colours to [0, 1]."""

    def picture(colours: Tensor | None) -> Tensor | None:
        if colours is None:
            return None
        scaled = resize(colours.flatten(0, -4), size).clamp(0, 1)
        return scaled.unflatten(0, colours.shape[:-3])

    if out.labels is None:
        out = replace(out, masks=resize(out.masks, size))
    else:
        labels = resize_labels(out.labels, size)
        out = replace(out, masks=one_hot(labels, out.masks.shape[1]), labels=labels)
    return replace(
        out, reconstruction=picture(out.reconstruction), slot_images=picture(out.slot_images)
    )


def concatenated(pieces: Sequence[Decomposition]) -> Decomposition:
    """Joins the results for several batches. One with fewer masks is padded with empty ones."""
    most = max(piece.masks.shape[1] for piece in pieces)
    padded = [
        replace(piece, masks=F.pad(piece.masks, (0, 0, 0, 0, 0, most - piece.masks.shape[1])))
        for piece in pieces
    ]
    names = [name for name, part in vars(pieces[0]).items() if part is not None]
    return Decomposition(**{n: torch.cat([getattr(piece, n) for piece in padded]) for n in names})
