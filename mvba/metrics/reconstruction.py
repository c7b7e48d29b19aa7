"""How well each image is rebuilt. Inputs are B x 3 x H x W in [0, 1]; each score is B long."""

import torch
from torch import Tensor
from torchmetrics.functional.image import peak_signal_noise_ratio

from mvba.model.options import PIXEL_UNITS

RECONSTRUCTION_KEYS = [a + b for a in ("", "paper_") for b in ("mse", "l1", "psnr", "ssim")]
_LUMA = (0.299, 0.587, 0.114)


def reconstruction_scores(rebuilt: Tensor, images: Tensor) -> dict[str, Tensor]:
    """The usual four scores on [0, 1] pixels, and the paper's four on standardised ones."""
    x, y = rebuilt.double(), images.double()
    mean, std = (x.new_tensor(values).view(3, 1, 1) for values in PIXEL_UNITS["published"])
    error = x - y
    mse, paper_mse = error.square().mean((1, 2, 3)), (error / std).square().mean((1, 2, 3))
    return {
        "mse": mse,
        "l1": error.abs().mean((1, 2, 3)),
        "psnr": peak_signal_noise_ratio(x, y, 1.0, dim=(1, 2, 3), reduction="none").view(-1),
        "ssim": ssim(x, y),
        "paper_mse": paper_mse,
        "paper_l1": (error / std).abs().mean((1, 2, 3)),
        "paper_psnr": -10 * (paper_mse + 1e-8).log10(),
        "paper_ssim": _global_ssim((x - mean) / std, (y - mean) / std),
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

    down, across = windows(x.shape[2]), windows(x.shape[3]).T
    return _similarity(*(down @ m @ across for m in (x, y, x * x, y * y, x * y))).mean((1, 2, 3))


def _global_ssim(x: Tensor, y: Tensor) -> Tensor:
    """The paper's: one window over the whole luma image."""
    x, y = (torch.einsum("bchw,c->bhw", image, x.new_tensor(_LUMA)) for image in (x, y))
    return _similarity(*(m.mean((1, 2)) for m in (x, y, x * x, y * y, x * y)))


def _similarity(x: Tensor, y: Tensor, xx: Tensor, yy: Tensor, xy: Tensor) -> Tensor:
    """SSIM from the means of x, y and their products."""
    brightness = (2 * x * y + 1e-4) / (x * x + y * y + 1e-4)
    return brightness * (2 * (xy - x * y) + 9e-4) / (xx - x * x + yy - y * y + 9e-4)
