"""Builds MVBA from its stages, and checks that a stage of the user's has the form that is due."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from datamodules.utils.errors import first_line
from mvba.models.mvba import MVBA
from mvba.models.mvba_recipe import Recipe, can_be_guided, can_carry, choose_stages
from mvba.models.options import VARIANTS, ModelOptions
from mvba.nn.enhancement import Alpha
from mvba.nn.frozen import FrozenBackbone
from mvba.nn.weights import draw_xavier, seeded
from mvba.nn.where import WhereReadout
from mvba.plugins import ComponentSpec, ContractError
from mvba.postprocess.refinement import Refinement
from probing.device import evaluating


class Form(NamedTuple):
    """What a stage gets and gives."""

    attribute: str  # of MVBA, and so the start of the names of its weights
    sizes: str  # what the constructor gets
    inputs: str  # what `forward` gets
    outputs: dict[str, str]  # the axes of each result; `x` stands for those of the first input

    def __str__(self) -> str:
        results = [f"{name} {' x '.join(axes.split())}" for name, axes in self.outputs.items()]
        returns = ", ".join(result.strip() for result in results)
        return f"__init__({self.sizes}) and forward({self.inputs}) -> {returns}"


_BINDING_SIZES = "feature_dim, slot_dim"
_BINDING_INPUTS = "features, slots, maps, enhance"
FORMS = {
    "encoder": Form("encoder", "channels, side", "inputs", {"features": "B F h w"}),
    "attention": Form(
        "slot_attention",
        "feature_dim, slot_dim, slots",
        "features",
        {"slots": "B K D", "maps": "B K h w"},
    ),
    "enhancement": Form("enhancements", "", "x, alpha", {"a tensor shaped like": "x"}),
    "where": Form("where", _BINDING_SIZES, _BINDING_INPUTS, {"maps": "B K h w"}),
    "what": Form("what", _BINDING_SIZES, _BINDING_INPUTS, {"slots": "B K D"}),
    "decoder": Form(
        "decoder",
        "slot_dim, channels, side",
        "slots, maps",
        {"values": "B K C H W", "logits": "B K H W"},
    ),
    "loss": Form("loss", "", "rendering", {"a scalar": ""}),
}


class Stage(NamedTuple):
    module: nn.Module
    spec: ComponentSpec
    form: Form


def assemble(
    image_size: int,
    backbone: FrozenBackbone | None,
    options: ModelOptions,
    recipe: Recipe,
    refinement: Refinement,
    seed: int,
    home: str | None,
    frames: int,
) -> MVBA:
    """Each stage draws from its own stream, so it starts alike in every variant that has it."""
    variant = VARIANTS[options.variant]
    as_released = recipe.first_weights == "release"
    specs = {
        name: ComponentSpec(f"model.{name}", str(own.class_path), nn.Module, own.init_args, home)
        for name, own in choose_stages(options, recipe).items()
    }
    custom_stages: list[Stage] = []

    def build(name: str, stream: str, **sizes: int) -> nn.Module:
        with seeded(seed, stream):
            module: nn.Module = specs[name].build(str(FORMS[name]), **sizes)
            if name in options.custom_stages():
                custom_stages.append(Stage(module, specs[name], FORMS[name]))
            elif as_released:
                draw_xavier(module, kaiming=name == "encoder")
        return module

    def build_alpha(stream: str) -> nn.Module:
        with seeded(seed, f"{stream} alpha"):
            alpha = Alpha(options.slot_dim, recipe.alpha_min, recipe.mlps == "release")
            if as_released:
                draw_xavier(alpha)
                alpha.set_start()
        return alpha.requires_grad_(recipe.alpha is None)

    def build_readout(**sizes: int) -> nn.Module:
        with seeded(seed, "readout"):
            readout = WhereReadout(**sizes)
            if as_released:
                draw_xavier(readout)
        return readout

    channels = backbone.channels if backbone else 3
    side = backbone.grid_size if backbone else image_size
    batch = 3 if options.slots == 2 else 2  # or the two axes could be swapped unseen
    axes = {"B": batch, "K": options.slots, "D": options.slot_dim}
    axes |= {"C": channels, "H": side, "W": side}

    encoder = build("encoder", "encoder", channels=channels, side=side)
    with _trial(encoder, custom_stages, axes, seed) as inputs:
        _, feature_dim, axes["h"], axes["w"] = encoder(inputs).shape
    sizes = {"feature_dim": feature_dim, "slot_dim": options.slot_dim}
    model = MVBA(
        image_size,
        options.slots,
        options.slot_dim,
        backbone,
        recipe,
        encoder=encoder,
        slot_attention=build("attention", "slot_attention", slots=options.slots, **sizes),
        alphas={name: build_alpha(name) for name in variant.streams if variant.learned_alpha},
        enhancements={n: build("enhancement", f"{n} enhancement") for n in variant.streams},
        where=build("where", "where", **sizes) if variant.where else None,
        what=build("what", "what", **sizes) if variant.what else None,
        readout=build_readout(**sizes) if variant.streams == ["where"] else None,
        decoder=build(
            "decoder", "decoder", slot_dim=options.slot_dim, channels=channels, side=side
        ),
        loss=build("loss", "loss") if "loss" in specs else None,
    )
    model.refinement = refinement
    model.is_guided = bool(recipe.guide_weight) and can_be_guided(options, recipe)
    model.custom_components = {stage.form.attribute: stage.spec for stage in custom_stages}
    if custom_stages:
        with _trial(model, custom_stages, axes, seed) as inputs:
            model.training_losses(inputs, ramp=torch.ones(()))
    if recipe.carry and can_carry(options, recipe):
        model.carries_slots = True
        model.clip_frames = frames
    return model


@contextmanager
def _trial(
    model: nn.Module, stages: list[Stage], axes: Mapping[str, int], seed: int
) -> Iterator[Tensor]:
    """Yields random inputs, and checks what the user's `stages` return for them.

    An exception is put down to the stage that was running.
    """
    running: list[Stage] = []

    def enter(stage: Stage, *_: Any) -> None:
        running.append(stage)

    def leave(_module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        stage = running.pop()
        if problem := _departure(stage.form, axes, inputs, output):
            raise stage.spec.error(problem, str(stage.form))

    with torch.no_grad(), evaluating(model), seeded(seed, "trial"), ExitStack() as hooks:
        for stage in stages:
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
