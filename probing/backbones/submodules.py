"""Records what a model's submodules return during one forward pass."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from datamodules.utils.errors import require

T = TypeVar("T")
_MOST_LISTED = 24


def main_tensor(output: Any) -> Any:
    """Returns a layer's features, where it returns them among other things."""
    if isinstance(output, tuple | list):
        return output[0] if output else None
    parts = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    for name in ("last_hidden_state", "slots", "features"):
        if isinstance(parts.get(name), Tensor):
            return parts[name]
    return output


def is_batch(output: object, inputs: Tensor) -> bool:
    """Says whether `output` is a tensor with features for each of the inputs."""
    return isinstance(output, Tensor) and output.ndim > 1 and len(output) == len(inputs)


def record(
    parts: Mapping[str, nn.Module],
    forward: Callable[[Tensor], T],
    inputs: Tensor,
    required: Iterable[str] = (),
) -> tuple[dict[str, Tensor], T]:
    """Returns the outputs of `parts` in the order of their calls, and what `forward` returns.

    A part that gives no batch of features is left out, or refused if it is `required`. Of a part
    that is called twice, the last call counts.
    """
    outputs: dict[str, Tensor] = {}

    def keep(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        tensor = main_tensor(output)
        if is_batch(tensor, inputs):
            outputs.pop(name, None)
            outputs[name] = tensor.clone()  # the next layer may work in place
        else:
            require(
                name not in required,
                f"layers: the output of {name!r} is not a tensor with the batch on its first axis",
            )

    with ExitStack() as hooks:
        for name, part in parts.items():
            hooks.enter_context(part.register_forward_hook(partial(keep, name)))
        returned = forward(inputs)
    return outputs, returned


def nameable(names: Iterable[str]) -> str:
    """Lists submodules for a message. Numbered ones that repeat are folded, as in blocks.N.mlp."""
    groups: dict[str, list[str]] = {}
    for name in names:
        folded = ".".join("N" if part.isdecimal() else part for part in name.split("."))
        groups.setdefault(folded, []).append(name)
    entries = [x for folded, own in groups.items() for x in ([folded] if len(own) > 3 else own)]
    shallowest = sorted(entries, key=lambda name: name.count("."))[:_MOST_LISTED]
    listed = ", ".join(name for name in entries if name in shallowest)
    return listed if len(entries) <= _MOST_LISTED else f"{listed} and others of named_modules()"
