"""Wraps a user's own nn.Module, which needs nothing of ours, as a model of the suite."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from datamodules.utils.errors import InputError, first_line
from mvba.models.base import SlotModel
from mvba.models.decomposition import Decomposition, from_labels, map_parts, one_hot
from mvba.nn.layers import resize
from mvba.nn.weights import seeded
from mvba.plugins import ComponentSpec
from probing.backbones import Backbone, open_backbone
from probing.device import evaluating

FORWARD_FORM = (
    "forward(images B x 3 x H x W) -> a dict with `masks` (B x K x h x w, summing to 1 over K, or "
    "whole-number labels B x h x w), and optionally `slots` (B x K x D) and `reconstruction` "
    "(like the images)"
)
LOSS_FORM = "loss(images) -> a scalar with a gradient, or a dict of such terms, which are summed"
# The other parts of a Decomposition are read only where the user returns one.
_DICT_PARTS = ("masks", "slots", "reconstruction")
_SUM_TOLERANCE = 0.02  # bf16 has two to three digits


class CustomModel(SlotModel):
    """Runs `net`, and checks what it returns. `net` gets images in [0, 1] at `image_size`.

    `slots` is the number that the baselines get, unless the net's masks give one.
    """

    def __init__(self, net: nn.Module, spec: ComponentSpec, image_size: int, slots: int) -> None:
        super().__init__(image_size, slots)
        self.net = net
        self.spec = spec
        self.title = spec.title
        self.custom_components = {"net": spec}
        self.has_loss = callable(getattr(net, "loss", None))
        weight = next(net.parameters(), torch.empty(0))
        self.mean = self.mean.to(weight.device)
        self.std = self.std.to(weight.device)

        with self.inference(), self._blamed("forward", FORWARD_FORM):
            out = self.infer(self._trial_images())
        self.has_reconstruction = out.reconstruction is not None
        if out.labels is None:
            self.slot_count = out.masks.shape[1]

    def infer(self, inputs: Tensor) -> Decomposition:
        if self.training:
            return self._as_decomposition(self.net(inputs))
        # Many models draw their first slots at random. Their scores must repeat all the same.
        with seeded(0, "evaluation", inputs.device):
            returned = self.net(inputs.contiguous())
        self._check(returned, inputs)
        out = self._as_decomposition(returned)
        if out.masks.ndim == 4:
            return out
        if out.slots is not None and 0 <= out.masks.min() <= out.masks.max() < out.slots.shape[1]:
            # The labels name the slots, so they keep their numbers.
            return replace(out, masks=one_hot(out.masks, out.slots.shape[1]), labels=out.masks)
        renumbered = from_labels(out.masks)
        return replace(out, masks=renumbered.masks, labels=renumbered.labels)

    def training_losses(self, inputs: Tensor, **step_inputs: Tensor) -> dict[str, Tensor]:
        inputs = inputs.contiguous()
        if self.has_loss:
            return self._own_losses(inputs)
        out = self.infer(inputs)
        assert out.reconstruction is not None
        error = (out.reconstruction - inputs).square().mean()
        return {"loss": error, "error": error}

    def validation_loss(self, out: Decomposition, images: Tensor, inputs: Tensor) -> Tensor | None:
        """A model that rebuilds nothing is judged by its own loss, if it has one."""
        if out.reconstruction is not None:
            return super().validation_loss(out, images, inputs)
        if not self.has_loss:
            return None
        with self.inference(), seeded(0, "evaluation", inputs.device):
            return self._own_losses(inputs.contiguous())["loss"].expand(len(inputs))

    def check_trainable(self) -> None:
        super().check_trainable()
        if not (self.has_loss or self.has_reconstruction):
            raise self.spec.error("has neither a `loss` nor a `reconstruction` to train on")
        with evaluating(self), torch.enable_grad(), self._blamed("loss", LOSS_FORM):
            loss = self.training_losses(self._trial_images())["loss"]
        if not loss.requires_grad:
            raise self.spec.error("has a loss without a gradient", LOSS_FORM)

    def as_backbone(self, layers: Sequence[str] | None = None) -> Backbone:
        backbone = open_backbone(self.net, layers)
        backbone.fixed_size = backbone.scene_size = self.image_size
        return backbone

    def _own_losses(self, images: Tensor) -> dict[str, Tensor]:
        returned = self.net.loss(images)  # type: ignore[operator]
        terms = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        if not terms or not all(isinstance(x, Tensor) and x.numel() == 1 for x in terms.values()):
            raise self.spec.error(f"has a loss that returns {_describe(returned)}", LOSS_FORM)
        if "loss" in terms and len(terms) > 1:
            problem = "has a loss that returns a term named 'loss' beside others"
            raise self.spec.error(f"{problem}, which would count a total twice", LOSS_FORM)
        terms = {str(name): term.reshape(()).float() for name, term in terms.items()}
        return {"loss": torch.stack(list(terms.values())).sum(), **terms}

    def _as_decomposition(self, returned: Any) -> Decomposition:
        if not isinstance(returned, Decomposition):
            returned = Decomposition(**{name: returned.get(name) for name in _DICT_PARTS})
        are_labels = returned.masks.ndim == 3
        out = map_parts(returned, Tensor.float)
        return replace(out, masks=returned.masks.long()) if are_labels else out

    def _check(self, returned: Any, images: Tensor) -> None:
        if problem := _departure(returned, images):
            raise self.spec.error(problem, FORWARD_FORM)

    def _trial_images(self) -> Tensor:
        """Smooth colours. There are three images, so that a mix-up of the axes shows."""
        colours = torch.rand(3, 3, 4, 4, generator=torch.Generator().manual_seed(0))
        return resize(colours, (self.image_size, self.image_size)).to(self.mean)

    @contextmanager
    def _blamed(self, method: str, form: str) -> Iterator[None]:
        """Reports an exception as a fault of the user's method."""
        try:
            with seeded(0, "trial", self.mean.device):
                yield
        except InputError:
            raise
        except Exception as error:  # a user's code may raise anything
            size = f"{self.image_size} x {self.image_size}"
            problem = f"fails in `{method}` on {size} images ({first_line(error)})"
            raise self.spec.error(problem, form) from error


def _departure(returned: Any, images: Tensor) -> str | None:
    """Says how the result of `forward` departs from the contract."""
    if isinstance(returned, Decomposition):
        parts = {field.name: getattr(returned, field.name) for field in fields(returned)}
    elif isinstance(returned, Mapping):
        parts = {name: returned.get(name) for name in _DICT_PARTS}
    else:
        return f"returns {_describe(returned)}"
    if parts["masks"] is None:
        return "returns no `masks`"
    for name, part in parts.items():
        if part is None:
            continue
        if not (isinstance(part, Tensor) and part.ndim > 1 and len(part) == len(images)):
            return f"returns `{name}` as {_describe(part)} for {len(images)} images"
        if not part.isfinite().all():
            return f"returns `{name}` that are not finite"

    masks, slots, reconstruction = (parts[name] for name in _DICT_PARTS)
    are_labels = masks.ndim == 3 and not masks.is_floating_point()
    if not are_labels:
        if masks.ndim != 4:
            return f"returns `masks` as {_describe(masks)}"
        if masks.min() < 0 or (masks.float().sum(1) - 1).abs().max() > _SUM_TOLERANCE:
            return f"returns `masks` of shape {tuple(masks.shape)} that do not sum to 1 over K"
    if slots is not None:
        has_one_for_each_mask = are_labels or slots.shape[1] == masks.shape[1]
        if slots.ndim != 3 or not has_one_for_each_mask:
            return f"returns `slots` as {_describe(slots)} beside `masks` as {_describe(masks)}"
    if reconstruction is not None and reconstruction.shape != images.shape:
        return f"returns `reconstruction` as {_describe(reconstruction)} for {_describe(images)}"
    return None


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_describe(item)}" for key, item in value.items()) + "}"
    return f"a {type(value).__name__}"
