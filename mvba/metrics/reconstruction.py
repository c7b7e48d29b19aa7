"""Scores of reconstruction. Inputs are B x 3 x H x W in [0, 1], and each score is B long."""

from collections.abc import Callable

import torch
from torch import Tensor

from mvba.nn.pixel_units import PIXEL_UNITS

_KEYS = ("mse", "l1", "psnr", "ssim")
RECONSTRUCTION_KEYS = (*_KEYS, *(f"paper_{key}" for key in _KEYS))
_LUMA = (0.299, 0.587, 0.114)


def reconstruction_scores(reconstructed: Tensor, images: Tensor) -> dict[str, Tensor]:
    """Returns the usual four scores on [0, 1] pixels, and the paper's four on standardised ones."""
    x = reconstructed.to(torch.float64, memory_format=torch.contiguous_format)
    y = images.to(torch.float64, memory_format=torch.contiguous_format)
    mean, std = map(x.new_tensor, PIXEL_UNITS["published"])
    error = x - y
    squared = error.square().mean((2, 3))  # B x 3
    absolute = error.abs().mean((2, 3))
    mse = squared.mean(1)
    paper_mse = (squared / std.square()).mean(1)
    luma = x.new_tensor(_LUMA) / std
    x_luma = luma @ x.flatten(2) - luma @ mean
    y_luma = luma @ y.flatten(2) - luma @ mean
    return {
        "mse": mse,
        "l1": absolute.mean(1),
        "psnr": -10
        * mse.clamp(min=1e-10).log10(),  # so that an exact image has 100 dB, and not inf
        "ssim": ssim(x, y),
        "paper_mse": paper_mse,
        "paper_l1": (absolute / std).mean(1),
        "paper_psnr": -10 * (paper_mse + 1e-8).log10(),
        # The paper's SSIM has one window, over the whole standardised luma image.
        "paper_ssim": _similarity(x_luma, y_luma, lambda z: z.mean(1)),
    }


def slot_mse(slot_images: Tensor, masks: Tensor, images: Tensor) -> Tensor:
    """Returns Σ_k mask_k (slot_k - image)², averaged over pixels: what slots get wrong before
    mixing.
    """
    error = (slot_images - images[:, None]).square().mean(2)
    return (error * masks).sum(1).double().mean((1, 2))


def ssim(x: Tensor, y: Tensor) -> Tensor:
    """Returns the mean SSIM under every whole 11 x 11 Gaussian window (σ 1.5), as scikit-image
    computes it.

    torchmetrics also counts windows that reach into padding, which shifts it by up to 0.05.
    """

    def windows(length: int) -> Tensor:  # one row for each window's weights along a side
        offset = torch.arange(length).to(x) - torch.arange(5, length - 5).to(x)[:, None]
        weights = torch.exp(-offset.square() / (2 * 1.5**2)) * (offset.abs() <= 5)
        return weights / weights.sum(1, keepdim=True)

    down = windows(x.shape[2]).T
    across = windows(x.shape[3]).T
    return _similarity(x, y, lambda z: (z @ across).mT.contiguous() @ down).mean((1, 2, 3))


def _similarity(a: Tensor, b: Tensor, window_mean: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns the SSIM of each window."""
    mean_a = window_mean(a)
    mean_b = window_mean(b)
    product_of_means = mean_a * mean_b
    squared_means = (mean_a * mean_a).addcmul_(mean_b, mean_b)
    covariance = window_mean(a * b) - product_of_means
    variances = window_mean((a * a).addcmul_(b, b)) - squared_means
    luminance = (2 * product_of_means + 1e-4) / (squared_means + 1e-4)
    return luminance * (2 * covariance + 9e-4) / (variances + 9e-4)
