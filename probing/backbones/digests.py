"""Digests of weights and of source code, by which cached results are known."""

import hashlib
from functools import cache
from pathlib import Path

import torch
from torch import Tensor


def digest(tensors: list[tuple[str, Tensor]]) -> str:
    """Returns a hash of named tensors."""
    hashed = hashlib.sha256()
    for name, tensor in tensors:
        hashed.update(f"{name}{tensor.shape}{tensor.dtype}".encode())
        hashed.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


@cache
def source_digest(*patterns: str) -> str:
    """Hashes this project's files that match,
    so that no cached result outlives the code behind it.
    """
    root = Path(__file__).parents[2]
    hashed = hashlib.sha256()
    for pattern in patterns:
        for file in sorted(root.glob(pattern)):
            hashed.update(file.read_bytes())
    return hashed.hexdigest()
