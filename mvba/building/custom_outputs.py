"""Reads what the `forward` of a user's model returns, and says how it departs from the contract."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mvba.models.decomposition import Decomposition, from_labels, map_parts, one_hot

IMAGE_FORM = (
    "forward(images B x 3 x H x W) -> a dict with `masks` (B x K x h x w, summing to 1 over K, or "
    "whole-number labels B x h x w), and optionally `slots` (B x K x D) and `reconstruction` "
    "(like the images, in [0, 1])"
)
CLIP_FORM = (
    "forward(clips B x T x 3 x H x W, of any length T) -> a dict with `masks` (B x T x K x h x w, "
    "summing to 1 over K, or whole-number labels B x T x h x w), and optionally `slots` "
    "(B x T x K x D) and `reconstruction` (like the clips, in [0, 1])"
)

_FURTHER = "masks_"
_PICTURE = "picture_"
_TAKEN_NAMES = ("class", "all", "published")  # mbo_class, for one, is another score
_SUM_TOLERANCE = 0.02  # bf16 has two to three digits
_MOST_OBLONG = 2  # how many times as wide as high a label map may be, or the reverse

# The scales on which people reconstruct images, each with the mean and the spread that undo it.
_OTHER_SCALES = {
    "from -1 to 1": ([0.5] * 3, [0.5] * 3),
    "from 0 to 255": ([0.0] * 3, [1 / 255] * 3),
    "standardised as ImageNet is": ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
}


class WrongForm(Exception):
    """Says what was returned, in a phrase that follows the name of the class."""


def as_decomposition(returned: Any) -> Decomposition:
    """Takes a Decomposition as it is. Of a dict, it takes the parts that the contract names."""
    if isinstance(returned, Decomposition):
        return returned
    if not isinstance(returned, Mapping):
        raise WrongForm(f"returns {describe(returned)}")

    def named(prefix: str) -> dict[str, Any]:
        return {
            str(name).removeprefix(prefix): part
            for name, part in returned.items()
            if str(name).startswith(prefix) and part is not None
        }

    parts: dict[str, Any] = {key: returned.get(key) for key in ("masks", "slots", "reconstruction")}
    return Decomposition(**parts, further_masks=named(_FURTHER), pictures=named(_PICTURE))


def read_output(returned: Any, given: Tensor) -> Decomposition:
    """Checks what `forward` returned for images or clips. The result has a row for each frame."""
    out = as_decomposition(returned)
    if out.masks is None:
        raise WrongForm("returns no `masks`")

    leading_axes = given.shape[:-3]
    for name, part in _named_parts(out).items():
        _check_rows(name, part, leading_axes)
    out = map_parts(out, lambda part: part.flatten(0, len(leading_axes) - 1))
    images = given.flatten(0, -4)

    _check_masks("masks", out.masks)
    for name, masks in out.further_masks.items():
        if name in _TAKEN_NAMES or not name.isidentifier():
            raise WrongForm(f"returns `{_FURTHER}{name}`, which cannot name a score")
        _check_masks(f"{_FURTHER}{name}", masks)
    for name, picture in out.pictures.items():
        if picture.ndim != 4 or picture.shape[1] != 3:
            raise WrongForm(f"returns `{_PICTURE}{name}` as {describe(picture)}, not B x 3 x h x w")
    if out.slots is not None:
        _check_slots(out.slots, out.masks)
    if out.reconstruction is not None:
        _check_reconstruction(out.reconstruction, images)
    return _in_our_types(out, frames=leading_axes[1:].numel())


def _named_parts(out: Decomposition) -> dict[str, Any]:
    parts = vars(out) | out.slot_values
    parts |= {f"{_FURTHER}{name}": masks for name, masks in out.further_masks.items()}
    parts |= {f"{_PICTURE}{name}": picture for name, picture in out.pictures.items()}
    others = ("slot_values", "further_masks", "pictures", "state")
    return {name: part for name, part in parts.items() if part is not None and name not in others}


def _check_rows(name: str, part: Any, leading_axes: torch.Size) -> None:
    count = len(leading_axes)
    if not (isinstance(part, Tensor) and part.ndim > count and part.shape[:count] == leading_axes):
        given = " clips of ".join(map(str, leading_axes))
        raise WrongForm(f"returns `{name}` as {describe(part)} for {given} images")
    if not part.isfinite().all():
        raise WrongForm(f"returns `{name}` that are not finite")


def _check_masks(name: str, masks: Tensor) -> None:
    if masks.ndim == 3 and not masks.is_floating_point():
        sides = sorted(masks.shape[1:])
        is_one_hot = masks.min() >= 0 and (masks.sum(1) == 1).all()
        if sides[0] != sides[1] and (is_one_hot or sides[1] > _MOST_OBLONG * sides[0]):
            raise WrongForm(f"returns `{name}` as {describe(masks)}, with the pixels in one row")
    elif masks.ndim != 4:
        raise WrongForm(f"returns `{name}` as {describe(masks)}")
    elif masks.float().min() < 0 or (masks.float().sum(1) - 1).abs().max() > _SUM_TOLERANCE:
        raise WrongForm(
            f"returns `{name}` of shape {tuple(masks.shape)} that do not sum to 1 over K"
        )


def _check_slots(slots: Tensor, masks: Tensor) -> None:
    are_labels = masks.ndim == 3
    if slots.ndim != 3 or not (are_labels or slots.shape[1] == masks.shape[1]):
        raise WrongForm(f"returns `slots` as {describe(slots)} beside `masks` as {describe(masks)}")


def _check_reconstruction(reconstructed: Tensor, images: Tensor) -> None:
    """Raises if a reconstruction has the wrong shape or scale.

    An untrained model may give any values. A scale is wrong only if another one fits well.
    """
    if reconstructed.shape != images.shape:
        raise WrongForm(
            f"returns `reconstruction` as {describe(reconstructed)} for {describe(images)}"
        )

    error = (reconstructed.clamp(0, 1) - images).square().mean()
    error_of_mean_colour = images.var((2, 3)).mean()
    for scale, units in _OTHER_SCALES.items():
        mean, spread = images.new_tensor(units)[..., None, None]
        other_error = (reconstructed * spread + mean - images).square().mean()
        if other_error < min(error / 2, error_of_mean_colour / 2):
            raise WrongForm(f"returns a `reconstruction` that is {scale}")


def _in_our_types(out: Decomposition, frames: int) -> Decomposition:
    """Labels become whole numbers with masks beside them, and all else float32."""

    def typed(masks: Tensor) -> Tensor:
        return masks.long() if masks.ndim == 3 else masks.float()

    masks = typed(out.masks)
    further_masks = {name: typed(further) for name, further in out.further_masks.items()}
    out = replace(map_parts(out, Tensor.float), further_masks=further_masks)
    if masks.ndim == 4:
        return out

    if out.slots is not None and 0 <= masks.min() <= masks.max() < out.slots.shape[1]:
        # The labels name the slots, so they keep their numbers.
        return replace(out, masks=one_hot(masks, out.slots.shape[1]), labels=masks)

    # The frames of a clip are numbered as one tall image, so that an object keeps its label.
    tall = from_labels(masks.reshape(-1, frames * masks.shape[1], masks.shape[2]))
    assert tall.labels is not None
    labels = tall.labels.view_as(masks)
    return replace(out, masks=one_hot(labels, tall.masks.shape[1]), labels=labels)


def describe(value: Any) -> str:
    """Describes a value's type and shape, for a message."""
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {describe(item)}" for key, item in value.items()) + "}"
    return f"a {type(value).__name__}"
