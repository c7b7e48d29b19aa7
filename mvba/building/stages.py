"""Checks a user's stage on a trial batch, so that a wrong form is refused before training."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from datamodules.utils.errors import first_line
from datamodules.utils.plugins import ComponentSpec, ContractError
from mvba.config.model_options import STAGES
from mvba.nn.weights import seeded
from probing.device import evaluating


class Form(NamedTuple):
    """What a stage gets and gives. Each tensor is described by the letters of its axes."""

    name: str
    attribute: str  # of the model, and so the start of the names of its weights
    inputs: dict[str, str]
    outputs: dict[str, str]  # `x` stands for the axes of the first input

    def __str__(self) -> str:
        results = [f"{name} {' x '.join(axes.split())}" for name, axes in self.outputs.items()]
        returns = ", ".join(result.strip() for result in results)
        sizes = ", ".join(STAGES[self.name])
        return f"__init__({sizes}) and forward({', '.join(self.inputs)}) -> {returns}"


_SLOTS = {"slots": "B K D"}
_MAPS = {"maps": "B K h w"}
_FEATURES = {"features": "B F h w"}
_OF_A_STREAM = _FEATURES | _SLOTS | _MAPS | {"enhance": ""}
FORMS = {
    form.name: form
    for form in (
        Form("encoder", "encoder", {"inputs": "B C H W"}, _FEATURES),
        Form("attention", "slot_attention", _FEATURES, _SLOTS | _MAPS),
        Form("exponent", "alphas", _SLOTS, {"α": "B K"}),
        Form("enhancement", "enhancements", {"x": "", "alpha": ""}, {"a tensor shaped like": "x"}),
        Form("where", "where", _OF_A_STREAM, _MAPS),
        Form("what", "what", _OF_A_STREAM, _SLOTS),
        Form("decoder", "decoder", _SLOTS | _MAPS, {"values": "B K C H W", "logits": "B K H W"}),
        Form("loss", "loss_term", {"rendering": ""}, {"a scalar": ""}),
    )
}
_AXES_OF_SIZES = {"slots": "K", "slot_dim": "D", "channels": "C", "side": "HW"}


class UserStage:
    """Stands for a user's class as an argument of a model, and builds it with its `init_args`."""

    def __init__(self, spec: ComponentSpec, form: Form) -> None:
        self.spec = spec
        self.form = form
        self._hooks: ExitStack | None = None  # only during a trial
        self._is_running = False

    def __repr__(self) -> str:
        return repr(self.spec)

    def __call__(self, **sizes: int) -> nn.Module:
        module: nn.Module = self.spec.build(str(self.form), **sizes)
        if self._hooks is not None:
            axes = {axis: sizes[x] for x in sizes for axis in _AXES_OF_SIZES.get(x, "")}
            self._hooks.enter_context(module.register_forward_pre_hook(self._enter))
            self._hooks.enter_context(module.register_forward_hook(partial(self._leave, axes)))
        return module

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Checks what each module that is built meanwhile returns, and takes the blame for it."""
        with ExitStack() as self._hooks:
            try:
                yield
            except Exception as error:  # a user's code may raise anything
                if isinstance(error, ContractError) or not self._is_running:
                    raise
                problem = f"fails on a trial batch ({first_line(error)})"
                raise self.spec.error(problem, str(self.form)) from error
            finally:
                self._hooks = None

    def _enter(self, *_: Any) -> None:
        self._is_running = True

    def _leave(
        self, axes: Mapping[str, int], _module: nn.Module, inputs: tuple[Any, ...], output: Any
    ) -> None:
        self._is_running = False
        for letters, given in zip(self.form.inputs.values(), inputs, strict=False):
            if letters:
                axes = {**axes, **dict(zip(letters.split(), given.shape, strict=True))}
        if problem := _departure(self.form, axes, inputs, output):
            raise self.spec.error(problem, str(self.form))


@contextmanager
def on_trial(stages: Sequence[UserStage]) -> Iterator[None]:
    """Puts these stages on trial. The enhancement runs inside others, so it is blamed first."""
    with ExitStack() as stack:
        for stage in sorted(stages, key=lambda stage: stage.form.name == "enhancement"):
            stack.enter_context(stage.trial())
        yield


def run_trial_batch(model: Any) -> None:
    """Passes random images through every stage of a model."""
    clips = 3 if model.slot_count == 2 else 2  # or a swap of these two axes would pass
    with torch.no_grad(), evaluating(model), seeded(0, "trial"):
        images = torch.rand(clips * model.clip_frames, 3, model.image_size, model.image_size)
        inputs = model.embed(images) if model.backbone else images
        model(inputs)
        model.loss(inputs)


def _departure(
    form: Form, axes: Mapping[str, int], inputs: tuple[Any, ...], output: Any
) -> str | None:
    """Says how an output departs from its form. An axis that `axes` lacks may have any length."""
    has_several = len(form.outputs) > 1 and isinstance(output, tuple | list)
    parts = output if has_several else [output]
    if len(parts) != len(form.outputs) or not all(isinstance(part, Tensor) for part in parts):
        return f"returns {', '.join(type(part).__name__ for part in parts)}"

    for (name, letters), part in zip(form.outputs.items(), parts, strict=True):
        expected = inputs[0].shape if letters == "x" else [axes.get(a, a) for a in letters.split()]
        lengths = zip(expected, part.shape, strict=False)
        if part.ndim != len(expected) or any(isinstance(a, int) and a != b for a, b in lengths):
            return f"returns shape ({_listed(part.shape)}) where ({_listed(expected)}) is expected"
        if not part.is_floating_point():
            return f"returns {part.dtype} values, not floats"
        if name == "maps" and (part < 0).any():
            return "returns maps with negative values, where weights are expected"
    return None


def _listed(shape: Any) -> str:
    return ", ".join(map(str, shape))
