"""Masks that come as one layer for each entity, and which layers are background."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.discovery.source import Source
from datamodules.readers.masks import border
from datamodules.sample import IGNORE
from datamodules.utils.errors import require


@dataclass
class LayerCode:
    background: Sequence[int]
    ignore: Sequence[int]

    def ids(self, layers: NDArray[Any]) -> NDArray[np.integer]:
        """K x H x W -> layer + 1. What no layer covers is background; objects lie above it."""
        is_object = ~np.isin(np.arange(len(layers)), self.background)
        top = (layers * (1 + 1e-3 * is_object)[:, None, None]).argmax(0)
        ids = np.where(is_object[top] & layers.any(0), top + 1, 0)
        return np.where(np.isin(top, self.ignore) & (ids > 0), IGNORE, ids)


def layer_code(
    source: Source, stacks: Sequence[NDArray[Any]], known: Sequence[int] | None = None
) -> LayerCode:
    """What the options say, what is `known` of this data set, or what this sample suggests."""
    stated = {}
    for option in ("background", "ignore"):
        texts = getattr(source.options, option) or []
        count = max(map(len, stacks))
        require(
            all(text.isdecimal() and int(text) < count for text in texts),
            f"data.{option}: the masks are layers, so it takes their numbers, 0 to {count - 1}",
        )
        stated[option] = list(map(int, texts))
    if source.options.background is None:
        stated["background"] = list(known or _guess(stacks))
        layers = ", ".join(map(str, stated["background"]))
        source.guess("background", f"layer {layers}" if layers else "what no layer covers")
    return LayerCode(**stated)


def _guess(stacks: Sequence[NDArray[Any]]) -> list[int]:
    """The first layer is the background, or the last if it is the one that covers the border.

    If the layers leave much of the image uncovered, that part is the background instead.
    """
    if np.mean([stack.any(0).mean() for stack in stacks]) < 0.9:
        return []
    first_on_border = np.mean([(border(stack[0]) > 0).mean() for stack in stacks])
    last_on_border = np.mean([(border(stack[-1]) > 0).mean() for stack in stacks])
    are_equally_many = len({len(stack) for stack in stacks}) == 1
    if last_on_border > 0.5 > first_on_border and are_equally_many:
        return [len(stacks[0]) - 1]
    return [0]
