"""Builds the stages of a model, any of which its caller may replace by another class."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from mvba.nn.weights import seeded

Stage = Callable[..., nn.Module]
"""A class, or a `functools.partial` of one. docs/python.md has the form of each stage."""


def class_of(stage: Stage) -> Any:
    """Returns a stage's class, without any arguments that were bound to it."""
    return stage.func if isinstance(stage, partial) else stage


def is_ours(stage: Stage) -> bool:
    """Says whether a stage is one of the shipped classes."""
    kind = class_of(stage)
    return isinstance(kind, type) and kind.__module__.startswith("mvba.")


class StageBuilder:
    """Builds the stages of one model.

    Each stage draws its first weights from a random stream of its own, so that it starts alike in
    every variant that has it.

    Args:
        arguments: The model's. One of our stages gets each of them that its constructor names.
            A user's stage gets only the sizes.
        seed: The seed of those streams. None draws one from torch's global generator.
    """

    def __init__(self, arguments: Mapping[str, Any], seed: int | None) -> None:
        self.arguments = arguments
        self.seed = int(torch.randint(2**62, ())) if seed is None else seed

    def __call__(self, stream: str, stage: Stage, **sizes: int) -> nn.Module:
        shared = {}
        if is_ours(stage):
            bound = stage.keywords if isinstance(stage, partial) else {}
            names = inspect.signature(class_of(stage)).parameters.keys() - bound.keys()
            shared = {name: value for name, value in self.arguments.items() if name in names}
        with seeded(self.seed, stream):
            return stage(**(shared | sizes))

    def feature_dim(self, encoder: nn.Module, channels: int, side: int) -> int:
        """Returns how many channels the encoder's features have, from a trial batch."""
        with torch.no_grad(), seeded(self.seed, "trial"):
            features = encoder.eval()(torch.randn(2, channels, side, side))
        encoder.train()
        return int(features.shape[1])
