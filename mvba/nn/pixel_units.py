"""The mean and standard deviation, by channel, with which pixels are standardised."""

import torch
from torch import Tensor, nn

PIXEL_UNITS = {
    "symmetric": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),  # pixels lie in [-1, 1]
    "generic": ((0.5, 0.5, 0.5), (0.25, 0.25, 0.25)),
    # Those of the MVBA paper's training images.
    "published": ((0.8837, 0.8652, 0.8769), (0.19238, 0.23000, 0.21499)),
}


class PixelUnits(nn.Module):
    """Converts between colours in [0, 1] and standardised pixels, both as ... x 3 x H x W."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        mean, std = PIXEL_UNITS[name]
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1), persistent=False)

    def standardise(self, colours: Tensor) -> Tensor:
        return (colours - self.mean) / self.std

    def to_colours(self, pixels: Tensor) -> Tensor:
        return pixels * self.std + self.mean
