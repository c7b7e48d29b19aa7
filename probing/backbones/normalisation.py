"""The normalisation that a plain module states, and leaves to its caller, as open_clip's do."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn


class Stated(NamedTuple):
    """What a module says of its inputs."""

    mean: list[float]
    std: list[float]
    size: int | None


def stated_by(module: nn.Module) -> Stated | None:
    """Reads `preprocess_cfg`, or `image_mean` and `image_std`, of a module or its `visual`."""
    for part in (module, getattr(module, "visual", None)):
        config = getattr(part, "preprocess_cfg", None) or {}
        mean = config.get("mean", getattr(part, "image_mean", None))
        std = config.get("std", getattr(part, "image_std", None))
        if mean is not None and std is not None:
            size = int(np.ravel(config["size"])[0]) if config.get("size") else None
            return Stated(_for_each_channel(mean), _for_each_channel(std), size)
    return None


def _for_each_channel(values: Any) -> list[float]:
    return torch.as_tensor(values).flatten().expand(3).tolist()


def normalises_itself(module: nn.Module, forward: Callable[[Tensor], Any], image: Tensor) -> bool:
    """Says whether a black image is no longer black when it reaches the first weights."""
    reaching: list[Tensor] = []

    def look(_module: nn.Module, given: tuple[Any, ...]) -> None:
        if not reaching and given and isinstance(given[0], Tensor):
            reaching.append(given[0].clone())

    with ExitStack() as hooks:
        for part in module.modules():
            if isinstance(getattr(part, "weight", None), Tensor):
                hooks.enter_context(part.register_forward_pre_hook(look))
        forward(torch.zeros_like(image))
    return bool(reaching and reaching[0].any())
