"""What a model makes of a batch of images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mvba.nn.layers import VISIBLE_AREA, resize, resize_labels

MAX_SLOTS = 128

_NAMED_PARTS = ("slot_values", "further_masks", "pictures")
_WITH_SLOTS = ("masks", "slots", "slot_images", "attention", "where", "painted_masks")


@dataclass
class Decomposition:
    """What a model makes of B images. Only `masks` is needed; a part that it lacks is None."""

    reconstruction: Tensor | None = None  # B x 3 x H x W in [0, 1]
    masks: Tensor = None  # type: ignore[assignment]  # B x K x H x W, summing to 1 over slots
    slots: Tensor | None = None  # B x K x D, as the decoder receives them
    slot_images: Tensor | None = None  # B x K x 3 x H x W, before masking
    attention: Tensor | None = None  # B x K x h x w, from Slot Attention
    where: Tensor | None = None  # B x K x h x w
    features: Tensor | None = None  # B x C x h x w: a backbone's features, reconstructed
    painted_masks: Tensor | None = None  # the decoder's masks, if `masks` are other ones
    labels: Tensor | None = None  # B x H x W, from a model that gives labels and not soft masks
    slot_values: dict[str, Tensor] = field(default_factory=dict)  # each B x K, such as α
    further_masks: dict[str, Tensor] = field(default_factory=dict)  # which are scored too
    state: Any = None  # what the model starts the next frame of a video from
    pictures: dict[str, Tensor] = field(default_factory=dict)  # each B x 3 x h x w, for reports

    @property
    def alpha_where(self) -> Tensor | None:
        """The exponent of WHERE for each slot, B x K, if the model has one."""
        return self.slot_values.get("alpha_where")

    @property
    def alpha_what(self) -> Tensor | None:
        """The exponent of WHAT for each slot, B x K, if the model has one."""
        return self.slot_values.get("alpha_what")

    @property
    def maps(self) -> Tensor | None:
        """Where the model put each slot before it decoded them: `where`, or else `attention`."""
        return self.attention if self.where is None else self.where

    @property
    def segments(self) -> Tensor:
        """What is scored: the model's labels, or else its soft masks."""
        return self.masks if self.labels is None else self.labels

    @property
    def presence(self) -> Tensor:
        """B x K in [0, 1]. It is above 0.5 where a slot holds an object.

        It rises with the share of the image that the slot wins, as `count_accuracy` counts. The
        slot that wins most of the image's corners is taken as the background, and has 0. Of two
        that win equally many, it is the one with more of the border.
        """
        winners = self.masks.max(1).indices
        border = torch.cat([winners[:, [0, -1]], winners.mT[:, [0, -1]]], 2)

        def shares(labels: Tensor) -> Tensor:
            labels = labels.flatten(1)
            counts = self.masks.new_zeros(self.masks.shape[:2])
            counts.scatter_add_(1, labels, self.masks.new_ones(labels.shape))
            return counts / labels.shape[1]

        presence = (shares(winners) / (2 * VISIBLE_AREA)).clamp(max=1)
        corners = winners[:, [0, -1]][:, :, [0, -1]]
        background = (4 * shares(corners) + shares(border)).argmax(1, keepdim=True)
        return presence.scatter_(1, background, 0)


def combined(pieces: Sequence[Decomposition], combine: Callable[..., Tensor]) -> Decomposition:
    """Calls `combine` with the same tensor of each piece, for every part. The state is left out."""
    parts: dict[str, Any] = {}
    for name, first in vars(pieces[0]).items():
        of_each = [getattr(piece, name) for piece in pieces]
        if name in _NAMED_PARTS:
            parts[name] = {key: combine(*(named[key] for named in of_each)) for key in first}
        elif name != "state" and first is not None:
            parts[name] = combine(*of_each)
    return Decomposition(**parts)


def map_parts(out: Decomposition, change: Callable[[Tensor], Tensor]) -> Decomposition:
    """Applies `change` to every tensor."""
    return combined([out], change)


def concatenated(pieces: Sequence[Decomposition]) -> Decomposition:
    """Joins the results for several batches. One with fewer slots is padded with empty ones."""

    def join(*parts: Tensor) -> Tensor:
        most = max(part.shape[1] for part in parts)
        return torch.cat([_with_slots(part, most) for part in parts])

    return replace(pieces[0], state=None) if len(pieces) == 1 else combined(pieces, join)


def reordered(out: Decomposition, order: list[int]) -> Decomposition:
    """Puts the slots in this order. A number past the last slot stands for an empty one."""

    def in_order(part: Tensor) -> Tensor:
        return _with_slots(part, len(order))[:, order]

    parts: dict[str, Any] = {
        name: in_order(getattr(out, name)) for name in _WITH_SLOTS if getattr(out, name) is not None
    }
    parts["slot_values"] = {name: in_order(values) for name, values in out.slot_values.items()}
    if out.labels is not None:
        parts["labels"] = parts["masks"].argmax(1)
    return replace(out, **parts)


def _with_slots(part: Tensor, count: int) -> Tensor:
    """Adds zeros along the second axis, until it is at least that long."""
    missing = count - part.shape[1]
    if missing <= 0:
        return part
    return F.pad(part, (0, 0) * (part.ndim - 2) + (0, missing))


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

    def at_size(masks: Tensor) -> Tensor:
        return resize_labels(masks, size) if masks.ndim == 3 else resize(masks, size)

    if out.labels is None:
        out = replace(out, masks=at_size(out.masks))
    else:
        labels = at_size(out.labels)
        out = replace(out, masks=one_hot(labels, out.masks.shape[1]), labels=labels)

    return replace(
        out,
        reconstruction=picture(out.reconstruction),
        slot_images=picture(out.slot_images),
        further_masks={name: at_size(masks) for name, masks in out.further_masks.items()},
    )
