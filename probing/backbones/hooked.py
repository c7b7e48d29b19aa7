"""Any nn.Module, read at its named layers."""

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from datamodules.utils.errors import require
from probing.backbones.axes import MOST_SLOTS, Axes, as_tokens, find_axes
from probing.backbones.base import Activation, Backbone, main_tensor

SLOTS = "slots"
"""The layer that stands for the `slots` which a model returns."""
_OUTPUT = "output"


class Hooked(Backbone):
    """It gets images in [0, 1]. An output is a vector, tokens or a map, channels first or last.

    Token 0 of a model that does not say so is taken for [CLS] only when that readout is asked for.
    """

    prefix = 0  # tokens before the patches, where the model says
    has_cls = False
    channels: int | None = None  # the axis of its maps' channels, where the model says
    may_have_slots = True

    def __init__(self, name: str, module: nn.Module, layers: Sequence[str] | None) -> None:
        super().__init__(name, module)
        self._known = [key for key, _ in module.named_modules() if key]
        for layer in layers or []:
            listed = ", ".join(self._known[:20] + (["..."] if len(self._known) > 20 else []))
            require(
                layer in (*self._known, SLOTS),
                f"layers: {name} has no layer {layer!r}; it has {listed}",
            )
        self._named = list(layers or [])  # these must be readable, and others may be left out
        self._layers = list(layers or top_layers(module) or [""])
        self._reads_output = False
        self._first_is_cls = False
        self._axes: dict[int, dict[str, Axes]] = {}  # by the size of the images

    def settings(self) -> object:
        return sorted(self._layers)

    def embed(self, images: Tensor, readout: str) -> dict[str, Tensor]:
        self._first_is_cls = readout == "cls" and not self.prefix
        return super().embed(images, readout)

    def to_the_end(self) -> Backbone:
        whole = copy.copy(self)
        whole._layers = list(dict.fromkeys([*self._layers, *top_layers(self.module)]))
        whole._reads_output = True
        whole._axes = {}
        return whole

    def activations(self, inputs: Tensor) -> dict[str, Activation]:
        outputs = self._outputs(inputs)
        side = inputs.shape[2]
        if side not in self._axes:
            self._axes[side] = find_axes(outputs, self._outputs, inputs, self.name, self.channels)
        return {
            name: self._activation(name, output, self._axes[side][name])
            for name, output in outputs.items()
        }

    def activations_and_masks(self, inputs: Tensor) -> tuple[dict[str, Activation], Tensor | None]:
        returned = []  # the first pass gives the activations, and later ones only find their axes
        with self.module.register_forward_hook(lambda _, __, output: returned.append(output)):
            activations = self.activations(inputs)
        return activations, _part(returned[0], "masks")

    def masks(self, images: Tensor) -> Tensor | None:
        return _part(self._call(self.module, images), "masks")

    def _activation(self, name: str, output: Tensor, axes: Axes) -> Activation:
        tokens = as_tokens(output, axes.channels)
        if output.ndim != 3:
            return Activation(tokens)
        if self._first_is_cls:
            return Activation(tokens, tokens[:, 0])
        if self.prefix and _is_square(tokens.shape[1] - self.prefix):
            return Activation(tokens[:, self.prefix :], tokens[:, 0] if self.has_cls else None)
        are_slots = self.may_have_slots and self._are_slots(name, tokens.shape[1], axes)
        return Activation(tokens, are_slots=are_slots)

    def _are_slots(self, name: str, count: int, axes: Axes) -> bool:
        """Slots are a few tokens whose number does not grow with the image.

        Where the model takes one size alone, a layer's name tells, or a count that no grid has.
        """
        if name == SLOTS:
            return not axes.grows
        if not 1 < count <= MOST_SLOTS or axes.grows:
            return False
        if axes.grows is False:
            return True
        kind = type(self.module.get_submodule(name if name in self._known else "")).__name__
        return "slot" in f"{name} {kind}".lower() or not any(map(_is_square, (count, count - 1)))

    def _outputs(self, inputs: Tensor) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}

        def is_readable(output: object) -> bool:
            return isinstance(output, Tensor) and output.ndim > 1 and len(output) == len(inputs)

        def keep(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
            tensor = main_tensor(output)
            if is_readable(tensor):
                outputs.pop(name, None)  # of a layer that is called twice, the last call counts
                outputs[name] = tensor.clone()  # the next layer may work in place
            else:
                require(
                    name not in self._named,
                    f"layers: the output of {name!r} is not a tensor with the batch on its first "
                    "axis",
                )

        with ExitStack() as hooks:
            for name in self._layers:
                if name != SLOTS or name in self._known:
                    hook = partial(keep, name or _OUTPUT)
                    hooks.enter_context(self.module.get_submodule(name).register_forward_hook(hook))
            returned = self.module(inputs)

        slots = _part(returned, SLOTS)
        wants_slots = not self._named or SLOTS in self._named or self._reads_output
        if wants_slots and slots is not None and is_readable(slots) and SLOTS not in outputs:
            outputs[SLOTS] = slots
        if self._reads_output and is_readable(returned) and returned.ndim < 4:
            is_new = not any(torch.equal(returned, output) for output in outputs.values())
            if is_new:
                outputs[_OUTPUT] = returned
        missing = [name for name in self._named if name not in outputs]
        require(not missing, f"layers: {self.name} never calls {', '.join(missing)}")
        require(outputs, f"layers: no part of {self.name} gives a tensor; name some with layers")
        return outputs


def _part(returned: object, name: str) -> Tensor | None:
    """One entry of a dict or a Decomposition."""
    part = returned.get(name) if isinstance(returned, Mapping) else getattr(returned, name, None)
    return part if isinstance(part, Tensor) else None


def _is_square(count: int) -> bool:
    return count > 0 and math.isqrt(count) ** 2 == count


def top_layers(module: nn.Module) -> list[str]:
    """Direct children; for a list of modules, which is never called, its members."""
    names = []
    for name, child in module.named_children():
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        names += [f"{name}.{inner}" for inner in top_layers(child)] if is_list else [name]
    return names
