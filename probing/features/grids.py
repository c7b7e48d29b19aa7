"""Picks the layers whose tokens are a square grid of places, and says which it leaves out."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from datamodules.utils.errors import require
from probing.backbones import Backbone
from probing.backbones.base import Activation
from probing.backbones.extra_tokens import is_square
from probing.backbones.submodules import nameable


def is_grid(layer: Activation) -> bool:
    """Says whether a layer's tokens are places in the image."""
    count = layer.patches.shape[1]
    return not layer.are_slots and count > 1 and is_square(count)


def grid_layers(
    task: str, backbone: Backbone, features: Mapping[str, Tensor], wanted: Sequence[str] | None
) -> list[str]:
    """Returns the layers to measure. In `features`, a layer that is no grid has an empty tensor."""
    grids = [name for name, values in features.items() if values.numel()]
    submodules = nameable(backbone.submodules())
    require(
        grids,
        f"{task}: no layer of {backbone.name} is a grid of places; choose layers from {submodules}",
    )
    for name in wanted or []:
        require(
            name in grids,
            f"layers: {backbone.name} has no patches at {name!r}; it has them at "
            f"{', '.join(grids)}",
        )
    if not wanted and (others := [name for name in features if name not in grids]):
        backbone.note(
            f"The task {task} leaves out {nameable(others)} of {backbone.name}, since their "
            "outputs are no grid of places."
        )
    return [name for name in grids if not wanted or name in wanted]
