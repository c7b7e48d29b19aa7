"""Builds the stages of MVBA's three models. The config may put another class in any one's place.

A class of the user's gets a trial batch, so that a wrong form is refused before training.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from datamodules.utils.errors import first_line
from datamodules.utils.plugins import ComponentSpec, ContractError
from mvba.models.options import OUR_STAGES, ClassOptions
from mvba.nn.weights import seeded
from probing.device import evaluating


class Form(NamedTuple):
    """What a stage gets and gives."""

    attribute: str  # of the model, and so the start of the names of its weights
    sizes: tuple[str, ...]  # what the constructor gets
    inputs: str  # what `forward` gets
    outputs: dict[str, str]  # the axes of each result; `x` stands for those of the first input

    def __str__(self) -> str:
        results = [f"{name} {' x '.join(axes.split())}" for name, axes in self.outputs.items()]
        returns = ", ".join(result.strip() for result in results)
        return f"__init__({', '.join(self.sizes)}) and forward({self.inputs}) -> {returns}"


_BINDING_SIZES = ("feature_dim", "slot_dim")
_BINDING_INPUTS = "features, slots, maps, enhance"
FORMS = {
    "encoder": Form("encoder", ("channels", "side"), "inputs", {"features": "B F h w"}),
    "attention": Form(
        "slot_attention",
        ("feature_dim", "slot_dim", "slots"),
        "features",
        {"slots": "B K D", "maps": "B K h w"},
    ),
    "exponent": Form("alphas", ("slot_dim",), "slots", {"α": "B K"}),
    "enhancement": Form("enhancements", (), "x, alpha", {"a tensor shaped like": "x"}),
    "where": Form("where", _BINDING_SIZES, _BINDING_INPUTS, {"maps": "B K h w"}),
    "what": Form("what", _BINDING_SIZES, _BINDING_INPUTS, {"slots": "B K D"}),
    "decoder": Form(
        "decoder",
        ("slot_dim", "channels", "side"),
        "slots, maps",
        {"values": "B K C H W", "logits": "B K H W"},
    ),
    "loss": Form("loss_term", (), "rendering", {"a scalar": ""}),
}


class CustomStage(NamedTuple):
    module: nn.Module
    spec: ComponentSpec
    form: Form


@dataclass
class Stages:
    """Builds one model's stages.

    Each draws its first weights from a stream of its own, so that it starts alike in every variant
    that has it.

    Args:
        chosen: The config's `model.encoder`, `model.attention` and so on, by name.
        home: A further folder in which to look for the user's classes.
    """

    seed: int = 0
    chosen: Mapping[str, ClassOptions] = field(default_factory=dict)
    home: str | None = None
    custom: list[CustomStage] = field(default_factory=list)

    def build(self, name: str, usual: type, stream: str = "", /, **arguments: Any) -> nn.Module:
        """Builds the class that the config names, or else the `usual` one.

        One of our classes gets those `arguments` that it takes. The user's gets only the sizes.
        """
        form = FORMS[name]
        chosen = self.chosen.get(name, ClassOptions())
        class_path = chosen.class_path or f"{usual.__module__}:{usual.__name__}"
        class_path = OUR_STAGES.get(name, {}).get(class_path, class_path)
        spec = ComponentSpec(f"model.{name}", class_path, nn.Module, chosen.init_args, self.home)

        taken = form.sizes if chosen.is_custom else inspect.signature(spec.kind).parameters
        given = {key: value for key, value in arguments.items() if key in taken}
        if not chosen.is_custom:  # the config's arguments win
            given = {key: value for key, value in given.items() if key not in chosen.init_args}
        with seeded(self.seed, stream or form.attribute):
            module: nn.Module = spec.build(str(form), **given)

        if chosen.is_custom:
            self.custom.append(CustomStage(module, spec, form))
        return module

    @contextmanager
    def trial(self, module: nn.Module, axes: Mapping[str, int]) -> Iterator[Tensor]:
        """Yields random inputs, and checks what the user's stages return for them.

        An exception is put down to the stage that was running.
        """
        running: list[CustomStage] = []

        def enter(stage: CustomStage, *_: Any) -> None:
            running.append(stage)

        def leave(_module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            stage = running.pop()
            if problem := _departure(stage.form, axes, inputs, output):
                raise stage.spec.error(problem, str(stage.form))

        with torch.no_grad(), evaluating(module), seeded(self.seed, "trial"), ExitStack() as hooks:
            for stage in self.custom:
                hooks.enter_context(stage.module.register_forward_pre_hook(partial(enter, stage)))
                hooks.enter_context(stage.module.register_forward_hook(leave))
            try:
                yield torch.randn([axes[name] for name in "BCHW"])
            except Exception as error:
                if isinstance(error, ContractError) or not running:
                    raise
                problem = f"fails on a trial batch ({first_line(error)})"
                raise running[-1].spec.error(problem, str(running[-1].form)) from error


def _departure(
    form: Form, axes: Mapping[str, int], inputs: tuple[Any, ...], output: Any
) -> str | None:
    """Says how an output departs from its form. An axis that `axes` lacks may have any length."""
    has_several = len(form.outputs) > 1 and isinstance(output, tuple | list)
    parts = output if has_several else [output]
    if len(parts) != len(form.outputs) or not all(isinstance(part, Tensor) for part in parts):
        return f"returns {', '.join(type(part).__name__ for part in parts)}"

    for (name, letters), part in zip(form.outputs.items(), parts, strict=True):
        due = inputs[0].shape if letters == "x" else [axes.get(a, a) for a in letters.split()]
        lengths = zip(due, part.shape, strict=False)
        if part.ndim != len(due) or any(isinstance(a, int) and a != b for a, b in lengths):
            return f"returns shape ({_listed(part.shape)}) where ({_listed(due)}) is due"
        if not part.is_floating_point():
            return f"returns {part.dtype} values, not floats"
        if name == "maps" and (part < 0).any():
            return "returns maps with negative values, where weights are due"
    return None


def _listed(shape: Any) -> str:
    return ", ".join(map(str, shape))
