"""Masks that come as one layer for each entity, and which layers are background."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.discovery.source import Source
from datamodules.manifest import Record
from datamodules.readers.base import with_values
from datamodules.readers.masks import border, spread_over
from datamodules.sample import IGNORE
from datamodules.utils.errors import require


def layer_ids(layers: NDArray[Any], record: Record) -> NDArray[np.integer]:
    """Turns layers K x H x W into ids, each its layer's number + 1.

    What no layer covers is background, and objects lie above it.
    """
    texts = [*(record.background or ()), *(record.ignore or ())]
    require(
        all(map(str.isdecimal, texts)),
        f"{record.mask}: the masks are layers, so background and ignore take their numbers",
    )
    is_object = ~np.isin(np.arange(len(layers)), list(map(int, record.background or ())))
    top = (layers * (1 + 1e-3 * is_object)[:, None, None]).argmax(0)
    ids = np.where(is_object[top] & layers.any(0), top + 1, 0)
    return np.where(np.isin(top, list(map(int, record.ignore or ()))) & (ids > 0), IGNORE, ids)


def with_layer_numbers(
    source: Source,
    records: list[Record],
    read: Callable[[Record], NDArray[Any]],
    known: Sequence[int] | None = None,
) -> list[Record]:
    """Fills in `background` and `ignore`: as stated, as `known` of this set, or from a sample."""

    @cache
    def sample() -> list[NDArray[Any]]:
        return list(map(read, spread_over([record for record in records if record.masks])))

    def guess_background() -> list[str]:
        numbers = list(map(str, known or _guess(sample())))
        in_words = f"layer {', '.join(numbers)}" if numbers else "what no layer covers"
        source.guess("background", in_words)
        return numbers

    for option in ("background", "ignore"):
        if texts := getattr(source.options, option):
            count = max(map(len, sample()))
            require(
                all(text.isdecimal() and int(text) < count for text in texts),
                f"data.{option}: the masks are layers, so it takes their numbers, 0 to {count - 1}",
            )
    with_background = with_values(source, records, "background", guess_background)
    return with_values(source, with_background, "ignore", list)


def _guess(stacks: Sequence[NDArray[Any]]) -> list[int]:
    """Guesses the background's layer: the first, or the last if that is the one that covers the
    border.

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
