"""Any nn.Module, read at its named layers."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from datamodules.utils.errors import require
from probing.backbones.axes import as_tokens, channel_axes
from probing.backbones.base import Activation, Backbone


class Hooked(Backbone):
    """It gets images in [0, 1]. An output is a vector, tokens or a map, channels first or last.

    Token 0 of a model that does not say so is taken for [CLS] only when that readout is asked for.
    """

    prefix = 0  # tokens before the patches, where the model says
    has_cls = False
    channels: int | None = None  # the axis of its maps' channels, where the model says

    def __init__(self, name: str, module: nn.Module, layers: Sequence[str] | None) -> None:
        super().__init__(name, module)
        known = [key for key, _ in module.named_modules() if key]
        for layer in layers or []:
            require(
                layer in known,
                f"layers: {name} has no layer {layer!r}; it has {', '.join(known[:20])}"
                + ", ..." * (len(known) > 20),
            )
        self._layers = list(layers or _top_layers(module) or [""])
        self._first_is_cls, self._axes = False, dict[int, dict[str, int]]()

    def settings(self) -> object:
        return sorted(self._layers), "axes as found"

    def embed(self, images: Tensor, readout: str) -> dict[str, Tensor]:
        self._first_is_cls = readout == "cls" and not self.prefix
        return super().embed(images, readout)

    def activations(self, inputs: Tensor) -> dict[str, Activation]:
        outputs, side, found = self._outputs(inputs), inputs.shape[2], {}
        if side not in self._axes:
            self._axes[side] = channel_axes(
                outputs, self._outputs, inputs, self.name, self.channels
            )
        for name, output in outputs.items():
            tokens = as_tokens(output, self._axes[side][name])
            count = tokens.shape[1] - self.prefix
            prefix = self.prefix * (
                output.ndim == 3 and count > 0 and math.isqrt(count) ** 2 == count
            )
            is_cls = (self.has_cls and prefix) or (self._first_is_cls and output.ndim == 3)
            found[name] = Activation(tokens[:, prefix:], tokens[:, 0] if is_cls else None)
        return found

    def _outputs(self, inputs: Tensor) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}

        def keep(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
            output = getattr(output, "last_hidden_state", output)
            output = output[0] if isinstance(output, tuple | list) else output
            require(
                isinstance(output, Tensor) and output.ndim > 1 and len(output) == len(inputs),
                f"layers: the output of {name!r} is not a tensor with the batch on its first axis",
            )
            found.pop(name, None)  # of a layer that is called twice, the last call counts
            found[name] = output.clone()  # the next layer may work in place

        with ExitStack() as hooks:
            for name in self._layers:
                hook = partial(keep, name or "output")
                hooks.enter_context(self.module.get_submodule(name).register_forward_hook(hook))
            self.module(inputs)
        require(found, f"layers: {self.name} never calls {', '.join(self._layers)}")
        return found


def _top_layers(module: nn.Module) -> list[str]:
    """Direct children; for a list of modules, which is never called, its members."""
    names = []
    for name, child in module.named_children():
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        names += [f"{name}.{inner}" for inner in _top_layers(child)] if is_list else [name]
    return names
