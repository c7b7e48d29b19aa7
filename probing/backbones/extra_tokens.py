"""Tells a transformer's patch tokens from its [CLS] token and its registers."""

import math
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from probing.backbones.readouts import Activation


class ExtraTokens(NamedTuple):
    """How many tokens that are no patches come before the patches, and how many after them."""

    before: int = 0
    after: int = 0
    has_cls: bool = False  # whether the first of them is a [CLS] token

    def split(self, tokens: Tensor) -> Activation | None:
        """Separates B x N x C tokens. Returns None unless the rest is a square grid of patches."""
        end = tokens.shape[1] - self.after
        if not (self.before or self.after) or not is_square(end - self.before):
            return None
        cls = tokens[:, 0 if self.before else end] if self.has_cls else None
        return Activation(tokens[:, self.before : end], cls)


def is_square(count: int) -> bool:
    """Says whether so many tokens fill a square grid."""
    return count > 0 and math.isqrt(count) ** 2 == count


def find_extra_tokens(module: nn.Module, inputs: Tensor) -> ExtraTokens:
    """Finds the tokens that enter a block alike for two images that differ in every pixel.

    Those are learned tokens, whatever their parameters are called.
    """
    noise = torch.rand(inputs.shape[1:], generator=torch.Generator().manual_seed(0))
    two_images = torch.stack([inputs[0], inputs[0] + 0.5 * noise.to(inputs)])
    found: list[tuple[int, int]] = []

    def look(_module: nn.Module, given: tuple[Any, ...]) -> None:
        tokens = given[0] if given else None
        if found or not isinstance(tokens, Tensor) or tokens.ndim != 3 or len(tokens) != 2:
            return
        is_learned = (tokens[0] == tokens[1]).all(1).int()
        before = int(is_learned.cumprod(0).sum())
        after = int(is_learned.flip(0).cumprod(0).sum())
        if (before or after) and is_square(len(is_learned) - before - after):
            found.append((before, after))

    with ExitStack() as hooks:
        for part in module.modules():
            hooks.enter_context(part.register_forward_pre_hook(look))
        module(two_images)
    if not found:
        return ExtraTokens()
    before, after = found[0]
    names = " ".join(name.lower() for name, _ in module.named_parameters())
    has_cls = before + after == 1 or "cls" in names or "class_" in names
    return ExtraTokens(before, after, has_cls)
