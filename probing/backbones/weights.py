"""Fine-tuned weights: read without running any code in the file, and loaded strictly."""

import argparse
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PosixPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from lightning.fabric.utilities.data import AttributeDict
from torch import Tensor, nn

from datamodules.utils.errors import InputError, first_line, require

State = dict[str, Tensor]
# Plain containers and numbers that training scripts save beside their weights.
_HARMLESS: list[Any] = [argparse.Namespace, SimpleNamespace, AttributeDict, PosixPath, defaultdict]
_HARMLESS += [np.float64(0).__reduce__()[0], np.dtype, *(type(np.dtype(t)) for t in "fdil")]
_HEAD = re.compile(r"(\w*head\w*|fc|classifier|decoder\w*|mask_token|projector|predictor)(\.|$)")


class Weights:
    """A state dict, or a training script's checkpoint. `key` chooses among the models in it."""

    def __init__(self, path: Path, key: str | None = None) -> None:
        require(path.is_file(), f"weights: {path} is not a file")
        self.path = path
        self.key = key
        self.notes = list[str]()
        try:
            if path.suffix.lower() == ".safetensors":
                content = safetensors.torch.load_file(path)
            else:
                with torch.serialization.safe_globals(_HARMLESS):
                    content = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # damage shows as many kinds of error
            raise InputError(
                f"{path}: damaged, or more than weights and settings ({first_line(error)}); save "
                "the state dict alone, with torch.save or as safetensors"
            ) from error
        self._tensors = {_uncompiled(key): tensor for key, tensor in _flat(content)}
        require(self._tensors, f"{path}: not a state dict")

    def __str__(self) -> str:
        return str(self.path)

    def state(self, wanted: Collection[str]) -> State:
        """Returns the weights under the keys `wanted`, whichever parts were or are compiled."""
        key_of = {_uncompiled(key): key for key in wanted}
        return {key_of.get(key, key): x for key, x in self._part(set(key_of)).items()}

    def _part(self, known: set[str]) -> State:
        """Returns the part whose keys are those `known`, less what comes before each of them."""
        hits = Counter[str]()
        for key in self._tensors:
            starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
            hits.update(key[:index] for index in starts if key[index:] in known)
        prefixes = [p for p, count in hits.items() if count >= 0.9 * max(hits.values())] or [""]
        choices = ", ".join(prefix.strip(".") or "the top level" for prefix in prefixes)
        if self.key is not None:
            named = [p for p in prefixes if f".{self.key.strip('.')}." in f".{p}"]
            named = named or [
                p for p in prefixes if self.key.lower() in re.split(r"[._]", p.lower())
            ]
            require(named, f"weights_key: {self} has no {self.key!r}; it has {choices}")
            prefixes = [p for p in named if p.strip(".") == self.key.strip(".")] or named
        states = {prefix: self._below(prefix, prefixes) for prefix in prefixes}
        first = states[prefixes[0]]
        if not all(_is_same(first, other, known) for other in states.values()):
            usual = [p for p in prefixes if re.match(r"(state_dict|model)\.", p)]
            require(
                len(usual) == 1 and self.key is None,
                f"{self}: holds several models ({choices}); choose one with weights_key",
            )
            prefixes = usual
        if prefixes[0]:
            self.notes = [
                f"The weights are {prefixes[0].strip('.')} of {self}, which has {choices}."
            ]
        return states[prefixes[0]]

    def _below(self, prefix: str, others: list[str]) -> State:
        inner = tuple(other for other in others if other != prefix and other.startswith(prefix))
        return {
            key.removeprefix(prefix): value
            for key, value in self._tensors.items()
            if key.startswith(prefix) and not key.startswith(inner)
        }


def _uncompiled(key: str) -> str:
    return key.replace("_orig_mod.", "")


def _flat(content: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in (
        content.items() if isinstance(content, dict) and prefix.count(".") < 8 else ()
    ):
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif "optim" not in str(key):
            yield from _flat(value, f"{prefix}{key}.")


def _is_same(a: State, b: State, keys: set[str]) -> bool:
    return all(key in b and torch.equal(a[key], b[key]) for key in keys & a.keys())


def refuse_misfits(source: object, **problems: Collection[object]) -> None:
    """Raises if weights do not fit a model.

    Each argument lists the keys that have one kind of problem, such as `missing`.
    """
    phrases = [
        f"{len(keys)} {kind}, such as {min(map(str, keys))}"
        for kind, keys in problems.items()
        if keys
    ]
    require(not phrases, f"{source}: the weights do not fit the model ({'; '.join(phrases)})")


def require_fit(source: object, wanted: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Refuses weights whose names or shapes are not those of the state dict `wanted`."""
    tensors = [key for key in wanted.keys() & given.keys() if isinstance(wanted[key], Tensor)]
    refuse_misfits(
        source,
        missing=wanted.keys() - given.keys(),
        unexpected=given.keys() - wanted.keys(),
        misshapen=[key for key in tensors if wanted[key].shape != given[key].shape],
    )


def is_head(key: str) -> bool:
    """Returns whether a key belongs to a head that the model was trained with, and that no probe
    reads.
    """
    return bool(_HEAD.match(key))


def load_strictly(module: nn.Module, state: State, source: object) -> None:
    """Loads weights into a module. Only a training head may be left over."""
    wanted = module.state_dict()
    state = {key: value for key, value in state.items() if key in wanted or not is_head(key)}
    require_fit(source, wanted, state)
    module.load_state_dict(state)
