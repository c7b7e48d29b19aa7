"""The Complex AutoEncoder of Löwe and others (2022), which binds by synchrony and has no slots.

A unit's magnitude says that its feature is there, and its phase says which object has it. A complex
tensor is a real one here, with the real and the imaginary part along a first axis of 2.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mvba.models.base import Inputs, SlotModel
from mvba.models.decomposition import Decomposition, one_hot
from mvba.nn.clustering import k_means, nearest_centre
from mvba.nn.layers import full_precision
from probing.backbones.base import Activation, from_map

_HALVINGS = 3
_FAINT = 0.1  # the phase of a smaller magnitude says little, and counts less
_FIRST_PHASES = 0.01  # their spread, in radians
_TINY = 1e-6


class ComplexLayer(nn.Module):
    """One set of real weights acts on the complex input, and on its magnitudes alone.

    Inputs whose phases differ cancel in the first sum. The second sum keeps a negative weight from
    counting as a shift of phase.
    """

    def __init__(self, weights: nn.Conv2d | nn.ConvTranspose2d | nn.Linear) -> None:
        super().__init__()
        self.weights = weights
        if isinstance(weights, nn.Linear):
            shape = [weights.out_features]
            self.norm: nn.Module = nn.LayerNorm(weights.out_features)
        else:
            shape = [weights.out_channels, 1, 1]
            self.norm = nn.BatchNorm2d(weights.out_channels)
        bound = weights.weight[0].numel() ** -0.5
        self.magnitude_bias = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        # Were all of these 0, every unit would stay real, and no phase would get a gradient.
        self.phase_bias = nn.Parameter(_FIRST_PHASES * torch.randn(shape))

    def forward(self, z: Tensor) -> Tensor:
        parts = torch.cat([z[0], z[1], magnitude(z)])
        if parts.ndim == 4:
            parts = parts.contiguous(memory_format=torch.channels_last)
        real, imaginary, of_magnitudes = self.weights(parts).chunk(3)
        real = real + _TINY  # so that a sum of 0 has the phase 0
        length = magnitude((real, imaginary))
        strength = F.relu(self.norm((length + of_magnitudes) / 2 + self.magnitude_bias))

        scale = strength / length
        cos = self.phase_bias.cos()
        sin = self.phase_bias.sin()
        turned = real * cos - imaginary * sin, real * sin + imaginary * cos
        return torch.stack([scale * part for part in turned])


def magnitude(z: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    return (z[0].square() + z[1].square() + _TINY**2).sqrt()


class ComplexAutoEncoder(SlotModel):
    """A convolutional autoencoder of complex units. Its masks are clusters of its output's phases.

    Args:
        width: Channels of the outer convolutions. The inner ones have twice as many.
        code_size: Units between the encoder and the decoder.
    """

    has_attention = False

    def __init__(
        self, image_size: int, slots: int = 3, width: int = 32, code_size: int = 64
    ) -> None:
        super().__init__(image_size, slots)
        wide = 2 * width
        side = math.ceil(image_size / 2**_HALVINGS)
        self.inner_shape = wide, side, side

        def convolution(before: int, after: int, stride: int = 1) -> ComplexLayer:
            return ComplexLayer(nn.Conv2d(before, after, 3, stride, 1, bias=False))

        def doubling(before: int, after: int) -> ComplexLayer:
            return ComplexLayer(nn.ConvTranspose2d(before, after, 3, 2, 1, 1, bias=False))

        self.encoder = nn.Sequential(
            convolution(3, width, stride=2),
            convolution(width, width),
            convolution(width, wide, stride=2),
            convolution(wide, wide),
            convolution(wide, wide, stride=2),
        )
        self.to_code = ComplexLayer(nn.Linear(wide * side**2, code_size, bias=False))
        self.from_code = ComplexLayer(nn.Linear(code_size, wide * side**2, bias=False))
        self.decoder = nn.Sequential(
            doubling(wide, wide),
            convolution(wide, wide),
            doubling(wide, width),
            convolution(width, width),
            doubling(width, 3),
        )
        self.brightness = nn.Conv2d(3, 3, 1)
        nn.init.dirac_(self.brightness.weight)
        nn.init.zeros_(self.brightness.bias)  # type: ignore[arg-type]

    def layers(self, pixels: Tensor) -> dict[str, Tensor]:
        """Every pixel starts with the phase 0."""
        with full_precision(pixels):
            encoded = self.encoder(torch.stack([pixels, torch.zeros_like(pixels)]))
            code = self.to_code(encoded.flatten(2))
            output = self.decoder(self.from_code(code).unflatten(2, self.inner_shape))
        output = output[..., : self.image_size, : self.image_size]
        return {"encoder": encoded, "code": code[..., None, None], "output": output}

    def rebuilt(self, output: Tensor) -> Tensor:
        logits: Tensor = self.brightness(magnitude(output))
        return logits.float().sigmoid()

    def loss(self, inputs: Inputs, step: Tensor, draws: Tensor) -> dict[str, Tensor]:
        pixels = inputs["image"]
        error = F.mse_loss(self.rebuilt(self.layers(pixels)["output"]), pixels)
        return {"loss": error, "error": error}

    def forward(self, inputs: Inputs, state: Any = None) -> Decomposition:
        output = self.layers(inputs["image"])["output"]
        arrows = output.mean(2)  # 2 x B x H x W, over the colour channels
        arrows = arrows / magnitude(arrows).clamp(min=_FAINT)
        points = arrows.flatten(2).permute(1, 2, 0)
        labels = nearest_centre(points, k_means(points, self.slot_count)).view_as(arrows[0])
        return Decomposition(
            reconstruction=self.rebuilt(output),
            masks=one_hot(labels, self.slot_count),
            pictures={"phases": _as_colours(arrows)},
        )

    def activations(self, inputs: Inputs) -> dict[str, Activation]:
        """A unit gives two numbers, its real and its imaginary part."""
        layers = self.layers(inputs["image"])
        return {name: from_map(torch.cat([z[0], z[1]], 1)) for name, z in layers.items()}


def _as_colours(arrows: Tensor) -> Tensor:
    """The phase is the hue, and a faint magnitude is dark. 2 x B x H x W -> B x 3 x H x W."""
    of_channels = torch.arange(3, device=arrows.device)[:, None, None] * 2 * math.pi / 3
    real, imaginary = arrows[:, :, None]
    along_channel = real * of_channels.cos() + imaginary * of_channels.sin()
    return (magnitude(arrows)[:, None] + along_channel) / 2
