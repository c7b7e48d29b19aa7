"""Wraps a user's own nn.Module, which needs nothing of ours, as a model of the suite."""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from datamodules.utils.errors import InputError, first_line, require
from datamodules.utils.plugins import ComponentSpec
from mvba.building import custom_outputs
from mvba.building.custom_outputs import WrongForm, describe
from mvba.models.base import Inputs, SlotModel, has
from mvba.models.decomposition import Decomposition, map_parts
from mvba.nn.layers import resize
from mvba.nn.weights import seeded
from probing.backbones import Backbone, open_backbone
from probing.device import evaluating

LOSS_FORM = (
    "loss(images) or loss(images, step) -> a scalar with a gradient, or a dict of such terms, "
    "which are summed"
)

_HOOK = re.compile(r"on_\w+|\w+_step|configure_\w+|optimizer_zero_grad|backward")
_UNUSED_HOOKS = set(filter(_HOOK.fullmatch, dir(LightningModule))) - {
    "configure_optimizers",
    "global_step",
    "on_gpu",
}


def wrapped(
    spec: ComponentSpec, image_size: int, slots: int, frames: int, net: nn.Module | None = None
) -> "CustomModel":
    """Wraps a user's module, so that it meets the contract of our models.

    Args:
        spec: Names its class and its arguments.
        image_size: Side of the images that it gets.
        slots: The number that the baselines get, unless the net's masks give one.
        frames: The length of a training clip.
        net: The module, if it is built already.
    """
    if net is None:
        net = spec.build("a constructor that takes model.architecture.init_args alone")
    if getattr(net, "takes_clips", False):
        return CustomClipModel(net, spec, image_size, slots, frames)
    return CustomModel(net, spec, image_size, slots)


class CustomModel(SlotModel):
    """Runs `net`, and checks what it returns. `net` gets images in [0, 1] at `image_size`."""

    form = custom_outputs.IMAGE_FORM

    def __init__(
        self, net: nn.Module, spec: ComponentSpec, image_size: int, slots: int, frames: int = 1
    ) -> None:
        super().__init__(image_size, slots)
        self.arguments = {"spec": spec, "image_size": image_size}
        self.net: Any = net
        self.spec = spec
        self.clip_frames = frames
        with self._on_trial("forward", self.form), torch.no_grad():
            out = self._try_forward()
        if out.labels is None:
            self.slot_count = out.masks.shape[1]

        self._has_own_loss = has(net, "loss")
        self._reads_step = self._has_own_loss and _takes_step(self.net.loss)
        if not self._has_own_loss and out.reconstruction is None:
            self.loss = None  # type: ignore[assignment]
        if not _overrides(net, "configure_optimizers"):
            self.configure_optimizers = None  # type: ignore[assignment]

    def _try_forward(self) -> Decomposition:
        return self.forward(self._trial_images(3))

    def forward(self, images: Inputs) -> Decomposition:
        return self._split(self.prepare(images))

    def rebuilt(self, **changes: Any) -> Any:
        return wrapped(self.spec, self.image_size, self.slot_count, self.clip_frames)

    def _split(self, given: Tensor) -> Decomposition:
        # Many models draw their first slots at random. Their scores must repeat all the same.
        with seeded(0, "evaluation", given.device):
            returned = self.net(given.contiguous())
        try:
            return custom_outputs.read_output(returned, given)
        except WrongForm as problem:
            raise self.spec.error(str(problem), self.form) from None

    def _training_batch(self, images: Tensor) -> Tensor:
        return self.prepare(images).contiguous()

    def loss(self, images: Tensor, step: Tensor) -> dict[str, Tensor]:
        given = self._training_batch(images)
        if self._has_own_loss:
            returned = self.net.loss(given, step=step) if self._reads_step else self.net.loss(given)
            # A subclass of one of our models returns its total, and scalars that are only logged.
            return returned if isinstance(self.net, SlotModel) else self._summed(returned)  # type: ignore[no-any-return]

        reconstructed = custom_outputs.as_decomposition(self.net(given)).reconstruction
        assert reconstructed is not None
        error = (reconstructed.float() - given).square().mean()
        return {"loss": error, "error": error}

    def _summed(self, returned: Any) -> dict[str, Tensor]:
        terms = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        if not terms or not all(isinstance(x, Tensor) and x.numel() == 1 for x in terms.values()):
            raise self.spec.error(f"has a loss that returns {describe(returned)}", LOSS_FORM)
        if "loss" in terms and len(terms) > 1:
            problem = "has a loss that returns a term named 'loss' beside others"
            raise self.spec.error(f"{problem}, which would count a total twice", LOSS_FORM)

        terms = {str(name): term.reshape(()).float() for name, term in terms.items()}
        return {"loss": torch.stack(list(terms.values())).sum(), **terms}

    def configure_optimizers(self, trainer: Any) -> Any:
        """Calls the net's. A LightningModule has this `trainer` meanwhile."""
        with self._blamed("configure_optimizers", "one optimiser, as in Lightning"):
            if not isinstance(self.net, LightningModule):
                return self.net.configure_optimizers()
            before = self.net._trainer
            self.net.trainer = trainer
            try:
                return self.net.configure_optimizers()
            finally:
                self.net.trainer = before

    def check_trainable(self) -> None:
        if hooks := sorted(name for name in _UNUSED_HOOKS if _overrides(self.net, name)):
            raise self.spec.error(
                f"has `{hooks[0]}`, which the suite would never call",
                "no hook but `forward`, `loss` and `configure_optimizers`; put other work into "
                f"trainer.callbacks, or set `{hooks[0]} = None` if it may be left out",
            )
        for counter in (
            ("current_epoch", "global_step") if isinstance(self.net, LightningModule) else ()
        ):
            if reads_attribute(self.net, ("forward", "loss"), counter):
                raise self.spec.error(
                    f"reads `{counter}`, which would stay 0", "loss(images, step)"
                )
        if not has(self, "loss"):
            raise self.spec.error("has neither a `loss` nor a `reconstruction` to train on")

        images = self._trial_images(3 * self.clip_frames)
        first_step = torch.zeros((), dtype=torch.long, device=images.device)
        with self._on_trial("loss", LOSS_FORM), torch.enable_grad():
            loss = self.loss(images, first_step)["loss"]
        if not loss.requires_grad:
            raise self.spec.error("has a loss without a gradient", LOSS_FORM)

    def as_backbone(self, layers: Sequence[str] | None = None) -> Backbone | None:
        backbone = open_backbone(self.net, layers)
        backbone.fixed_size = backbone.scene_size = self.image_size
        return backbone

    def _trial_images(self, count: int) -> Tensor:
        """Returns images of smooth colours."""
        colours = torch.rand(count, 3, 4, 4, generator=torch.Generator().manual_seed(0))
        return resize(colours, (self.image_size, self.image_size)).to(self._device)

    @property
    def _device(self) -> torch.device:
        return next(self.net.parameters(), torch.empty(0)).device  # type: ignore[no-any-return]

    @contextmanager
    def _on_trial(self, method: str, form: str) -> Iterator[None]:
        in_float32 = torch.autocast(self._device.type, enabled=False)
        with evaluating(self), in_float32, self._blamed(method, form):
            yield

    @contextmanager
    def _blamed(self, method: str, form: str) -> Iterator[None]:
        """Reports an exception as a fault of the user's method."""
        try:
            with seeded(0, "trial", self._device):
                yield
        except InputError:
            raise
        except Exception as error:  # a user's code may raise anything
            size = f"{self.image_size} x {self.image_size}"
            problem = f"fails in `{method}`, with images of {size} ({first_line(error)})"
            raise self.spec.error(problem, form) from error


class CustomClipModel(CustomModel):
    """Runs a `net` whose inputs and outputs have an axis of time."""

    form = custom_outputs.CLIP_FORM

    def _try_forward(self) -> Decomposition:
        out = super()._try_forward()
        self.forward_clip(self._trial_images(self.clip_frames + 3))  # a video is longer than a clip
        return out

    def forward(self, images: Inputs) -> Decomposition:
        """Decomposes each image as a clip in which nothing moves."""
        frames = max(2, self.clip_frames)
        out = self._split(self.prepare(images)[:, None].expand(-1, frames, -1, -1, -1))
        return map_parts(out, lambda part: part[::frames])

    def forward_clip(self, frames: Tensor) -> Decomposition:
        """Splits all frames of one video."""
        return self._split(self.prepare(frames)[None])

    def _training_batch(self, images: Tensor) -> Tensor:
        return super()._training_batch(images).unflatten(0, (-1, self.clip_frames))  # type: ignore[no-any-return]

    def check_trainable(self) -> None:
        problem = "takes clips, so it needs data.frames above 1"
        require(self.clip_frames > 1, f"{self.spec.title} {problem}")
        super().check_trainable()

    def as_backbone(self, layers: Sequence[str] | None = None) -> None:
        """Returns None, so that only its slots are probed. Its layers have an axis of time."""


def _overrides(net: nn.Module, name: str) -> bool:
    """Returns whether the net has such a method,
    other than the one that every LightningModule has.
    """
    method = getattr(type(net), name, None)
    return callable(method) and method is not getattr(LightningModule, name)


def reads_attribute(instance: object, methods: Iterable[str], attribute: str) -> bool:
    """Returns whether the code of any of these methods names the attribute."""
    codes = (getattr(getattr(instance, name, None), "__code__", None) for name in methods)
    return any(code is not None and attribute in code.co_names for code in codes)


def _takes_step(loss: Any) -> bool:
    function = loss.forward if isinstance(loss, nn.Module) else loss
    return "step" in inspect.signature(function).parameters
