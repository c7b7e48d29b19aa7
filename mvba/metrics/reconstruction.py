"""How well each image is rebuilt. Inputs are B x 3 x H x W in [0, 1]; each score is B long."""

from collections.abc import Callable

import torch
from torch import Tensor

from mvba.model.options import PIXEL_UNITS

RECONSTRUCTION_KEYS = [a + b for a in ("", "paper_") for b in ("mse", "l1", "psnr", "ssim")]
_LUMA = (0.299, 0.587, 0.114)


def reconstruction_scores(rebuilt: Tensor, images: Tensor) -> dict[str, Tensor]:
    """The usual four scores on [0, 1] pixels, and the paper's four on standardised ones."""
    x, y = (z.to(torch.float64, memory_format=torch.contiguous_format) for z in (rebuilt, images))
    mean, std = map(x.new_tensor, PIXEL_UNITS["published"])
    error = x - y
    squares, sizes = error.square().mean((2, 3)), error.abs().mean((2, 3))  # B x 3
    mse, paper_mse = squares.mean(1), (squares / std.square()).mean(1)
    luma = x.new_tensor(_LUMA) / std
    a, b = (luma @ z.flatten(2) - luma @ mean for z in (x, y))
    return {
        "mse": mse,
        "l1": sizes.mean(1),
        "psnr": -10 * mse.log10(),
        "ssim": ssim(x, y),
        "paper_mse": paper_mse,
        "paper_l1": (sizes / std).mean(1),
        "paper_psnr": -10 * (paper_mse + 1e-8).log10(),
        # The paper's SSIM has one window, over the whole standardised luma image.
        "paper_ssim": _similarity(a, b, _mean),
    }


def slot_mse(slot_images: Tensor, masks: Tensor, images: Tensor) -> Tensor:
    """Σ_k mask_k (slot_k - image)², averaged over pixels: what slots get wrong before mixing."""
    error = (slot_images - images[:, None]).square().mean(2)
    return (error * masks).sum(1).double().mean((1, 2))


def ssim(x: Tensor, y: Tensor) -> Tensor:
    """SSIM under every whole 11 x 11 Gaussian window (σ 1.5), as scikit-image computes it.

    torchmetrics also counts windows that reach into padding, which shifts it by up to 0.05.
    """

    def windows(length: int) -> Tensor:  # one row for each window's weights along a side
        offset = torch.arange(length).to(x) - torch.arange(5, length - 5).to(x)[:, None]
        weights = torch.exp(-offset.square() / (2 * 1.5**2)) * (offset.abs() <= 5)
        return weights / weights.sum(1, keepdim=True)

    down, across = windows(x.shape[2]).T, windows(x.shape[3]).T
    return _similarity(x, y, lambda z: (z @ across).mT.contiguous() @ down).mean((1, 2, 3))


def _mean(x: Tensor) -> Tensor:
    return x.mean(1)


def _similarity(a: Tensor, b: Tensor, mean: Callable[[Tensor], Tensor]) -> Tensor:
    """SSIM, from the windows' means of a, b and their products."""
    x, y, squares, product = map(mean, (a, b, (a * a).addcmul_(b, b), a * b))
    both, each = x * y, (x * x).addcmul_(y, y)
    return (
        (2 * both + 1e-4) / (each + 1e-4) * (2 * (product - both) + 9e-4) / (squares - each + 9e-4)
    )
