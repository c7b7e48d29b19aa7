"""Where weights come from: a seeded first draw, or a model with another number of slots."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from datamodules.utils.random_streams import stable_hash


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seeds every generator that a model may draw from: torch's, NumPy's and Python's."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        getattr(torch, device.type).manual_seed(seed)


@contextmanager
def seeded(seed: int, stream: str, device: torch.device | None = None) -> Iterator[None]:
    """Draws from a stream of this name, and leaves the global random state as it was."""
    gpu = device if device is not None and device.type == "cuda" else None
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[gpu] if gpu else []):
            seed_all(stable_hash("weights", seed, stream), gpu)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def draw_xavier(module: nn.Module, kaiming: bool = False) -> None:
    """Draws Xavier uniform weights, an orthogonal recurrence, and biases of 0.

    These are Keras' defaults, and also those of the MVBA authors' code, whose encoder has
    `kaiming` normal weights instead.
    """
    for layer in module.modules():
        if not isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d | nn.GRUCell):
            continue
        for name, values in layer.named_parameters():
            if name.startswith("bias"):
                nn.init.zeros_(values)
            elif name == "weight_hh":
                nn.init.orthogonal_(values)
            elif kaiming:
                nn.init.kaiming_normal_(values, mode="fan_out", nonlinearity="relu")
            else:
                nn.init.xavier_uniform_(values)


def load_with_other_slots(module: nn.Module, weights: Mapping[str, Tensor]) -> list[str]:
    """Loads the weights of a model that differs from `module` only in its number of slots.

    Of a tensor with a row for each slot, the rows that both models have are copied. Returns the
    parameters that are left with untrained rows.
    """
    state = module.state_dict()
    parameters = dict(module.named_parameters())
    untrained = []
    for key in state.keys() & weights.keys():
        target = state[key]
        given = weights[key]
        if not isinstance(target, Tensor) or target.shape == given.shape:
            state[key] = given
            continue
        shared = tuple(slice(min(sizes)) for sizes in zip(target.shape, given.shape, strict=True))
        target[shared] = given[shared]
        if target.numel() > given.numel() and key in parameters:
            untrained.append(key)
    module.load_state_dict(state)
    return sorted(untrained)
