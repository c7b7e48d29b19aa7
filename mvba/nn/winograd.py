"""A 3 x 3 convolution by Winograd's F(4, 3), which needs a quarter of the multiplications.

With d a 6 x 6 tile of the input and g a kernel, a 4 x 4 tile of the output is
Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A (Lavin and Gray, 2016). GPU libraries do this by themselves. On a CPU,
torch does not, and the two wide convolutions of the MVBA paper's encoder are a third of a step.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mvba.nn.layers import is_eager_on_cpu

_OUT = 4  # the side of a tile of the output
_IN = 6  # and of the input. Neighbouring ones overlap by two pixels.
_B_T = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_G = [
    [1 / 4, 0, 0],
    [-1 / 6, -1 / 6, -1 / 6],
    [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6],
    [1 / 24, -1 / 12, 1 / 6],
    [0, 0, 1],
]
_A_T = [
    [1, 1, 1, 1, 1, 0],
    [0, 1, -1, 2, -2, 0],
    [0, 1, 1, 4, 4, 0],
    [0, 1, -1, 8, -8, 1],
]


class WinogradConv2d(nn.Conv2d):
    """Equals `nn.Conv2d(channels_in, channels_out, 3, padding=1)`, to rounding.

    In eval mode it is that layer exactly, so that stored weights keep their masks to the pixel.
    """

    def __init__(self, channels_in: int, channels_out: int) -> None:
        super().__init__(channels_in, channels_out, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        is_whole_tiles = x.shape[2] % _OUT == 0 and x.shape[3] % _OUT == 0
        is_precise = not torch.is_autocast_enabled("cpu")  # bf16 is too coarse for the transforms
        if not (self.training and is_eager_on_cpu(x) and is_whole_tiles and is_precise):
            return super().forward(x)
        kernels = self.weight.permute(2, 3, 1, 0).flatten(0, 1)  # 9 x C_in x C_out
        kernels = torch.tensordot(_both_axes(_G, x), kernels, 1)  # 36 x C_in x C_out
        out: Tensor = _Convolve.apply(x.permute(0, 2, 3, 1), kernels, self.bias)
        return out.permute(0, 3, 1, 2)


class _Convolve(torch.autograd.Function):
    """Images are B x H x W x C. It takes one at a time, so that its tiles stay in the cache."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, kernels: Tensor, bias: Tensor) -> Tensor:
        from_input = _both_axes(_B_T, images)
        to_output = _both_axes(_A_T, images)
        outputs = images.new_empty(*images.shape[:3], len(bias))
        all_tiles = []
        for image, output in zip(images, outputs, strict=True):
            tiles = _transformed(from_input, _tiles(F.pad(image, (0, 0, 1, 1, 1, 1)), _IN))
            output_tiles = _tiles(output, _OUT)
            products = to_output @ (tiles @ kernels).flatten(1)
            torch.add(products.view_as(output_tiles), bias, out=output_tiles)
            all_tiles.append(tiles)
        ctx.save_for_backward(kernels, *all_tiles)
        return outputs

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        kernels, *all_tiles = ctx.saved_tensors
        from_input = _both_axes(_B_T, kernels)
        to_output = _both_axes(_A_T, kernels)
        batch, height, width, _ = d_outputs.shape
        d_images = kernels.new_empty(batch, height, width, kernels.shape[1])
        d_kernels = torch.zeros_like(kernels)
        for d_image, d_output, tiles in zip(d_images, d_outputs, all_tiles, strict=True):
            d_products = _transformed(to_output.T, _tiles(d_output, _OUT))
            d_kernels.baddbmm_(tiles.mT, d_products)
            d_tiles = from_input.T @ (d_products @ kernels.mT).flatten(1)
            d_image.copy_(_overlap_add(d_tiles, height, width))
        return d_images, d_kernels, d_outputs.sum((0, 1, 2))


def _both_axes(matrix: list[Any], like: Tensor) -> Tensor:
    """The matrix that maps a flattened tile d to M d Mᵀ."""
    along_one_axis = like.new_tensor(matrix)
    return torch.kron(along_one_axis, along_one_axis)


def _tiles(image: Tensor, size: int) -> Tensor:
    """A view of an image H x W x C, as size x size x rows of tiles x columns of tiles x C."""
    return image.unfold(0, size, _OUT).unfold(1, size, _OUT).permute(3, 4, 0, 1, 2)


def _transformed(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Returns 36 x tiles x C."""
    flat = tiles.reshape(matrix.shape[1], -1)
    return (matrix @ flat).view(len(matrix), -1, tiles.shape[-1])


def _overlap_add(tiles: Tensor, height: int, width: int) -> Tensor:
    """Adds the flattened tiles of a padded input back into one image, H x W x C."""
    tiles = tiles.view(_IN, _IN, height // _OUT, width // _OUT, -1)
    padded = tiles.new_zeros(height + 2, width + 2, tiles.shape[-1])
    places = _tiles(padded, _IN)
    parts = slice(_OUT), slice(_OUT, _IN)  # within each part, no two tiles overlap
    for rows in parts:
        for columns in parts:
            places[rows, columns] += tiles[rows, columns]
    return padded[1:-1, 1:-1]
