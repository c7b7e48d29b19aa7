"""Any nn.Module, read at its named layers."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from datamodules.support.errors import require
from probing.backbones.base import Activation, Backbone, from_map


class Hooked(Backbone):
    """It gets images in [0, 1]. Outputs may be B x C, B x tokens x C or B x C x h x w.

    Token 0 is taken for [CLS] only when that readout is asked for by name.
    """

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
        self._first_is_cls = False

    def settings(self) -> object:
        return sorted(self._layers)

    def embed(self, images: Tensor, readout: str) -> dict[str, Tensor]:
        self._first_is_cls = readout == "cls"
        return super().embed(images, readout)

    def activations(self, inputs: Tensor) -> dict[str, Activation]:
        found: dict[str, Activation] = {}

        def keep(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
            output = output[0] if isinstance(output, tuple | list) else output
            require(
                isinstance(output, Tensor) and output.ndim > 1 and len(output) == len(inputs),
                f"layers: the output of {name!r} is not a tensor with the batch on its first axis",
            )
            output = output.clone()  # the next layer may work in place
            found.pop(name, None)  # of a layer that is called twice, the last call counts
            if output.ndim == 3:
                found[name] = Activation(output, output[:, 0] if self._first_is_cls else None)
            else:
                found[name] = from_map(output[..., None])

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
