"""Stages of your own. Copy this file, change it, check it and train it:

python examples/my_stages.py
mvba train --model.enhancement examples/my_stages.py:Saturating
"""

import torch
from torch import Tensor, nn

import mvba


class Saturating(nn.Module):
    """An enhancement: Naka and Rushton's contrast response, sign(x) |x|^α / (|x|^α + c^α)."""

    def __init__(self, half: float = 1.0) -> None:
        super().__init__()
        self.half_response = half

    def forward(self, x: Tensor, alpha: Tensor) -> Tensor:
        # The clamp keeps the logarithm, and so the gradient in α, finite at 0.
        return x.sign() * torch.sigmoid(
            alpha * (x.abs().clamp(min=1e-6) / self.half_response).log()
        )


class DotWhere(nn.Module):
    """A WHERE stage: features B x C x h x w, slots B x K x D and maps B x K x h x w -> new maps."""

    def __init__(self, feature_dim: int, slot_dim: int) -> None:
        super().__init__()
        self.query = nn.Linear(slot_dim, feature_dim)

    def forward(
        self, features: Tensor, slots: Tensor, maps: Tensor, enhance: mvba.Enhancer
    ) -> Tensor:
        match = torch.einsum("bkc,bchw->bkhw", self.query(slots), features)
        return (enhance(match) + (maps + 1e-8).log()).softmax(1)


class MeanWhat(nn.Module):
    """A WHAT stage: the same inputs -> new slots, B x K x D."""

    def __init__(self, feature_dim: int, slot_dim: int) -> None:
        super().__init__()
        self.out = nn.Linear(feature_dim, slot_dim)

    def forward(
        self, features: Tensor, slots: Tensor, maps: Tensor, enhance: mvba.Enhancer
    ) -> Tensor:
        return slots + self.out(enhance(torch.einsum("bkhw,bchw->bkc", maps, features)))


if __name__ == "__main__":
    for stage, name in {
        "enhancement": "Saturating",
        "where": "DotWhere",
        "what": "MeanWhat",
    }.items():
        mvba.check_contract({f"model.{stage}": f"{__file__}:{name}"})
        print(f"{name} keeps the contract")
