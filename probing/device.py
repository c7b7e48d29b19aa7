"""Chooses a device, and keeps measurements on it exact."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from datamodules.support.errors import require


def pick_device(wanted: str = "auto", option: str = "device") -> str:
    """`auto` takes CUDA, else MPS, else the CPU."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    usable = [name for name, found in present.items() if found] + ["cpu"]
    require(
        wanted in ("auto", *usable),
        f"{option}: {wanted!r} is not available; this machine has {', '.join(usable)}",
    )
    return usable[0] if wanted == "auto" else wanted


@contextmanager
def exact_float32() -> Iterator[None]:
    """cuDNN rounds convolutions to 10 bits unless told not to."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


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
