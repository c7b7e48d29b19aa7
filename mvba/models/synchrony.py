"""The Complex AutoEncoder of Löwe and others (2022), which binds by synchrony and has no slots.

A unit's magnitude says that its feature is there, and its phase says which object has it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mvba.models.base import Inputs, SlotModel, keeps_arguments
from mvba.models.decomposition import Decomposition, one_hot
from mvba.nn.clustering import best_k_means, nearest_centre
from mvba.nn.layers import full_precision, tokens

_HALVINGS = 3
_FAINT = 0.1  # the phase of a smaller magnitude says little, and counts less
_FIRST_PHASES = 0.01  # their spread, in radians
_TINY = 1e-6


class Complex(NamedTuple):
    """Complex units as three real tensors, since many layers take no complex ones."""

    real: Tensor
    imaginary: Tensor
    magnitude: Tensor

    def each(self, function: Callable[[Tensor], Tensor]) -> "Complex":
        return Complex(*map(function, self))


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

    def forward(self, z: Complex) -> Complex:
        real, imaginary, of_magnitudes = z.each(self.weights)
        real = real + _TINY  # so that a sum of 0 has the phase 0
        length = torch.hypot(real, imaginary)
        mean_of_both = length.lerp(of_magnitudes, 0.5)
        magnitude = F.relu(self.norm(mean_of_both + self.magnitude_bias))

        scale = magnitude / length
        cos = self.phase_bias.cos()
        sin = self.phase_bias.sin()
        turned_real = (real * cos).addcmul(imaginary, -sin)
        turned_imaginary = (real * sin).addcmul(imaginary, cos)
        return Complex(scale * turned_real, scale * turned_imaginary, magnitude)


class ComplexAutoEncoder(SlotModel):
    """A convolutional autoencoder of complex units. Its masks are clusters of its output's phases.

    Args:
        image_size: The side to which images are resized.
        slots: Number of clusters of phases.
        width: Channels of the outer convolutions. The inner ones have twice as many.
        code_size: Units between the encoder and the decoder.
    """

    @keeps_arguments
    def __init__(
        self, image_size: int = 32, slots: int = 5, width: int = 32, code_size: int = 64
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

    def layers(self, pixels: Tensor) -> dict[str, Complex]:
        """Returns the output of each layer. Every pixel starts with the phase 0."""
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        with full_precision(pixels):
            encoded = self.encoder(Complex(pixels, torch.zeros_like(pixels), pixels))
            code = self.to_code(encoded.each(lambda part: part.flatten(1)))
            output = self.decoder(self.from_code(code).each(self._as_map))
        return {
            "encoder": encoded,
            "code": code.each(lambda part: part[..., None, None]),
            "output": output.each(lambda part: part[..., : self.image_size, : self.image_size]),
        }

    def _as_map(self, part: Tensor) -> Tensor:
        return part.view(-1, *self.inner_shape).contiguous(memory_format=torch.channels_last)

    def reconstruct(self, output: Complex) -> Tensor:
        """Turns the magnitudes of the last layer into pixels in [0, 1]."""
        logits: Tensor = self.brightness(output.magnitude)
        return logits.float().sigmoid()

    def loss(self, images: Tensor, step: Tensor | None = None) -> dict[str, Tensor]:
        """Returns the squared error of the reconstruction as `loss`."""
        pixels = self.prepare(images)
        error = F.mse_loss(self.reconstruct(self.layers(pixels)["output"]), pixels)
        return {"loss": error, "error": error}

    def forward(self, images: Inputs) -> Decomposition:
        output = self.layers(self.prepare(images))["output"]
        arrows = output.each(lambda part: part / output.magnitude.clamp(min=_FAINT))
        points = tokens(torch.cat([arrows.real, arrows.imaginary], 1))  # B x N x 6
        labels = nearest_centre(points, best_k_means(points, self.slot_count))
        return Decomposition(
            reconstruction=self.reconstruct(output),
            masks=one_hot(labels.unflatten(1, (self.image_size, -1)), self.slot_count),
            pictures={"phases": _as_colours(arrows.each(lambda part: part[:, :1]))},
        )

    def activations(self, images: Tensor) -> dict[str, Tensor]:
        """Returns each layer for probing.

        A unit gives two numbers, its real and its imaginary part.
        """
        layers = self.layers(self.prepare(images))
        return {name: torch.cat([z.real, z.imaginary], 1) for name, z in layers.items()}


def _as_colours(arrows: Complex) -> Tensor:
    """Paints B x 1 x H x W as B x 3 x H x W.

    The phase is the hue, and a faint magnitude is dark.
    """
    of_channels = torch.arange(3, device=arrows.real.device)[:, None, None] * 2 * math.pi / 3
    along_channel = arrows.real * of_channels.cos() + arrows.imaginary * of_channels.sin()
    return (arrows.magnitude + along_channel) / 2
