"""The contract between a model and the rest of the suite.

A user's model is any nn.Module that takes images and returns masks. `custom.py` wraps it in a
`SlotModel`. Our own models subclass `SlotModel` directly. They write `infer`, and override
whichever of the other methods they do differently.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from datamodules.utils.errors import InputError, require
from mvba.losses.reconstruction import slots_used
from mvba.models.decomposition import MAX_SLOTS, Decomposition, concatenated, map_parts, resized
from mvba.models.probed import ModelStages
from mvba.nn.carrying import Previous
from mvba.nn.frozen import FrozenBackbone, joined
from mvba.nn.layers import full_precision, resize
from mvba.nn.weights import load_with_other_slots
from mvba.plugins import ComponentSpec
from mvba.postprocess.refinement import Refinement
from probing.backbones.base import Activation, Backbone
from probing.device import evaluating

# Slots x pixels that are decoded at once outside training. Each takes under 1 kB while it lasts.
_SLOT_PIXELS_AT_ONCE = 2**19


class StepShare(NamedTuple):
    """One pass's share of an optimiser step, which devices and accumulation may divide."""

    step: int
    images: int  # in this pass
    part: int  # the number of this pass, over all devices
    parts: int


class SlotModel(nn.Module):
    """A model that splits images into slots.

    It works on its own `inputs`: standardised pixels at `image_size`, or the patch features of a
    frozen backbone. `decompose` is the way in for users, and takes images of any size.
    """

    mean: Tensor
    std: Tensor

    title = "the model"  # for messages
    has_teacher = False  # whether training needs pseudo-labels from the backbone's attention
    takes_attention = False  # whether its inputs are the backbone's attention, not its features
    is_guided = False  # whether its inputs are both, one after the other
    alpha_streams: tuple[str, ...] = ()  # the NAMEs of the `alpha_NAME` parts that it gives
    slot_layers: tuple[str, ...] = ()  # the children that may hold weights for each slot
    carries_slots = False  # whether it follows a video with `infer_after`
    clip_frames = 1  # the frames of a training batch that it carries its slots through
    masks_from = "decoder"  # or "attention"
    chooses_masks = False  # whether each validation sets `masks_from`
    refinement = Refinement()
    chunk_size: int | None = None  # images at once outside training; None for a memory budget
    rebuild: Callable[..., "SlotModel"] | None = None  # takes `slots`, `seed` or `recipe`

    def __init__(
        self,
        image_size: int,
        slots: int,
        backbone: FrozenBackbone | None = None,
        mean: tuple[float, ...] = (0.0, 0.0, 0.0),
        std: tuple[float, ...] = (1.0, 1.0, 1.0),
    ) -> None:
        super().__init__()
        self.image_size = image_size
        self.slot_count = slots
        self.backbone = backbone
        self.input_size = backbone.grid_size if backbone else image_size
        self.built_from: dict[str, Any] = {}  # the sections of the config
        self.custom_components: dict[str, ComponentSpec] = {}  # the user's, by attribute name
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1), persistent=False)

    # What a model writes.

    def infer(self, inputs: Tensor) -> Decomposition:
        """Splits prepared inputs. The masks may have any size."""
        raise NotImplementedError

    def infer_after(
        self, inputs: Tensor, previous: Previous | None
    ) -> tuple[Decomposition, Previous]:
        """Splits one frame, and starts from what it returned for the frame before."""
        raise NotImplementedError

    def render(self, out: Decomposition) -> Decomposition:
        """Decodes the `slots` of a decomposition again."""
        raise InputError(f"{self.title} has no decoder that takes edited slots")

    def step_inputs(self, share: StepShare) -> dict[str, Tensor]:
        """Further arguments of `training_losses`: whatever depends on the step's number."""
        return {}

    def training_losses(self, inputs: Tensor, **step_inputs: Tensor) -> dict[str, Tensor]:
        """Returns the `loss` to minimise, and any other scalars to log."""
        out = self.infer(inputs)
        if out.reconstruction is None:
            error = (out.features - inputs).square().mean()  # type: ignore[operator]
        else:
            error = (self.standardise(out.reconstruction) - inputs).square().mean()
        return {"loss": error, "error": error, "slots_used": slots_used(out.masks.flatten(2))}

    def validation_loss(self, out: Decomposition, images: Tensor, inputs: Tensor) -> Tensor | None:
        """Each image's squared error in the units of the inputs, if anything is rebuilt."""
        if out.reconstruction is not None:
            return ((out.reconstruction - images) / self.std).square().mean((1, 2, 3))
        if out.features is not None:
            return (out.features - inputs).square().mean((1, 2, 3))
        return None

    def check_trainable(self) -> None:
        """Refuses a model that training could not change."""
        require(
            any(parameter.requires_grad for parameter in self.parameters()),
            f"{self.title} has no weights to train; score it with `mvba evaluate`",
        )

    def activations(self, inputs: Tensor) -> dict[str, Activation]:
        """The layers that `probing` measures, in order of depth."""
        slots = self.infer(inputs).slots
        if slots is None:
            raise InputError(f"{self.title} has no layers to probe")
        return {"slots": Activation(slots, are_slots=True)}

    # What every model gets.

    def forward(self, images: Tensor) -> Decomposition:
        return self.infer(self.prepare(images))

    def prepare(self, images: Tensor) -> Tensor:
        """Turns images in [0, 1], of any size, into the model's inputs."""
        images = resize(images, (self.image_size, self.image_size))
        if self.backbone is None:
            return self.standardise(images)
        if self.is_guided:
            return joined(*self.backbone.with_attention(images))
        return self.backbone(images)

    def target_of(self, inputs: Tensor) -> Tensor:
        """The part of the inputs that the model encodes and rebuilds."""
        if self.backbone and self.is_guided:
            return inputs[:, : self.backbone.channels]
        return inputs

    def standardise(self, colours: Tensor) -> Tensor:
        return (colours - self.mean) / self.std

    def to_colours(self, inputs: Tensor) -> Tensor:
        return inputs * self.std + self.mean

    def decompose(self, images: Tensor, slots: int | None = None) -> Decomposition:
        """Splits float images, B x 3 x H x W in [0, 1], into `slots` slots or the model's own.

        Any size and any number will do. Results are at the images' size and on their device.
        """
        images = checked_images(images)
        model = self if slots is None else self.with_slots(slots)
        return model.decompose_batch(images)

    def decompose_batch(self, images: Tensor, inputs: Tensor | None = None) -> Decomposition:
        """Does the work of `decompose`, for a caller that may have the inputs already."""

        def decompose_rows(rows: slice) -> Decomposition:
            some_images = images[rows].to(self.mean)
            some_inputs = self.prepare(some_images) if inputs is None else inputs[rows]
            out = self.infer_and_refine(some_images, some_inputs)
            return map_parts(out, lambda part: part.to(images.device))

        return self._in_chunks(decompose_rows, len(images))

    def infer_and_refine(self, images: Tensor, inputs: Tensor) -> Decomposition:
        return self.refine(self.infer(inputs), images)

    def refine(self, out: Decomposition, images: Tensor) -> Decomposition:
        """Brings what was inferred to the size of the images, and fits its masks to them."""
        out = resized(out, images.shape[2:])
        masks = self.refinement(self._chosen_masks(out), images, out.slot_images)
        return out if masks is out.masks else replace(out, masks=masks, painted_masks=out.masks)

    def decode(self, out: Decomposition) -> Decomposition:
        """Decodes a decomposition's `slots` again, such as after `dataclasses.replace`.

        An edited scene has no image to refine its masks on, so it gets the decoder's own.
        """

        def render_rows(rows: slice) -> Decomposition:
            piece = map_parts(out, lambda part: part[rows].to(self.mean))
            piece = resized(self.render(piece), out.masks.shape[2:])
            return map_parts(piece, lambda part: part.to(out.masks.device))

        fresh = self._in_chunks(render_rows, len(out.masks))
        masks = self._chosen_masks(fresh)
        if out.painted_masks is not None:
            masks = out.masks.where(_is_unedited(out, fresh)[:, None, None, None], masks)
        if masks is fresh.masks:
            return fresh
        return replace(fresh, masks=masks, painted_masks=fresh.masks)

    def with_slots(self, count: int) -> "SlotModel":
        """A copy of this model that has another number of slots."""
        is_valid = type(count) is int and 2 <= count <= MAX_SLOTS
        require(is_valid, f"slots must be from 2 to {MAX_SLOTS}")
        if count == self.slot_count:
            return self
        if self.rebuild is None:
            raise InputError(f"{self.title} cannot be given another number of slots")
        other = self.rebuild(slots=count).to(self.mean).train(self.training)
        other.masks_from = self.masks_from
        weights = self.state_dict()
        if untrained := load_with_other_slots(other, weights, count, self.slot_layers, self.title):
            message = f"the added slots' {', '.join(untrained)} were never trained"
            warnings.warn(message, stacklevel=2)
        return other

    def as_backbone(self, layers: Sequence[str] | None = None) -> Backbone:
        """How `probing.probe` reads this model."""
        return ModelStages(type(self).__name__, self)

    def _chosen_masks(self, out: Decomposition) -> Tensor:
        if self.masks_from == "decoder" or out.maps is None:
            return out.masks
        maps = resize(out.maps, out.masks.shape[2:])
        return maps / maps.sum(1, keepdim=True).clamp(min=1e-12)

    def _in_chunks(self, work: Callable[[slice], Decomposition], count: int) -> Decomposition:
        """Works through a batch a few images at a time, and takes half as many if memory ends."""
        within_budget = _SLOT_PIXELS_AT_ONCE // (self.slot_count * self.input_size**2)
        size = min(count, self.chunk_size or max(1, within_budget))
        pieces = []
        done = 0
        with self.inference():
            while done < count:
                try:
                    pieces.append(work(slice(done, done + size)))
                    done += size
                except torch.OutOfMemoryError:
                    if size == 1:
                        raise
                    size = self.chunk_size = size // 2
        return concatenated(pieces)

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Eval mode, in float32 and without gradients."""
        with torch.no_grad(), evaluating(self), full_precision(self.mean):
            yield


def _is_unedited(before: Decomposition, decoded: Decomposition) -> Tensor:
    """For each image, whether decoding it again gave the same masks and values."""
    values = "slot_images" if decoded.features is None else "features"
    mask_gap = (decoded.masks - before.painted_masks).abs()  # type: ignore[operator]
    value_gap = (getattr(decoded, values) - getattr(before, values)).abs()
    return torch.maximum(mask_gap.flatten(1).amax(1), value_gap.flatten(1).amax(1)) < 1e-3


def checked_images(images: Any) -> Tensor:
    """Refuses what is not a batch of images in [0, 1]."""
    batch = torch.as_tensor(images)
    require(
        batch.ndim == 4 and batch.shape[1] == 3 and batch.numel(),
        f"images must be B x 3 x H x W, not {tuple(batch.shape)}",
    )
    require(
        batch.is_floating_point() and batch.min() >= -0.01 and batch.max() <= 1.01,
        "images must be floats in [0, 1]; divide 8-bit pixels by 255, and do not normalise them",
    )
    return batch
