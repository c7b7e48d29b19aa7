"""Any nn.Module, read at its named layers."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from datamodules.utils.errors import InputError, require
from probing.backbones.axes import MOST_SLOTS, Axes, as_tokens, find_axes
from probing.backbones.base import Activation, Backbone, DualEncoder
from probing.backbones.extra_tokens import find_extra_tokens, is_square
from probing.backbones.normalisation import normalises_itself, stated_by
from probing.backbones.submodules import is_batch, nameable, record

SLOTS = "slots"
"""The layer that stands for the `slots` which a model returns."""
_OUTPUT = "output"


class Hooked(Backbone):
    """Reads the submodules of any module. An output is a vector, tokens or a map.

    The module gets images in [0, 1], unless it states a normalisation that it does not apply.
    """

    channels: int | None = None  # the axis of its maps' channels, where the model says
    may_have_slots = True

    def __init__(self, name: str, module: nn.Module, layers: Sequence[str] | None) -> None:
        super().__init__(name, module)
        self._known = list(self.submodules())
        for layer in layers or []:
            require(
                layer in (*self._known, SLOTS),
                f"layers: {name} has no layer {layer!r}; it has {nameable(self._known)}",
            )
        self._named = list(layers or [])  # these must be readable, and others may be left out
        self._layers = list(layers or top_layers(module) or [""])
        self._reads_output = False
        self._first_is_cls = False
        self._axes: dict[int, dict[str, Axes]] = {}  # by the size of the images
        if stated := stated_by(module):
            self.fixed_size = stated.size
        self._stated = stated
        self._is_normalisation_settled = stated is None

    def settings(self) -> object:
        return sorted(self._layers)

    def _units(self) -> object:
        return self._stated or super()._units()  # the same before and after it is settled

    def dual_encoder(self, task: str, side: int) -> DualEncoder:
        encoder = super().dual_encoder(task, self.fixed_size or side)
        self._settle_normalisation(getattr(self.module, "encode_image"), encoder.side)  # noqa: B009
        return encoder

    def _call(self, method: Callable[[Tensor], Any], images: Tensor) -> Any:
        self._settle_normalisation(self.module, images.shape[2])
        return super()._call(method, images)

    def _settle_normalisation(self, forward: Callable[[Tensor], Any], side: int) -> None:
        """Takes on the normalisation that the module states, unless it applies that itself."""
        if self._stated is None or self._is_normalisation_settled:
            return
        trial = partial(normalises_itself, self.module, forward)
        if not super()._call(trial, torch.zeros(2, 3, side, side)):
            self.mean = self._stated.mean
            self.std = self._stated.std
        self._is_normalisation_settled = True

    def embed(self, images: Tensor, readout: str) -> dict[str, Tensor]:
        self._first_is_cls = readout == "cls"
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
            if not any(self.extra_tokens) and _may_have_extra_tokens(outputs, self._axes[side]):
                self.extra_tokens = find_extra_tokens(self.module, inputs)
            self._note_left_out(outputs)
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
        if separated := self.extra_tokens.split(tokens):
            return separated
        if self._first_is_cls and not any(self.extra_tokens):
            return Activation(tokens, tokens[:, 0])
        are_slots = self.may_have_slots and self._are_slots(name, tokens.shape[1], axes)
        return Activation(tokens, are_slots=are_slots)

    def _are_slots(self, name: str, count: int, axes: Axes) -> bool:
        """Returns whether an output is slots: a few tokens whose number does not grow with the
        image.

        Where the model takes one size alone, a layer's name tells, or a count that no grid has.
        """
        if name == SLOTS:
            return not axes.grows
        if not 1 < count <= MOST_SLOTS or axes.grows:
            return False
        if axes.grows is False:
            return True
        kind = type(self.module.get_submodule(name if name in self._known else "")).__name__
        return "slot" in f"{name} {kind}".lower() or not any(map(is_square, (count, count - 1)))

    def _note_left_out(self, outputs: Mapping[str, Tensor]) -> None:
        if left_out := [name for name in self._layers if name and name not in outputs]:
            self.note(
                f"{self.name} is not measured at {nameable(left_out)}: its forward pass does not "
                "call them, or they give no batch of features. Name their parts with layers."
            )

    def _outputs(self, inputs: Tensor) -> dict[str, Tensor]:
        names = [name for name in self._layers if name != SLOTS or name in self._known]
        parts = {name or _OUTPUT: self.module.get_submodule(name) for name in names}
        outputs, returned = record(parts, self.module, inputs, self._named)

        slots = _part(returned, SLOTS)
        wants_slots = not self._named or SLOTS in self._named or self._reads_output
        if wants_slots and slots is not None and is_batch(slots, inputs):
            outputs.setdefault(SLOTS, slots)
        if self._reads_output and is_batch(returned, inputs) and returned.ndim < 4:
            is_new = not any(torch.equal(returned, output) for output in outputs.values())
            if is_new:
                outputs[_OUTPUT] = returned
        missing = [name for name in self._named if name not in outputs]
        if missing or not outputs:
            problem = f"never calls {', '.join(missing)}" if missing else "has no child to read"
            called, _ = record(self.submodules(), self.module, inputs)
            raise InputError(
                f"layers: {self.name} {problem}; its submodules that give a tensor are: "
                f"{nameable(called) or 'none'}"
            )
        return outputs


def _may_have_extra_tokens(outputs: Mapping[str, Tensor], axes: Mapping[str, Axes]) -> bool:
    """Says whether a layer has tokens that fill no square grid, and are not known to be slots."""
    return any(
        output.ndim == 3 and not is_square(output.shape[1]) and axes[name].grows is not False
        for name, output in outputs.items()
    )


def _part(returned: object, name: str) -> Tensor | None:
    """Returns one entry of a dict or a Decomposition."""
    part = returned.get(name) if isinstance(returned, Mapping) else getattr(returned, name, None)
    return part if isinstance(part, Tensor) else None


def top_layers(module: nn.Module) -> list[str]:
    """Returns a module's direct children.

    A list of modules is never called, so its members stand for it.
    """
    names = []
    for name, child in module.named_children():
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        names += [f"{name}.{inner}" for inner in top_layers(child)] if is_list else [name]
    return names
