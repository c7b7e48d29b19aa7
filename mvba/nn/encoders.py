"""Encoders, which turn inputs B x channels x H x W into float32 features B x C x h x w."""

import torch
from torch import Tensor, nn

from datamodules.utils.errors import require
from mvba.nn.layers import full_precision


class _Encoder(nn.Module):
    """Convolutions that end in `width` channels, learned position channels, and a LayerNorm."""

    def __init__(
        self, convs: nn.Module, width: int, grid_size: int, position_channels: int
    ) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width + position_channels)
        self.convs = convs
        self.position = None
        if position_channels:
            start = 0.02 * torch.randn(grid_size, grid_size, position_channels)
            self.position = nn.Parameter(start)

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.convs(inputs.contiguous(memory_format=torch.channels_last))
        with full_precision(features):
            features = features.permute(0, 2, 3, 1).float()  # B x h x w x C
            if self.position is not None:
                position = self.position.expand(len(features), -1, -1, -1)
                features = torch.cat([features, position], 3)
            return self.norm(features).permute(0, 3, 1, 2)


class StridedEncoder(_Encoder):
    """Three convolutions, with a feature for each `stride` x `stride` pixels."""

    def __init__(
        self, channels: int, side: int, width: int = 32, stride: int = 2, position_channels: int = 0
    ) -> None:
        require(side % stride == 0, f"data.image_size must be a multiple of the stride, {stride}")
        convs = nn.Sequential(
            # Zero padding would draw an edge around the image, and slots start at edges.
            nn.Conv2d(channels, width, stride + 2, stride, 1, padding_mode="replicate"),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1),
        )
        super().__init__(convs, width, side // stride, position_channels)


class PatchEncoder(_Encoder):
    """An MLP on each of a backbone's patch features."""

    def __init__(
        self,
        channels: int,
        side: int,
        width: int = 64,
        position_channels: int = 0,
        feature_dropout: float = 0.0,
    ) -> None:
        convs = nn.Sequential(
            nn.Conv2d(channels, 2 * width, 1), nn.ReLU(inplace=True), nn.Conv2d(2 * width, width, 1)
        )
        super().__init__(convs, width, side, position_channels)
        self.dropout = nn.Dropout2d(feature_dropout) if feature_dropout else nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(self.dropout(inputs))
