"""The form of each of the seven stages, and one message for a class that departs from it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from datamodules.support.errors import InputError, first_line
from mvba.model.options import Stage
from mvba.plugins import code_digest, find_class, typed_arguments


class Form(NamedTuple):
    sizes: str  # what the constructor gets
    inputs: str  # what `forward` gets
    outputs: dict[str, str]  # each result's axes; `x` stands for those of the first input


_BINDING = "feature_dim, slot_dim", "features, slots, maps, enhance"
FORMS = {
    "encoder": Form("channels, side", "inputs", {"features": "B F h w"}),
    "attention": Form(
        "feature_dim, slot_dim, slots", "features", {"slots": "B K D", "maps": "B K h w"}
    ),
    "enhancement": Form("", "x, alpha", {"a tensor shaped like": "x"}),
    "where": Form(*_BINDING, {"maps": "B K h w"}),
    "what": Form(*_BINDING, {"slots": "B K D"}),
    "decoder": Form(
        "slot_dim, channels, side", "slots, maps", {"values": "B K C H W", "logits": "B K H W"}
    ),
    "loss": Form("", "rendering", {"a scalar": ""}),
}


def place_of(stage: str) -> str:
    """The model's attribute that holds this stage, and so the start of its weights' names."""
    return {"attention": "slot_attention", "enhancement": "enhancements"}.get(stage, stage)


class StageError(InputError, AssertionError):
    """Bad input to a run, and a broken contract to `check_contract`."""


@dataclass
class Maker:
    """Builds one stage, the user's or ours."""

    name: str
    stage: Stage
    home: str | None

    def __post_init__(self) -> None:
        self.title = f"model.{self.name}: {self.stage.class_path}"
        self.kind = find_class(self.title, str(self.stage.class_path), nn.Module, self.home)
        self.digest = code_digest(self.kind)

    def build(self, **sizes: int) -> nn.Module:
        arguments = typed_arguments(self.title, self.kind, self.stage.init_args)
        try:
            return self.kind(**sizes, **arguments)
        except Exception as error:  # the user's constructor may raise anything
            raise self.error(f"cannot be built ({first_line(error)})") from error

    def error(self, problem: str) -> StageError:
        form = FORMS[self.name]
        results = (f"{name} {' x '.join(axes.split())}" for name, axes in form.outputs.items())
        return StageError(
            f"{self.title} {problem}; expected __init__({form.sizes}) and "
            f"forward({form.inputs}) -> {', '.join(map(str.strip, results))}"
        )

    def check(self, sizes: Mapping[str, int], inputs: tuple[Any, ...], output: Any) -> None:
        """An axis that `sizes` lacks may have any length."""
        form = FORMS[self.name].outputs
        parts = output if len(form) > 1 and isinstance(output, tuple | list) else [output]
        if len(parts) != len(form) or not all(isinstance(part, Tensor) for part in parts):
            raise self.error(f"returns {', '.join(type(part).__name__ for part in parts)}")
        for (name, axes), part in zip(form.items(), parts, strict=True):
            wanted = inputs[0].shape if axes == "x" else [sizes.get(a, a) for a in axes.split()]
            if part.ndim != len(wanted) or any(
                isinstance(length, int) and length != found
                for length, found in zip(wanted, part.shape, strict=True)
            ):
                found, right = (", ".join(map(str, shape)) for shape in (part.shape, wanted))
                raise self.error(f"returns shape ({found}) where ({right}) is due")
            if not part.is_floating_point():
                raise self.error(f"returns {part.dtype} values, not floats")
            if name == "maps" and (part < 0).any():
                raise self.error("returns maps with negative values, where weights are due")


@contextmanager
def on_trial(stages: Mapping[nn.Module, Maker], sizes: Mapping[str, int]) -> Iterator[None]:
    """Inside, what these modules return is checked, and what they raise is put down to them."""
    running: list[Maker] = []

    def leave(_module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        running.pop().check(sizes, inputs, output)

    with ExitStack() as hooks:
        for module, maker in stages.items():
            enter: Callable[..., None] = partial(lambda maker, *_: running.append(maker), maker)
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
        try:
            yield
        except Exception as error:
            if isinstance(error, StageError) or not running:
                raise
            raise running[-1].error(f"fails on a trial batch ({first_line(error)})") from error
