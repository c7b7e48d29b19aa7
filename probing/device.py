"""Chooses a device, and keeps measurements on it exact."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from datamodules.utils.errors import InputError, require


def pick_device(wanted: str = "auto", option: str = "device") -> str:
    """Returns the device to use, or raises if it is missing.

    `auto` takes CUDA, else MPS, else the CPU.
    """
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    usable = [name for name, is_there in present.items() if is_there] + ["cpu"]
    if wanted not in ("auto", *usable):
        problem = f"{option}: {wanted!r} is not available; this machine has {', '.join(usable)}"
        raise InputError("; ".join(filter(None, [problem, why_gpu_is_unused()])))
    device = usable[0] if wanted == "auto" else wanted
    if device == "cuda" and torch.version.cuda:
        _require_kernels(option)
    return device


def why_gpu_is_unused() -> str | None:
    """Says why torch has no CUDA, on a machine that has NVIDIA's driver."""
    if torch.cuda.is_available() or not shutil.which("nvidia-smi"):
        return None
    if torch.version.cuda is None:
        return f"nvidia-smi is installed, but torch {torch.__version__} was built without CUDA"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU"
    return (
        "nvidia-smi is installed, but torch finds no GPU; check that it lists one, and that the "
        f"driver supports CUDA {torch.version.cuda}"
    )


def _require_kernels(option: str) -> None:
    """Raises if the GPU is too old for every kernel of this build.

    Torch calls it available even so.
    """
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    architectures = torch.cuda.get_arch_list()  # such as sm_75, for compute capability 7.5
    built_for = [int(re.sub(r"\D", "", name)) for name in architectures]
    oldest = min(built_for, default=0)
    require(
        10 * gpu.major + gpu.minor >= oldest,
        f"{option}: the {gpu.name} has compute capability {gpu.major}.{gpu.minor}, and this build "
        f"of torch needs {oldest / 10}; install one for an older CUDA, or choose cpu",
    )


@contextmanager
def exact_float32() -> Iterator[None]:
    """Turns off TF32, with which a GPU rounds convolutions and products to 10 bits."""
    with float32_precision("ieee"):
        yield


@contextmanager
def float32_precision(precision: str) -> Iterator[None]:
    """Sets how a GPU multiplies float32 numbers, "ieee" or "tf32", for a while.

    It reads `fp32_precision`. Reading the older `allow_tf32` fails once a user has set that.
    """
    cudnn: Any = torch.backends.cudnn
    backends = [cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul]
    before = [backend.fp32_precision for backend in backends]

    def set_all(precisions: list[str]) -> None:
        cudnn.allow_tf32 = precisions[0] == "tf32"  # `cudnn.flags` raises unless this agrees
        for backend, value in zip(backends, precisions, strict=True):
            backend.fp32_precision = value

    set_all([precision] * len(backends))
    try:
        yield
    finally:
        set_all(before)


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Switches to eval mode for a while. Each part gets its own mode back."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        if modes[0][1]:
            module.train()  # a part may do more in it than set a flag, as LoRA's do
        for part, was_training in modes:
            part.training = was_training
