"""Runs any model outside training: in chunks, at any image size, and with post-processing."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple, Self, TypeVar

import torch
from PIL import Image
from torch import Tensor, nn

from datamodules.readers.signatures import Signatures, joined
from datamodules.utils.errors import InputError, require
from datamodules.utils.plugins import ComponentSpec
from mvba.images import checked_images
from mvba.models.base import Features, Inputs, SlotModel, has
from mvba.models.decomposition import MAX_SLOTS, Decomposition, concatenated, map_parts, resized
from mvba.nn.layers import resize
from mvba.nn.weights import load_with_other_slots, seeded
from mvba.postprocess.options import PostprocessOptions
from mvba.postprocess.refinement import fit_masks
from mvba.probed import ModelStages
from probing.backbones.base import Backbone
from probing.device import evaluating

T = TypeVar("T")

# Slots x pixels that are decoded at once outside training. Each takes under 1 kB while it lasts.
_SLOT_PIXELS_AT_ONCE = 2**19


class BeforeAndAfter(NamedTuple):
    """Both are at the size of the images. Without post-processing they are one and the same."""

    raw: Decomposition
    refined: Decomposition


class Predictor(nn.Module):
    """Wraps a model for inference, and holds what the suite records about it.

    It shares the model's weights under their own names, and passes on its attributes.

    Args:
        model: Any of `mvba.models`.
        postprocess: What is done to its masks. By default, nothing is.
        masks_from: Whether its masks are the "decoder"'s or the "attention"'s.
        title: Names the model in messages.
        seed: That of its first weights, from which any slots that are added get theirs.
        custom_classes: The user's classes that it was built from, by the model's attribute.
        code: A digest of each file of the user's that was imported when it was built.
        training_images: The stored images that it was trained on, which no test may hold.
    """

    model: Any

    def __init__(
        self,
        model: SlotModel,
        postprocess: PostprocessOptions | None = None,
        masks_from: str = "decoder",
        *,
        title: str = "the model",
        seed: int = 0,
        custom_classes: Mapping[str, ComponentSpec] | None = None,
        code: Mapping[str, str | None] | None = None,
        training_images: Signatures | None = None,
    ) -> None:
        vars(self)["model"] = model  # not as a child, or the names of its weights would change
        is_training = model.training
        super().__init__()
        self.training = is_training
        for name in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[name] = vars(model)[name]

        self.postprocess = postprocess or PostprocessOptions()
        self.masks_from = masks_from
        self.title = title
        self.seed = seed
        self.custom_classes = dict(custom_classes or {})
        self.code = dict(code or {})
        self.training_images = training_images
        self.chunk_size: int | None = None  # images at once; it is set when memory runs out
        require(
            has(model, "restart") or not self.postprocess.restarts,
            f"postprocess.restarts: {title} has no way to start a slot anew",
        )

    def __getattr__(self, name: str) -> Any:
        if "model" not in vars(self) or name.startswith("__"):  # as while it is being copied
            raise AttributeError(name)
        return getattr(self.model, name)

    @property
    def training(self) -> bool:
        return bool(self.model.training)

    @training.setter
    def training(self, mode: bool) -> None:
        self.model.training = mode

    @property
    def device(self) -> torch.device | None:
        """Where its weights are. A model without any works wherever its images are."""
        return next((x.device for x in chain(self.parameters(), self.buffers())), None)

    # Inference.

    def forward(self, images: Tensor | Image.Image, slots: int | None = None) -> Decomposition:
        """Does what `decompose` does."""
        return self.decompose(images, slots)

    def decompose(self, images: Tensor | Image.Image, slots: int | None = None) -> Decomposition:
        """Splits images into `slots` slots, or the model's own number.

        It takes floats in [0, 1] as B x 3 x H x W, or one Pillow image. Any size and any number
        will do. Results are at the images' size and on their device.
        """
        batch = checked_images(images)
        predictor = self if slots is None else self.with_slots(slots)
        return predictor.before_and_after(batch, with_raw=False).refined

    def before_and_after(
        self,
        images: Tensor,
        features: Features | None = None,
        with_raw: bool = True,
        images_at_once: int | None = None,
    ) -> BeforeAndAfter:
        """Does the work of `decompose`, and also returns the result without post-processing.

        `features` are the model's embedding of the images, if that is at hand.
        """
        keeps_raw = with_raw and bool(self.postprocess.steps(is_video=False))

        def split_rows(rows: slice) -> BeforeAndAfter:
            some_images = images[rows].to(self.device, torch.float32)
            inputs = rows_of(features, rows) if features else self.inputs_for(some_images)
            raw, refined = self.split(some_images, inputs)
            refined = _moved(refined, images.device)
            return BeforeAndAfter(_moved(raw, images.device) if keeps_raw else refined, refined)

        pieces = self._in_chunks(split_rows, len(images), images_at_once)
        refined = concatenated([piece.refined for piece in pieces])
        raw = concatenated([piece.raw for piece in pieces]) if keeps_raw else refined
        return BeforeAndAfter(raw, refined)

    def inputs_for(self, images: Tensor) -> Inputs:
        """Returns the images, or their features if the model has a backbone."""
        return self.model.embed(images) if self.model.backbone else images  # type: ignore[no-any-return]

    def split(self, images: Tensor, inputs: Inputs, state: Any = None) -> BeforeAndAfter:
        """Runs the model once, and post-processes what it finds. `state` is the last frame's."""
        found = self.model(inputs) if state is None else self.model(inputs, state)
        restarted = found
        if self.postprocess.restarts:
            restarted = self.model.restart(inputs, state, found, self.postprocess.restarts)
        return self.refine(images, found, restarted)

    def refine(
        self, images: Tensor, found: Decomposition, restarted: Decomposition
    ) -> BeforeAndAfter:
        """Brings what the model found to the size of the images, and fits its masks to them."""
        size = images.shape[2:]
        raw = self._with_chosen_masks(resized(found, size))
        out = raw if restarted is found else self._with_chosen_masks(resized(restarted, size))
        if self.postprocess.fits_masks:
            masks = fit_masks(out.segments, images, self.postprocess, out.slot_images)
            out = _with_masks(out, masks)
        return BeforeAndAfter(raw, out)

    def decode(self, out: Decomposition) -> Decomposition:
        """Decodes a decomposition's `slots` again, such as after `dataclasses.replace`.

        An edited scene has no image to refine its masks on, so it gets the decoder's own.
        """
        require(has(self.model, "render"), f"{self.title} has no decoder that takes edited slots")
        _require_fitting_slots(out, self.model.arguments["slot_dim"])

        def render_rows(rows: slice) -> Decomposition:
            piece = map_parts(out, lambda part: part[rows].to(self.device, torch.float32))
            piece = replace(self.model.render(piece), painted_masks=None)
            return _moved(resized(piece, out.masks.shape[2:]), out.masks.device)

        decoded = concatenated(self._in_chunks(render_rows, len(out.masks)))
        fresh = self._with_chosen_masks(decoded)
        if out.painted_masks is None:
            return fresh

        is_unedited = _is_unedited(out, decoded)[:, None, None, None]
        masks = out.masks.where(is_unedited, fresh.masks)
        return replace(decoded, masks=masks, painted_masks=decoded.masks)

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Switches to eval mode, in float32 and without gradients."""
        device_type = (self.device or torch.device("cpu")).type
        with torch.no_grad(), evaluating(self.model), torch.autocast(device_type, enabled=False):
            yield

    def _in_chunks(
        self, work: Callable[[slice], T], count: int, images_at_once: int | None = None
    ) -> list[T]:
        """Works through a batch a few images at a time, and takes half as many if memory ends."""
        model = self.model
        side = model.backbone.grid_size if model.backbone else model.image_size
        within_budget = max(1, _SLOT_PIXELS_AT_ONCE // (model.slot_count * side**2))
        size = min(count, self.chunk_size or images_at_once or within_budget)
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

    def _with_chosen_masks(self, out: Decomposition) -> Decomposition:
        maps = attention_maps(out)
        if self.masks_from == "decoder" or maps is None:
            return out
        maps = resize(maps, out.masks.shape[2:])
        return _with_masks(out, maps / maps.sum(1, keepdim=True).clamp(min=1e-12))

    # Variations. Each leaves this predictor as it is.

    def changed(self, **changes: Any) -> Self:
        """Returns a predictor with other arguments, which shares all else with this one."""
        arguments = {
            "model": self.model,
            "postprocess": self.postprocess,
            "masks_from": self.masks_from,
            "title": self.title,
            "seed": self.seed,
            "custom_classes": self.custom_classes,
            "code": self.code,
            "training_images": self.training_images,
        }
        return type(self)(**(arguments | changes))

    @property
    def takes_slots(self) -> bool:
        """Whether the model can be built with another number of slots."""
        return "slots" in self.model.arguments

    def with_slots(self, count: int) -> Self:
        """Returns a predictor for a copy of the model that has another number of slots."""
        is_valid = type(count) is int and 2 <= count <= MAX_SLOTS
        require(is_valid, f"slots must be from 2 to {MAX_SLOTS}")
        if count == self.model.slot_count:
            return self
        require(self.takes_slots, f"{self.title} cannot be given another number of slots")
        return self.with_arguments(slots=count)

    def with_arguments(self, **arguments: Any) -> Self:
        """Returns a predictor for a model that has these arguments, and this one's weights."""
        with seeded(self.seed, "model"):
            other = self.model.rebuilt(**arguments).to(self.device).train(self.training)
        if untrained := load_with_other_slots(other, self.state_dict()):
            message = f"the added slots' {', '.join(untrained)} were never trained"
            warnings.warn(message, stacklevel=3)
        return self.changed(model=other)

    # Records.

    def take_masks_from(self, source: str) -> None:
        """Chooses which of the model's outputs is scored as its masks."""
        self.masks_from = source

    def add_training_images(self, images: Signatures | None) -> None:
        """Remembers the signatures of training images, so that no test set can hold them."""
        self.training_images = joined([self.training_images, images])

    def check_trainable(self) -> None:
        """Raises if training could not change the model."""
        require(
            any(parameter.requires_grad for parameter in self.parameters()),
            f"{self.title} has no weights to train; score it with `mvba evaluate`",
        )
        if has(self.model, "check_trainable"):
            self.model.check_trainable()

    def as_backbone(self, layers: Sequence[str] | None = None) -> Backbone:
        """Returns the model as `probing.probe` reads it."""
        own = self.model.as_backbone(layers) if has(self.model, "as_backbone") else None
        return own or ModelStages(type(self.model).__name__, self)


def attention_maps(out: Decomposition) -> Tensor | None:
    """Returns the maps that `model.masks: attention` takes as masks, if the model gives any."""
    maps = out.further_masks.get("attention", out.maps)
    return maps if maps is not None and maps.ndim == 4 else None


def rows_of(inputs: Inputs, rows: slice) -> Inputs:
    """Returns some images of a batch, or of their features."""
    if isinstance(inputs, Tensor):
        return inputs[rows]
    return {name: values[rows] for name, values in inputs.items()}


def _with_masks(out: Decomposition, masks: Tensor) -> Decomposition:
    painted_masks = out.masks if out.painted_masks is None else out.painted_masks
    return replace(out, masks=masks, painted_masks=painted_masks, labels=None)


def _moved(out: Decomposition, device: torch.device) -> Decomposition:
    return map_parts(out, lambda part: part.to(device))


def _require_fitting_slots(out: Decomposition, slot_dim: int) -> None:
    if out.slots is None or out.maps is None:
        raise InputError("decoding needs the slots of a decomposition, and their maps")
    require(
        out.slots.shape[1:] == (out.maps.shape[1], slot_dim),
        f"slots must be B x {out.maps.shape[1]} x {slot_dim} to go with their maps, "
        f"not {tuple(out.slots.shape)}",
    )


def _is_unedited(before: Decomposition, decoded: Decomposition) -> Tensor:
    """Returns for each image whether decoding it again gave the same masks and values."""
    values = "slot_images" if decoded.features is None else "features"
    mask_gap = (decoded.masks - before.painted_masks).abs()  # type: ignore[operator]
    value_gap = (getattr(decoded, values) - getattr(before, values)).abs()
    return torch.maximum(mask_gap.flatten(1).amax(1), value_gap.flatten(1).amax(1)) < 1e-3
