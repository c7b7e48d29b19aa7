"""The Slot Attention autoencoder of Locatello and others (2020), for object discovery.

docs/reproduced.md lists where our configs depart from the authors' settings.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from mvba.models.base import Inputs, SlotModel, keeps_arguments
from mvba.models.decomposition import Decomposition
from mvba.nn.gaussian_slot_attention import GaussianSlotAttention
from mvba.nn.layers import MLP, squared_error_losses, tokens
from mvba.nn.pixel_units import PixelUnits
from mvba.nn.weights import draw_xavier


class SlotAttentionAutoencoder(SlotModel):
    """A convolutional encoder, Slot Attention, and a spatial broadcast decoder.

    Args:
        image_size: The side to which images are resized.
        slots: Number of slots.
        slot_dim: Size of a slot.
        iterations: Rounds of Slot Attention.
        width: Channels of every convolution.
        encoder_kernel: Side of the encoder's convolutions.
        mlp_width: Hidden size of the slots' MLP.
        broadcast_size: Side of the grid that a slot is copied to. The decoder doubles it until it
            covers the image.
        decoder_layers: Hidden convolutions of the decoder at the image's own size.
        learned_slots: Start each slot at a learned point, and not at a random draw, and let the
            gradient skip all rounds but the last.
    """

    @keeps_arguments
    def __init__(
        self,
        image_size: int = 64,
        slots: int = 5,
        slot_dim: int = 64,
        iterations: int = 3,
        width: int = 64,
        mlp_width: int = 128,
        broadcast_size: int = 8,
        decoder_layers: int = 1,
        encoder_kernel: int = 5,
        learned_slots: bool = False,
    ) -> None:
        super().__init__(image_size, slots)
        self.units = PixelUnits("symmetric")
        self.broadcast_size = broadcast_size

        self.encoder = nn.Sequential()
        for channels in (3, width, width, width):
            self.encoder.append(nn.Conv2d(channels, width, encoder_kernel, padding="same"))
            self.encoder.append(nn.ReLU())
        self.encoder_position = PositionEmbedding(width, image_size)
        self.encoder_mlp = nn.Sequential(nn.LayerNorm(width), MLP(width, width, width))

        self.slot_attention = GaussianSlotAttention(
            width, slot_dim, slots, iterations, mlp_width, learned_slots
        )

        self.decoder_position = PositionEmbedding(slot_dim, broadcast_size)
        self.decoder = nn.Sequential()
        channels = slot_dim
        for _ in range(math.ceil(math.log2(image_size / broadcast_size))):
            doubling = nn.ConvTranspose2d(channels, width, 5, 2, padding=2, output_padding=1)
            self.decoder.extend([doubling, nn.ReLU()])
            channels = width
        for _ in range(decoder_layers):
            self.decoder.extend([nn.Conv2d(channels, width, 5, padding=2), nn.ReLU()])
            channels = width
        self.decoder.append(nn.Conv2d(width, 4, 3, padding=1))  # a colour and a mask logit
        draw_xavier(self)

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the features B x C x H x W, the slots B x K x D and the attention B x K x N."""
        features = self.encoder(pixels.contiguous(memory_format=torch.channels_last))
        cells = tokens(self.encoder_position(features))  # B x N x C
        slots, attention = self.slot_attention(self.encoder_mlp(cells))
        return features, slots, attention

    def prepare(self, images: Inputs) -> Tensor:
        return self.units.standardise(super().prepare(images))

    def forward(self, images: Inputs) -> Decomposition:
        _, slots, attention = self.encode(self.prepare(images))
        attention = attention.unflatten(2, (self.image_size, self.image_size))
        return self.render(Decomposition(slots=slots, attention=attention))

    def render(self, out: Decomposition) -> Decomposition:
        """Decodes the slots into a reconstruction and masks."""
        assert out.slots is not None
        grid = out.slots.flatten(0, 1)[..., None, None]  # BK x D x 1 x 1
        grid = self.decoder_position(grid.expand(-1, -1, self.broadcast_size, self.broadcast_size))
        decoded = self.decoder(grid.contiguous(memory_format=torch.channels_last)).float()
        decoded = decoded[..., : self.image_size, : self.image_size]
        decoded = decoded.unflatten(0, out.slots.shape[:2])  # B x K x 4 x H x W
        slot_images = self.units.to_colours(decoded[:, :, :3])
        masks = decoded[:, :, 3].softmax(1)
        return replace(
            out,
            reconstruction=(masks[:, :, None] * slot_images).sum(1),
            masks=masks,
            slot_images=slot_images,
        )

    def loss(self, images: Tensor, step: Tensor | None = None) -> dict[str, Tensor]:
        """Returns the squared error of the reconstruction as `loss`."""
        out = self(images)
        return squared_error_losses(
            self.prepare(out.reconstruction), self.prepare(images), out.masks
        )

    def activations(self, images: Tensor) -> dict[str, Tensor]:
        """Returns the output of each stage, for probing."""
        features, slots, _ = self.encode(self.prepare(images))
        return {"encoder": features, "slots": slots}


class PositionEmbedding(nn.Module):
    """Adds a linear function of each cell's distances to the four borders."""

    distances: Tensor

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        line = torch.linspace(0, 1, size)
        y, x = torch.meshgrid(line, line, indexing="ij")
        self.register_buffer("distances", torch.stack([y, x, 1 - y, 1 - x], 2), persistent=False)
        self.linear = nn.Linear(4, channels)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.linear(self.distances).permute(2, 0, 1)
