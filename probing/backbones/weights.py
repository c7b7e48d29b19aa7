"""Fine-tuned weights: read without running any code in the file, and loaded strictly."""

from collections.abc import Collection
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from datamodules.support.errors import InputError, first_line, require

State = dict[str, Tensor]
_WRAPPERS = ("module.", "model.", "backbone.", "net.", "_orig_mod.")


def read_weights(path: Path) -> State:
    require(path.is_file(), f"weights: {path} is not a file")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # damage shows as many kinds of error
        raise InputError(f"{path}: damaged, or not a state dict ({first_line(error)})") from error
    for key in ("state_dict", "model"):
        if isinstance(state, dict) and isinstance(state.get(key), dict):
            state = state[key]
    require(
        isinstance(state, dict) and state and all(isinstance(v, Tensor) for v in state.values()),
        f"{path}: not a state dict",
    )
    return dict(state)


def unwrapped(state: State, wanted: Collection[str] = ()) -> State:
    """Without the prefixes that DDP, torch.compile or a LightningModule put before every key."""
    while set(state) != set(wanted):
        prefix = next((p for p in _WRAPPERS if all(key.startswith(p) for key in state)), None)
        if prefix is None:
            break
        state = {key.removeprefix(prefix): value for key, value in state.items()}
    return state


def require_fit(source: object, **problems: Collection[object]) -> None:
    found = [
        f"{len(keys)} {kind}, such as {min(map(str, keys))}"
        for kind, keys in problems.items()
        if keys
    ]
    require(not found, f"{source}: the weights do not fit the model ({'; '.join(found)})")


def load_strictly(module: nn.Module, state: State, source: object) -> None:
    own = module.state_dict()
    state = unwrapped(state, own)
    require_fit(
        source,
        missing=own.keys() - state.keys(),
        unexpected=state.keys() - own.keys(),
        misshapen=[key for key in own.keys() & state.keys() if own[key].shape != state[key].shape],
    )
    module.load_state_dict(state)
