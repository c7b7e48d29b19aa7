"""What a backbone is: a model whose layers can all be read in one forward pass."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from datamodules.batches import as_floats
from datamodules.readers.images import fit_image
from datamodules.utils.errors import InputError, first_line, require
from probing.backbones.axes import MOST_SLOTS, as_tokens, find_axes
from probing.backbones.digests import digest, source_digest
from probing.backbones.extra_tokens import ExtraTokens
from probing.backbones.readouts import Activation, read
from probing.backbones.submodules import nameable, record
from probing.device import evaluating, exact_float32

__all__ = ["Activation", "Backbone", "DualEncoder", "from_map", "stacked"]
T = TypeVar("T")


class DualEncoder(NamedTuple):
    """Both give B x D vectors, whose cosine says how well an image and a text match."""

    module: nn.Module
    image: Callable[[list[Image.Image]], Tensor]  # it brings them to the model's size
    text: Callable[[list[str]], Tensor]
    side: int  # of the images that it takes
    settings: str = ""  # of its processor and tokenizer


def stacked(pictures: Sequence[Image.Image], side: int) -> Tensor:
    """Stretches pictures to a square, and stacks them as B x 3 x H x W in [0, 1]."""
    return as_floats(torch.from_numpy(np.stack([fit_image(x, side) for x in pictures])))


def from_map(features: Tensor) -> Activation:
    """Makes an activation from a feature map B x C x h x w."""
    return Activation(features.flatten(2).mT)


class Backbone:
    """Subclasses give `activations`, and set what differs from these defaults."""

    mean: Sequence[float] = (0.0, 0.0, 0.0)
    std: Sequence[float] = (1.0, 1.0, 1.0)
    order: Sequence[int] = (0, 1, 2)  # of the colour channels that it takes
    patch = 1  # images are enlarged to a multiple of it, or their edge would be cut off
    fixed_size: int | None = None
    has_slots = False
    is_named = False  # whether it runs a library's code alone, so that its weights identify it
    scene_size: int | None = None  # of the scenes that it was trained on, if it resizes to that
    extra_tokens = ExtraTokens()
    named_submodules: Sequence[str] = ()  # to be read beside the layers of `activations`
    notes: Sequence[str] = ()

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name = name
        self.module = module

    def activations(self, inputs: Tensor) -> dict[str, Activation]:
        """Returns every layer in order of depth, for normalised images B x 3 x H x W."""
        raise NotImplementedError

    def activations_and_masks(self, inputs: Tensor) -> tuple[dict[str, Activation], Tensor | None]:
        """Returns the layers, and the masks of the last layer of slots as B x K x h x w, or as
        labels B x h x w.

        Both must come from one pass, since a second may put the objects into other slots.
        """
        return self.activations(inputs), None

    def submodules(self) -> dict[str, nn.Module]:
        """Returns the submodules that `layers` may name."""
        return {name: part for name, part in self.module.named_modules() if name}

    def require_layers(self, wanted: Sequence[str] | None, found: Iterable[str]) -> None:
        """Refuses a name that is not among those `found`, and lists the names that would do."""
        for name in wanted or []:
            require(
                name in found,
                f"layers: {self.name} has no layer {name!r}; it has {', '.join(found)}, and the "
                f"submodules {nameable(self.submodules())}",
            )

    def note(self, text: str) -> None:
        """Adds a sentence to the report, once."""
        self.notes = list(dict.fromkeys([*self.notes, text]))

    def to_the_end(self) -> "Backbone":
        """Returns the same model, read up to its last layer, whichever layers were asked for."""
        return self

    def masks(self, images: Tensor) -> Tensor | None:
        """Returns the model's segments, if it has any: B x K x h x w, or labels B x h x w."""
        return None

    def dual_encoder(self, task: str, side: int) -> DualEncoder:
        """Returns the model's image and text towers.

        A module of the user's has `encode_image` and `encode_text`, and gets this `side`.
        """
        module: Any = self.module
        require(
            hasattr(module, "encode_image") and hasattr(module, "encode_text"),
            f"{task}: {self.name} has no text tower, so there is nothing to match captions with",
        )

        def image(pictures: list[Image.Image]) -> Any:
            return module.encode_image(self._inputs(stacked(pictures, side)))

        def text(texts: list[str]) -> Any:
            try:
                return module.encode_text(texts)
            except (TypeError, AttributeError) as error:
                raise InputError(
                    f"{task}: encode_text of {self.name} is given a list of strings, and fails "
                    f"({first_line(error)}); if it takes tokens, wrap the model in a module whose "
                    "encode_text calls the tokenizer first"
                ) from error

        return DualEncoder(module, image, text, side)

    def settings(self) -> object:
        """Returns whatever changes the features, besides weights, code and the attributes above."""
        return None

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters(), torch.empty(0)).device

    def run(self, images: Tensor) -> dict[str, Activation]:
        """Returns the `activations` of float images in [0, 1]."""
        return self._call(self._with_named_submodules, images)

    def _with_named_submodules(self, inputs: Tensor) -> dict[str, Activation]:
        """Returns the activations, with those of any named submodules.

        Where layers and submodules are named together, they stay in the user's order.
        """
        known = self.submodules() if self.named_submodules else {}
        parts = {name: known[name] for name in self.named_submodules if name in known}
        if not parts:
            return self.activations(inputs)
        own_names = self.activations(inputs[:1]).keys()  # a first pass may try other sizes
        parts = {name: part for name, part in parts.items() if name not in own_names}
        outputs, layers = record(parts, self.activations, inputs, required=parts)
        missing = [name for name in parts if name not in outputs]
        require(not missing, f"layers: {self.name} never calls {', '.join(missing)}")

        def outputs_of(images: Tensor) -> dict[str, Tensor]:
            return record(parts, self.activations, images)[0]

        for name, axes in find_axes(outputs, outputs_of, inputs, self.name, None).items():
            tokens = as_tokens(outputs[name], axes.channels)
            are_slots = self.has_slots and outputs[name].ndim == 3 and not axes.grows
            are_slots &= tokens.shape[1] <= MOST_SLOTS
            layers[name] = self.extra_tokens.split(tokens) or Activation(tokens, None, are_slots)
        if parts and own_names & set(self.named_submodules):
            return {name: layers[name] for name in self.named_submodules if name in layers}
        return layers

    def slots_and_masks(self, images: Tensor) -> tuple[str, Tensor, Tensor | None]:
        """Returns the name of the last layer of slots, its slots,
        and their masks if there are any.
        """
        activations, masks = self._call(self.activations_and_masks, images)
        layers = {name: x.patches for name, x in activations.items() if x.are_slots}
        require(
            layers,
            f"properties: {self.name} has no layer of slots, B x K x D; return them as `slots`, or "
            "name their layer with layers",
        )
        name, slots = layers.popitem()
        return name, slots, masks

    def embed(self, images: Tensor, readout: str) -> dict[str, Tensor]:
        """Returns a float32 vector for each image and layer, on the CPU."""
        layers = self.run(images)
        have_cls = [layer.cls is not None for layer in layers.values()]
        require(
            readout != "cls" or all(have_cls),
            f"readout: {self.name} has no cls; choose from mean, set, slots",
        )
        vectors = {}
        for name, layer in layers.items():
            chosen = self._usual_readout(layer) if readout == "auto" else readout
            vectors[name] = read(layer, chosen).float().cpu()
        return vectors

    def _usual_readout(self, layer: Activation) -> str:
        if layer.are_slots:
            return "set"
        return "slots" if self.has_slots else "cls"

    def _call(self, method: Callable[[Tensor], T], images: Tensor) -> T:
        """Runs `method` on the model's own inputs, on its device and in eval mode."""
        inputs = self._inputs(images)
        buffers = [(x, x.clone()) for x in self.module.buffers()]  # some change in eval mode too
        try:
            with torch.no_grad(), exact_float32(), evaluating(self.module):
                return method(inputs)
        except InputError:
            raise
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            side = inputs.shape[2]
            raise InputError(
                f"backbone {self.name}: fails on {side} x {side} images ({first_line(error)})"
            ) from error
        finally:
            for now, before in buffers:
                if now.shape == before.shape and not torch.equal(now, before):
                    now.copy_(before)

    def _inputs(self, images: Tensor) -> Tensor:
        side = self.fixed_size or math.ceil(images.shape[2] / self.patch) * self.patch
        images = images.to(self.device)
        if side != images.shape[2]:
            images = F.interpolate(images, side, mode="bilinear", antialias=True)
        if self._reorders_channels:
            images = images[:, list(self.order)]
        mean = images.new_tensor(self.mean).view(-1, 1, 1)
        std = images.new_tensor(self.std).view(-1, 1, 1)
        dtype = next(self.module.parameters(), images).dtype
        return ((images - mean) / std).to(dtype)

    @property
    def _reorders_channels(self) -> bool:
        return sorted(self.order) != list(self.order)

    def untrained(self, seed: int) -> "Backbone":
        """Returns the same architecture with random weights."""
        twin = copy.copy(self)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            twin.module = self.fresh_module().to(self.device)
        twin.name = f"{self.name} (untrained)"
        twin.notes = ()
        return twin

    def fresh_module(self) -> nn.Module:
        module = copy.deepcopy(self.module).cpu()
        for parameter in module.parameters():  # for those that no reset below reaches
            nn.init.normal_(parameter, 0.0, 0.02)
        for part in module.modules():
            for method in ("reset_parameters", "_reset_parameters"):
                getattr(part, method, lambda: None)()
        return module

    def weights_digest(self) -> str:
        return digest([*self.module.named_parameters(), *self.module.named_buffers()])

    def _units(self) -> object:
        return self.mean, self.std

    def identity(self) -> str:
        """Changes with anything that changes the features of given pixels, but a user's code."""
        units = self._units(), self.order, self.patch, self.fixed_size
        code = type(self).__name__, repr(self.module), source_digest("probing/**/*.py")
        submodules = [name for name in self.named_submodules if name in self.submodules()]
        settings = self.settings(), submodules and list(self.named_submodules)
        return repr([units, code, self.weights_digest(), settings, self.device.type])
