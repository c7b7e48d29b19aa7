"""DINOSAUR (Seitzer and others, 2023) with its MLP decoder: slots reconstruct frozen ViT features.

docs/reproduced.md lists where our config departs from the authors' settings.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from mvba.models.base import Inputs, SlotModel, keeps_arguments
from mvba.models.decomposition import Decomposition
from mvba.nn.frozen import DEFAULT_BACKBONE, FrozenBackbone
from mvba.nn.gaussian_slot_attention import GaussianSlotAttention
from mvba.nn.layers import MLP, squared_error_losses, tokens


class Dinosaur(SlotModel):
    """An MLP on each patch, Slot Attention, and an MLP that decodes each slot at each patch.

    Args:
        image_size: The side to which images are resized.
        backbone: The frozen model whose patch features are reconstructed.
        slots: Number of slots.
        slot_dim: Size of a slot.
        iterations: Rounds of Slot Attention.
        decoder_width: Size of the decoder's three hidden layers.
    """

    @keeps_arguments
    def __init__(
        self,
        image_size: int = 224,
        backbone: str | FrozenBackbone = DEFAULT_BACKBONE,
        slots: int = 5,
        slot_dim: int = 64,
        iterations: int = 3,
        decoder_width: int = 2048,
    ) -> None:
        backbone = FrozenBackbone.of(backbone, image_size)
        super().__init__(image_size, slots, backbone)
        self.grid_size = backbone.grid_size
        channels = backbone.channels
        self.encoder = nn.Sequential(nn.LayerNorm(channels), MLP(channels, channels, slot_dim))
        self.slot_attention = GaussianSlotAttention(
            slot_dim, slot_dim, slots, iterations, mlp_width=4 * slot_dim
        )
        self.position = nn.Parameter(0.02 * torch.randn(backbone.grid_size**2, slot_dim))
        self.decoder = MLP(slot_dim, decoder_width, decoder_width, decoder_width, channels + 1)

    def forward(self, images: Inputs) -> Decomposition:
        patches = self.prepare(images)
        slots, attention = self.slot_attention(self.encoder(tokens(patches)))
        attention = attention.unflatten(2, patches.shape[2:])
        return self.render(Decomposition(slots=slots, attention=attention))

    def render(self, out: Decomposition) -> Decomposition:
        """Decodes the slots into features and masks."""
        assert out.slots is not None
        decoded = self.decoder(out.slots[:, :, None] + self.position).float()  # B x K x N x (C + 1)
        masks = decoded[..., -1].softmax(1)
        features = (masks[..., None] * decoded[..., :-1]).sum(1)  # B x N x C
        grid = (self.grid_size, self.grid_size)
        return replace(out, masks=masks.unflatten(2, grid), features=features.mT.unflatten(2, grid))

    def loss(self, images: Inputs, step: Tensor | None = None) -> dict[str, Tensor]:
        """Returns the squared error of the reconstruction as `loss`."""
        features = self.features_of(images)
        out = self(features)
        return squared_error_losses(out.features, features["patches"], out.masks)
