"""Chooses a device, and keeps measurements on it exact."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from datamodules.utils.errors import require


def pick_device(wanted: str = "auto", option: str = "device") -> str:
    """`auto` takes CUDA, else MPS, else the CPU."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    usable = [name for name, is_there in present.items() if is_there] + ["cpu"]
    require(
        wanted in ("auto", *usable),
        f"{option}: {wanted!r} is not available; this machine has {', '.join(usable)}",
    )
    device = usable[0] if wanted == "auto" else wanted
    if device == "cuda" and torch.version.cuda:
        _require_kernels(option)
    return device


def _require_kernels(option: str) -> None:
    """Torch calls a GPU available even if it is too old for every kernel of this build."""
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
    """Turns off TF32, with which a GPU rounds convolutions and products to 10 bits.

    It uses `fp32_precision`. Reading the older `allow_tf32` fails once a user has set that.
    """
    backends: list[Any] = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Eval mode for a while. Each part gets its own mode back."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        if modes[0][1]:
            module.train()  # a part may do more in it than set a flag, as LoRA's do
        for part, was_training in modes:
            part.training = was_training
