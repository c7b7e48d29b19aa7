"""The contract between a model and the rest of the suite.

A user's model is any nn.Module that takes images and returns masks. `custom.py` wraps it in a
`SlotModel`. Our own models subclass `SlotModel` directly. They write `forward`, and override
whichever of the other methods they do differently.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from datamodules.readers.images import to_rgb
from datamodules.readers.signatures import Signatures
from datamodules.utils.errors import InputError, require
from datamodules.utils.plugins import ComponentSpec
from mvba.losses.reconstruction import slots_used
from mvba.models.decomposition import MAX_SLOTS, Decomposition, concatenated, map_parts, resized
from mvba.models.probed import ModelStages
from mvba.nn.frozen import FrozenBackbone
from mvba.nn.layers import full_precision, resize
from mvba.nn.weights import load_with_other_slots
from mvba.postprocess.options import PostprocessOptions
from mvba.postprocess.refined import BeforeAndAfter, Refined, with_chosen_masks
from probing.backbones.base import Activation, Backbone
from probing.device import evaluating

T = TypeVar("T")

Inputs = dict[str, Tensor]
"""All that a model needs of a batch, with a row for each image.

"image" is what the model encodes and rebuilds: B x C x h x w pixels, or a backbone's patches.
"""

# Slots x pixels that are decoded at once outside training. Each takes under 1 kB while it lasts.
_SLOT_PIXELS_AT_ONCE = 2**19


class SlotModel(nn.Module):
    """A model that splits images into slots. `decompose` is the way in for users."""

    mean: Tensor
    std: Tensor

    # What a model may say of itself.
    clip_frames = 1  # above 1, its loss takes clips of so many frames, one after another
    carries_slots = False  # whether its `forward` takes a frame of a video, and a state
    takes_clips = False  # whether it splits a whole video at once, with `forward_clip`
    can_restart = False  # whether it has `restart`
    has_attention = True  # whether it gives maps that `model.masks` can take as its masks
    has_loss = True
    has_own_optimizers = False
    draws_per_image = 0  # the uniform random numbers that its loss needs
    slot_layers: tuple[str, ...] = ()  # the children that may hold weights for each slot

    # What the suite sets, alike for every model.
    title = "the model"  # for messages
    postprocess = PostprocessOptions()
    masks_from = "decoder"  # or "attention"
    chooses_masks = False  # whether each validation sets `masks_from`
    chunk_size: int | None = None  # images at once outside training; None for a memory budget
    training_images: Signatures | None = None  # the stored ones, which no test may hold
    blueprint: Any = None  # a `build.Blueprint`, which can build this model again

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
        self.input_channels = backbone.channels if backbone else 3
        self.custom_components: dict[str, ComponentSpec] = {}  # the user's, by attribute name
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1), persistent=False)

    # What a model writes.

    def inputs_from(self, images: Tensor) -> Inputs:
        """Does the work that no training changes. The suite may cache all of it, by its names."""
        return {"image": self.prepare(images)}

    def forward(self, inputs: Inputs, state: Any = None) -> Decomposition:
        """Splits a batch. The masks may have any size. `state` is that of the frame before."""
        raise NotImplementedError

    def loss(self, inputs: Inputs, step: Tensor, draws: Tensor) -> dict[str, Tensor]:
        """Returns the `loss` to minimise, and any other scalars to log.

        `step` counts the optimiser's updates so far. `draws` is B x `draws_per_image`, and does
        not depend on how many devices share the step.
        """
        out = self(inputs)
        error = (self.rebuilt_inputs(out) - inputs["image"]).square().mean()
        return {"loss": error, "error": error, "slots_used": slots_used(out.masks.flatten(2))}

    def render(self, out: Decomposition) -> Decomposition:
        """Decodes the `slots` of a decomposition again."""
        raise InputError(f"{self.title} has no decoder that takes edited slots")

    def activations(self, inputs: Inputs) -> dict[str, Activation]:
        """The layers that `probing` measures, in order of depth."""
        slots = self(inputs).slots
        if slots is None:
            raise InputError(f"{self.title} has no layers to probe")
        return {"slots": Activation(slots, are_slots=True)}

    def own_optimizers(self) -> Any:
        """With `has_own_optimizers`, it returns what Lightning's `configure_optimizers` does."""
        raise NotImplementedError

    def check_trainable(self) -> None:
        """Refuses a model that training could not change."""
        require(
            any(parameter.requires_grad for parameter in self.parameters()),
            f"{self.title} has no weights to train; score it with `mvba evaluate`",
        )

    # What every model gets.

    def use_postprocess(self, options: PostprocessOptions) -> None:
        require(
            self.can_restart or not options.restarts,
            f"postprocess.restarts: {self.title} has no way to start a slot anew",
        )
        self.postprocess = options

    def at_image_size(self, images: Tensor) -> Tensor:
        return resize(images, (self.image_size, self.image_size))

    def prepare(self, images: Tensor) -> Tensor:
        """Turns images in [0, 1], of any size, into standardised pixels or a backbone's patches."""
        images = self.at_image_size(images)
        return self.backbone(images) if self.backbone else self.standardise(images)

    def standardise(self, colours: Tensor) -> Tensor:
        return (colours - self.mean) / self.std

    def to_colours(self, pixels: Tensor) -> Tensor:
        return pixels * self.std + self.mean

    def rebuilt_inputs(self, out: Decomposition) -> Tensor:
        """The reconstruction, in the units of `inputs["image"]`."""
        if out.reconstruction is not None:
            return self.standardise(out.reconstruction)
        assert out.features is not None
        return out.features

    def decompose(self, images: Tensor | Image.Image, slots: int | None = None) -> Decomposition:
        """Splits images into `slots` slots, or the model's own number.

        It takes floats in [0, 1] as B x 3 x H x W, or one Pillow image. Any size and any number
        will do. Results are at the images' size and on their device.
        """
        images = checked_images(images)
        model = self if slots is None else self.with_slots(slots)
        return model.before_and_after(images, with_raw=False).refined

    def before_and_after(
        self, images: Tensor, inputs: Inputs | None = None, with_raw: bool = True
    ) -> BeforeAndAfter:
        """Does the work of `decompose`, and also returns the result without post-processing."""
        refined_model = Refined(self, self.postprocess)
        keeps_raw = with_raw and bool(self.postprocess.steps(is_video=False))

        def split_rows(rows: slice) -> BeforeAndAfter:
            some_images = images[rows].to(self.mean)
            some_inputs = self.inputs_from(some_images) if inputs is None else rows_of(inputs, rows)
            raw, refined = refined_model(some_images, some_inputs)
            refined = _moved(refined, images.device)
            return BeforeAndAfter(_moved(raw, images.device) if keeps_raw else refined, refined)

        pieces = self._in_chunks(split_rows, len(images))
        refined = concatenated([piece.refined for piece in pieces])
        raw = concatenated([piece.raw for piece in pieces]) if keeps_raw else refined
        return BeforeAndAfter(raw, refined)

    def decode(self, out: Decomposition) -> Decomposition:
        """Decodes a decomposition's `slots` again, such as after `dataclasses.replace`.

        An edited scene has no image to refine its masks on, so it gets the decoder's own.
        """

        def render_rows(rows: slice) -> Decomposition:
            piece = map_parts(out, lambda part: part[rows].to(self.mean))
            piece = replace(self.render(piece), painted_masks=None)
            return _moved(resized(piece, out.masks.shape[2:]), out.masks.device)

        decoded = concatenated(self._in_chunks(render_rows, len(out.masks)))
        fresh = with_chosen_masks(decoded, self.masks_from)
        if out.painted_masks is None:
            return fresh

        is_unedited = _is_unedited(out, decoded)[:, None, None, None]
        masks = out.masks.where(is_unedited, fresh.masks)
        return replace(decoded, masks=masks, painted_masks=decoded.masks)

    def with_slots(self, count: int) -> "SlotModel":
        """A copy of this model that has another number of slots."""
        is_valid = type(count) is int and 2 <= count <= MAX_SLOTS
        require(is_valid, f"slots must be from 2 to {MAX_SLOTS}")
        if count == self.slot_count:
            return self
        require(self.takes_slots, f"{self.title} cannot be given another number of slots")

        other: SlotModel = self.blueprint.changed(slots=count).build()
        other.to(self.mean).train(self.training)
        other.masks_from = self.masks_from
        other.training_images = self.training_images
        other.postprocess = self.postprocess
        weights = self.state_dict()
        if untrained := load_with_other_slots(other, weights, count, self.slot_layers, self.title):
            message = f"the added slots' {', '.join(untrained)} were never trained"
            warnings.warn(message, stacklevel=2)
        return other

    @property
    def takes_slots(self) -> bool:
        """Whether it can be built with another number of slots."""
        return bool(self.blueprint and self.blueprint.takes("slots"))

    def as_backbone(self, layers: Sequence[str] | None = None) -> Backbone:
        """How `probing.probe` reads this model."""
        return ModelStages(type(self).__name__, self)

    def _in_chunks(self, work: Callable[[slice], T], count: int) -> list[T]:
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
        return pieces

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Eval mode, in float32 and without gradients."""
        with torch.no_grad(), evaluating(self), full_precision(self.mean):
            yield


def rows_of(inputs: Inputs, rows: slice | Tensor) -> Inputs:
    return {name: values[rows] for name, values in inputs.items()}


def _moved(out: Decomposition, device: torch.device) -> Decomposition:
    return map_parts(out, lambda part: part.to(device))


def _is_unedited(before: Decomposition, decoded: Decomposition) -> Tensor:
    """For each image, whether decoding it again gave the same masks and values."""
    values = "slot_images" if decoded.features is None else "features"
    mask_gap = (decoded.masks - before.painted_masks).abs()  # type: ignore[operator]
    value_gap = (getattr(decoded, values) - getattr(before, values)).abs()
    return torch.maximum(mask_gap.flatten(1).amax(1), value_gap.flatten(1).amax(1)) < 1e-3


def checked_images(images: Any) -> Tensor:
    """Returns a batch of images in [0, 1], and refuses what is not one."""
    if isinstance(images, Image.Image):
        pixels = torch.tensor(np.asarray(to_rgb(images)))  # H x W x 3
        return pixels.permute(2, 0, 1)[None] / 255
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
