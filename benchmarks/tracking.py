"""Seconds to track a clip with 5 slots and with 50, by each linker."""

import time

import torch
from torch import Tensor, nn

import mvba
from mvba.postprocess.linking import LINKERS

FRAMES = 24
SIDE = 224


class Cells(nn.Module):
    """Gives each slot the pixels nearest to one of a few points. It costs almost nothing."""

    def __init__(self, slots: int) -> None:
        super().__init__()
        pixels = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).float()
        points = SIDE * torch.rand(slots, 2, generator=torch.Generator().manual_seed(0))
        self.labels = torch.cdist(pixels, points).argmin(1).view(SIDE, SIDE)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return {"masks": self.labels.expand(len(images), -1, -1)}


def seconds_to_track(slots: int, method: str) -> float:
    """Returns the shortest time of three tries."""
    frames = torch.rand(FRAMES, 3, SIDE, SIDE)
    model = Cells(slots)
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        mvba.track(model, frames, method)
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def main() -> None:
    for method in LINKERS:
        few = seconds_to_track(5, method)
        many = seconds_to_track(50, method)
        print(f"{method}: {few:.2f} s and {many:.2f} s, {many / few:.1f} times as long")


if __name__ == "__main__":
    main()
