"""Stage 1: an image, or a backbone's patch features, to a grid of features."""

import torch
from torch import Tensor, nn

from mvba.model.layers import full_precision
from mvba.model.options import Recipe


class Encoder(nn.Module):
    """B x channels x side x side -> B x `dim` x `side` x `side`, in float32."""

    def __init__(self, channels: int, side: int, recipe: Recipe, on_pixels: bool) -> None:
        super().__init__()
        width, extra = recipe.width, recipe.position_channels
        self.side, self.dim = side, width + extra
        self.norm: nn.Module = nn.LayerNorm(self.dim)
        if not on_pixels:
            self.convs = nn.Sequential(
                nn.Conv2d(channels, 2 * width, 1), nn.ReLU(True), nn.Conv2d(2 * width, width, 1)
            )
        elif recipe.encoder == "paper":
            self.convs, self.norm = nn.Sequential(), nn.Identity()
            for before, after, size in (
                (channels, width, 5),
                (width, 2 * width, 3),
                (2 * width, width, 3),
            ):
                conv = nn.Conv2d(before, after, size, padding=size // 2)
                self.convs.extend([conv, nn.GroupNorm(8, after), nn.ReLU(True)])
        else:
            stride = recipe.stride
            self.side = side // stride
            self.convs = nn.Sequential(
                # Zero padding would draw an edge around the image, and slots start at edges.
                nn.Conv2d(channels, width, stride + 2, stride, 1, padding_mode="replicate"),
                nn.ReLU(True),
                nn.Conv2d(width, width, 3, padding=1),
                nn.ReLU(True),
                nn.Conv2d(width, width, 3, padding=1),
            )
        self.position: nn.Parameter | None = None
        if extra:
            self.position = nn.Parameter(0.02 * torch.randn(self.side, self.side, extra))

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.convs(inputs.contiguous(memory_format=torch.channels_last))
        with full_precision(features):
            features = features.permute(0, 2, 3, 1).float()  # B x h x w x C
            if self.position is not None:
                features = torch.cat([features, self.position.expand(len(features), -1, -1, -1)], 3)
            return self.norm(features).permute(0, 3, 1, 2)
