"""Edits a layer's output during a forward pass."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from datamodules.utils.errors import require
from probing.backbones import Backbone, open_backbone
from probing.backbones.axes import as_tokens
from probing.backbones.submodules import main_tensor

Edit = Callable[[Any], Any]
_TRIAL_SIZE = 64


class Site(NamedTuple):
    """Where one of the layers that a probe reads is made."""

    path: str  # of the module, as `named_modules` gives it
    channels: int  # the axis of its output


@contextmanager
def intervene(model: nn.Module, edits: Mapping[str, Edit]) -> Iterator[None]:
    """Replaces the outputs of layers while the block runs. Afterwards the model is as it was.

        with probing.intervene(net, {"blocks.3": lambda tokens: tokens * 0}):
            net(images)

    Args:
        model: The model whose layers are edited.
        edits: A function for each layer's name. For a name of `named_modules`, it gets whatever
            that module returns. For a layer that `probe` reports, such as "block4", it gets that
            layer's tensor. A function that returns None only looks.
    """
    require(isinstance(model, nn.Module), "intervene takes an nn.Module")
    modules = dict(model.named_modules())
    hooks = {name: (modules[name], edit) for name, edit in edits.items() if name in modules}
    if probed := [name for name in edits if name not in modules]:
        backbone = open_backbone(model)
        generator = torch.Generator().manual_seed(0)
        sites = find_sites(
            backbone, torch.rand(1, 3, _TRIAL_SIZE, _TRIAL_SIZE, generator=generator)
        )
        for name in probed:
            listed = ", ".join([*sites, "those of named_modules()"])
            require(name in sites, f"intervene: {backbone.name} has no {name!r}; it has {listed}")
            module = backbone.module.get_submodule(sites[name].path)
            hooks[name] = module, on_tensor(edits[name])

    with ExitStack() as stack:
        for name, (module, edit) in hooks.items():
            # It goes first, so that hooks which record the layer see the edited output.
            hook = module.register_forward_hook(partial(_apply, name, edit), prepend=True)
            stack.enter_context(hook)
        yield


def _apply(name: str, edit: Edit, _module: nn.Module, _inputs: Any, output: Any) -> Any:
    edited = edit(output)
    if edited is None:
        return None
    if isinstance(output, tuple | list):
        require(
            isinstance(edited, tuple | list) and len(edited) == len(output),
            f"intervene: {name!r} gives {len(output)} values, and its edit must give as many",
        )
    elif isinstance(output, Tensor):
        require(isinstance(edited, Tensor), f"intervene: the edit of {name!r} must give a tensor")
    return edited


def on_tensor(edit: Edit) -> Edit:
    """Makes an edit of a tensor into one of any output, such as a tuple that starts with it."""

    def edit_output(output: Any) -> Any:
        tensor = main_tensor(output)
        edited = edit(tensor)
        return None if edited is None else _replaced(output, tensor, edited)

    return edit_output


def _replaced(output: Any, old: Tensor, new: Tensor) -> Any:
    if isinstance(output, Mapping):
        return type(output)(**{key: new if x is old else x for key, x in output.items()})
    if isinstance(output, tuple | list):
        parts = [new if part is old else part for part in output]
        return type(output)(*parts) if hasattr(output, "_fields") else type(output)(parts)
    if isinstance(output, Tensor):
        return new
    return type(output)(**{key: new if x is old else x for key, x in vars(output).items()})


def find_sites(backbone: Backbone, images: Tensor) -> dict[str, Site]:
    """Finds for each of a backbone's layers the first module whose output holds just that layer.

    No library says this in one way, so it is found by comparing values. A layer that no single
    module returns has no site.
    """
    backbone.run(images)  # the first run may try other sizes
    outputs: dict[str, Tensor] = {}
    calls: Counter[str] = Counter()

    def keep(path: str, output: Any) -> None:
        calls[path] += 1
        tensor = main_tensor(output)
        if isinstance(tensor, Tensor) and tensor.ndim > 1 and len(tensor) == len(images):
            outputs[path] = tensor.clone()

    paths = [path for path, _ in backbone.module.named_modules()]
    with intervene(backbone.module, {path: partial(keep, path) for path in paths}):
        layers = backbone.run(images)

    sites = {}
    for name, layer in layers.items():
        called_once = [path for path in outputs if calls[path] == 1]
        candidates = [name] if name in outputs else called_once
        if site := _first_match(candidates, outputs, layer.patches):
            sites[name] = site
    return sites


def _first_match(
    paths: Sequence[str], outputs: Mapping[str, Tensor], patches: Tensor
) -> Site | None:
    count, width = patches.shape[1:]
    for path in paths:
        output = outputs[path]
        for axis in (axis for axis in (output.ndim - 1, 1) if output.shape[axis] == width):
            tokens = as_tokens(output, axis)
            further = tokens.shape[1] - count  # such as [CLS] and registers
            starts = range(further + 1) if further <= 128 else ()
            if any(torch.equal(tokens[:, start : start + count], patches) for start in starts):
                return Site(path, axis)
    return None
