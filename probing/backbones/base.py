"""What a backbone is: a model whose layers can all be read in one forward pass."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.utils.errors import InputError, first_line, require
from probing.backbones.identity import describe, digest
from probing.device import evaluating, exact_float32


class Activation(NamedTuple):
    patches: Tensor  # B x N x C: patches, cells or slots
    cls: Tensor | None = None  # B x C
    are_slots: bool = False  # or else the tokens are places in the image


class DualEncoder(NamedTuple):
    """Both give B x D vectors, whose cosine says how well an image and a text match."""

    module: nn.Module
    image: Callable[[Tensor], Tensor]  # of floats in [0, 1]
    text: Callable[[list[str]], Tensor]
    side: int | None  # of the images that it was trained on


def from_map(features: Tensor) -> Activation:
    """B x C x h x w."""
    return Activation(features.flatten(2).mT)


class Backbone:
    """Subclasses give `activations`, and set what differs from these defaults."""

    mean: Sequence[float] = (0.0, 0.0, 0.0)
    std: Sequence[float] = (1.0, 1.0, 1.0)
    order: Sequence[int] = (0, 1, 2)  # of the colour channels that it takes
    patch = 1  # images are enlarged to a multiple of it, or their edge would be cut off
    fixed_size: int | None = None
    has_slots = False
    notes: Sequence[str] = ()

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name, self.module = name, module

    def activations(self, inputs: Tensor) -> dict[str, Activation]:
        """Normalised images B x 3 x H x W -> every layer, in order of depth."""
        raise NotImplementedError

    def dual_encoder(self) -> DualEncoder:
        """A module of the user's has them if it has `encode_image` and `encode_text`."""
        module: Any = self.module
        require(
            hasattr(module, "encode_image") and hasattr(module, "encode_text"),
            f"captions: {self.name} has no text tower, so there is nothing to match captions with",
        )
        return DualEncoder(module, module.encode_image, module.encode_text, None)

    def settings(self) -> object:
        """Whatever changes the features, besides weights, code and the attributes above."""
        return None

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters(), torch.empty(0)).device

    def run(self, images: Tensor) -> dict[str, Activation]:
        """`activations` of float images in [0, 1], on the model's device and in eval mode."""
        side = self.fixed_size or math.ceil(images.shape[2] / self.patch) * self.patch
        images = images.to(self.device)
        if side != images.shape[2]:
            images = F.interpolate(images, side, mode="bilinear", antialias=not images.is_mps)
        mean, std = (images.new_tensor(v).view(-1, 1, 1) for v in (self.mean, self.std))
        like = next(self.module.parameters(), images)
        images = images if sorted(self.order) == list(self.order) else images[:, list(self.order)]
        buffers = [(x, x.clone()) for x in self.module.buffers()]  # some change in eval mode too
        try:
            with torch.no_grad(), exact_float32(), evaluating(self.module):
                return self.activations(((images - mean) / std).to(like.dtype))
        except InputError:
            raise
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            raise InputError(
                f"backbone {self.name}: fails on {side} x {side} images ({first_line(error)})"
            ) from error
        finally:
            for now, before in buffers:
                if now.shape == before.shape and not torch.equal(now, before):
                    now.copy_(before)

    def embed(self, images: Tensor, readout: str) -> dict[str, Tensor]:
        """A float32 vector for each image and layer, on the CPU."""
        layers = self.run(images)
        has_cls = (any if readout == "auto" else all)(x.cls is not None for x in layers.values())
        offered = ["slots"] * self.has_slots + ["cls"] * has_cls + ["mean"]
        require(
            readout in ("auto", *offered),
            f"readout: {self.name} has no {readout}; choose from {', '.join(offered)}",
        )
        readout = offered[0] if readout == "auto" else readout
        return {name: _read(layer, readout).float().cpu() for name, layer in layers.items()}

    def untrained(self, seed: int) -> "Backbone":
        """The same architecture with random weights."""
        twin = copy.copy(self)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            twin.name, twin.module = f"{self.name} (untrained)", self.fresh_module().to(self.device)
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

    def code(self) -> object:
        return [describe(part) for part in self.module.modules()]

    def identity(self) -> str:
        """Changes with anything that changes the features of given pixels."""
        found = [self.weights_digest(), self.code(), self.settings(), self.device.type]
        found += [self.order] * (sorted(self.order) != list(self.order))
        return repr([type(self).__name__, self.mean, self.std, self.patch, self.fixed_size, *found])


def _read(layer: Activation, readout: str) -> Tensor:
    if readout == "cls" and layer.cls is not None:
        return layer.cls.clone()  # a view would keep all tokens alive
    if readout == "slots":  # slots come in no order, so they are pooled, in two ways
        return torch.cat([layer.patches.mean(1), layer.patches.amax(1)], 1)
    return layer.patches.mean(1)
