"""Wraps a user's own nn.Module, which needs nothing of ours, as a model of the suite."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from datamodules.utils.errors import InputError, first_line, require
from datamodules.utils.plugins import ComponentSpec
from mvba.models import custom_outputs
from mvba.models.base import Inputs, SlotModel
from mvba.models.custom_outputs import WrongForm, describe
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


class CustomModel(SlotModel):
    """Runs `net`, and checks what it returns. `net` gets images in [0, 1] at `image_size`.

    Args:
        slots: The number that the baselines get, unless the net's masks give one.
        frames: The length of a training clip.
    """

    def __init__(
        self, net: nn.Module, spec: ComponentSpec, image_size: int, slots: int, frames: int
    ) -> None:
        super().__init__(image_size, slots)
        self.net: Any = net
        self.spec = spec
        self.title = spec.title
        self.custom_components = {"net": spec}
        self.takes_clips = bool(getattr(net, "takes_clips", False))
        self.clip_frames = frames if self.takes_clips else 1
        self.form = custom_outputs.CLIP_FORM if self.takes_clips else custom_outputs.IMAGE_FORM

        weight = next(net.parameters(), torch.empty(0))
        self.mean = self.mean.to(weight.device)
        self.std = self.std.to(weight.device)
        with self.inference(), self._blamed("forward", self.form):
            out = self({"image": self._trial_images(3)})
            if self.takes_clips:  # a whole video is longer than a training clip
                self.forward_clip({"image": self._trial_images(frames + 3)})

        self.has_own_loss = callable(getattr(net, "loss", None))
        self.has_loss = self.has_own_loss or out.reconstruction is not None
        self.has_own_optimizers = _overrides(net, "configure_optimizers")
        self.reads_step = self.has_own_loss and _takes_step(self.net.loss)
        attention = out.further_masks.get("attention", out.maps)
        self.has_attention = attention is not None and attention.ndim == 4
        if out.labels is None:
            self.slot_count = out.masks.shape[1]

    def forward(self, inputs: Inputs, state: Any = None) -> Decomposition:
        """To a model of clips, an image is a clip in which nothing moves."""
        images = inputs["image"]
        if not self.takes_clips:
            return self._split(images)

        frames = max(2, self.clip_frames)
        out = self._split(images[:, None].expand(-1, frames, -1, -1, -1))
        return map_parts(out, lambda part: part[::frames])

    def forward_clip(self, inputs: Inputs) -> Decomposition:
        """Splits all frames of one video."""
        return self._split(inputs["image"][None])

    def _split(self, given: Tensor) -> Decomposition:
        # Many models draw their first slots at random. Their scores must repeat all the same.
        with seeded(0, "evaluation", given.device):
            returned = self.net(given.contiguous())
        try:
            return custom_outputs.read_output(returned, given)
        except WrongForm as problem:
            raise self.spec.error(str(problem), self.form) from None

    def loss(self, inputs: Inputs, step: Tensor, draws: Tensor) -> dict[str, Tensor]:
        given = inputs["image"].contiguous()
        if self.takes_clips:
            given = given.unflatten(0, (-1, self.clip_frames))

        if self.has_own_loss:
            returned = self.net.loss(given, step=step) if self.reads_step else self.net.loss(given)
            return self._summed(returned)

        rebuilt = custom_outputs.as_decomposition(self.net(given)).reconstruction
        assert rebuilt is not None
        error = (rebuilt.float() - given).square().mean()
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

    def own_optimizers(self) -> Any:
        with self._blamed("configure_optimizers", "one optimiser, as in Lightning"):
            return self.net.configure_optimizers()

    def check_trainable(self) -> None:
        super().check_trainable()
        if hooks := sorted(name for name in _UNUSED_HOOKS if _overrides(self.net, name)):
            raise self.spec.error(
                f"has `{hooks[0]}`, which the suite would never call",
                "no hook but `forward`, `loss` and `configure_optimizers`; put other work into "
                f"trainer.callbacks, or set `{hooks[0]} = None` if it may be left out",
            )
        require(
            self.clip_frames > 1 or not self.takes_clips,
            f"{self.title} takes clips, so it needs data.frames above 1",
        )
        if not self.has_loss:
            raise self.spec.error("has neither a `loss` nor a `reconstruction` to train on")

        images = self._trial_images(3 * self.clip_frames)
        first_step = torch.zeros((), dtype=torch.long, device=images.device)
        with evaluating(self), torch.enable_grad(), self._blamed("loss", LOSS_FORM):
            loss = self.loss({"image": images}, first_step, torch.empty(0))["loss"]
        if not loss.requires_grad:
            raise self.spec.error("has a loss without a gradient", LOSS_FORM)

    def as_backbone(self, layers: Sequence[str] | None = None) -> Backbone:
        if self.takes_clips:  # its layers have an axis of time, so only its slots are read
            return super().as_backbone(layers)

        backbone = open_backbone(self.net, layers)
        backbone.fixed_size = backbone.scene_size = self.image_size
        return backbone

    def _trial_images(self, count: int) -> Tensor:
        """Smooth colours."""
        colours = torch.rand(count, 3, 4, 4, generator=torch.Generator().manual_seed(0))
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
            problem = f"fails in `{method}`, with images of {size} ({first_line(error)})"
            raise self.spec.error(problem, form) from error


def _overrides(net: nn.Module, name: str) -> bool:
    """Whether the net has such a method, other than the one that every LightningModule has."""
    method = getattr(type(net), name, None)
    return callable(method) and method is not getattr(LightningModule, name)


def _takes_step(loss: Any) -> bool:
    function = loss.forward if isinstance(loss, nn.Module) else loss
    return "step" in inspect.signature(function).parameters
