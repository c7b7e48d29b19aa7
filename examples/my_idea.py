"""An attention rule and a loss term of your own. my_study.yaml makes them arms of a study."""

import torch
from torch import Tensor, nn

import mvba


class SoftKMeans(nn.Module):
    """Features B x C x h x w -> slots B x K x D, and maps B x K x h x w."""

    replayable = True  # the same tensor operations in every step, so a CUDA graph may record them

    def __init__(self, feature_dim: int, slot_dim: int, slots: int, rounds: int = 3) -> None:
        super().__init__()
        self.start = nn.Parameter(torch.randn(slots, feature_dim))
        self.rounds = rounds
        self.out = nn.Linear(feature_dim, slot_dim)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        centres = self.start.expand(len(features), -1, -1)
        for _ in range(self.rounds):
            match = torch.einsum("bkc,bchw->bkhw", centres, features)
            maps = (match - centres.square().sum(2)[..., None, None] / 2).softmax(1)
            mass = maps.sum((2, 3))[..., None] + 1e-3
            centres = torch.einsum("bkhw,bchw->bkc", maps, features) / mass
        return self.out(centres), maps


class Distinct(nn.Module):
    """A loss term on slots of one image that point the same way."""

    def __init__(self, weight: float = 0.05) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, rendering: mvba.Rendering) -> Tensor:
        unit = nn.functional.normalize(rendering.slots, dim=2)
        return self.weight * (unit @ unit.mT).triu(1).square().mean()
