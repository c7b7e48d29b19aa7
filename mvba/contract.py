"""What every variant must satisfy, as a check that users can run on a stage of their own."""

from collections.abc import Mapping
from typing import Any

import torch

from mvba.callbacks.own import build_callbacks
from mvba.checkpoint import build_model
from mvba.config.reading import checked
from mvba.config.resolving import resolve
from mvba.model.network import MVBA
from mvba.model.objective import objective
from mvba.model.outputs import Decomposition


def check_contract(settings: Mapping[str, Any] | None = None, config: str = "fast") -> None:
    """Build the model that `settings` describe on top of `config`, and test it.

        check_contract({"model.enhancement": "my_idea.Gain"})

    Raises AssertionError, saying what is wrong, unless: shapes are right; masks and WHERE maps
    sum to 1; α is in its range, and 1 in a fixed variant; evaluation is deterministic and does not
    mix the images of a batch; every parameter gets a gradient; and outputs and gradients are
    finite, on a blank image and in bf16 too.
    """
    given = checked(settings or {})
    full = resolve(given, config)
    if "data.image_size" not in given and not full.model.backbone:
        full.data.image_size = 32  # for speed
    model, side = build_model(full), full.data.image_size
    build_callbacks(full.trainer.callbacks)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        images = torch.rand(3, 3, side, side)
        _check_outputs(model, images)
        for name, batch in {"noise": images, "a blank image": torch.full_like(images, 0.5)}.items():
            for bf16 in (False, True):
                _check_training(model, batch, bf16, f"on {name}{' in bf16' * bf16}")


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def _check_outputs(model: MVBA, images: torch.Tensor) -> None:
    out: Decomposition = model.decompose(images)
    count, side, grid = model.options.slots, model.image_size, model.grid
    shapes = {
        "attention": (3, count, *grid),
        "masks": (3, count, side, side),
        "slots": (3, count, model.options.slot_dim),
    }
    if not model.backbone:
        shapes |= {"reconstruction": (3, 3, side, side)}
    if model.switches.where:
        shapes |= {"where": (3, count, *grid), "alpha_where": (3, count)}
    if model.switches.what:
        shapes |= {"alpha_what": (3, count)}
    low = high = model.recipe.alpha or 1.0
    if model.switches.learned_alpha and model.recipe.alpha is None:
        low, high = model.recipe.alpha_min, 3.0
    for name, shape in shapes.items():
        part = getattr(out, name)
        _expect(part.shape == shape, f"{name} has shape {tuple(part.shape)}, not {shape}")
        _expect(part.isfinite().all(), f"{name} is not finite")
        if name in ("masks", "where"):
            total = part.sum(1)
            _expect(part.min() >= 0 and (total - 1).abs().max() < 1e-4, f"{name}: no sum to 1")
        if name.startswith("alpha"):
            _expect(((low <= part) & (part <= high)).all(), f"{name} leaves [{low:g}, {high:g}]")
    _expect(torch.equal(out.masks, model.decompose(images).masks), "evaluation is random")
    other = model.decompose(torch.cat([images[:1], 1 - images[1:]]))
    _expect(
        torch.allclose(out.slots[0], other.slots[0], rtol=1e-4, atol=1e-5),
        "an image's slots depend on the other images of its batch",
    )


def _check_training(model: MVBA, images: torch.Tensor, bf16: bool, case: str) -> None:
    model.zero_grad()
    jitter = torch.rand(len(images), model.recipe.pixels) if model.recipe.pixels else None
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        inputs, lessons = model.with_lessons(images)
        loss = objective(model, inputs, jitter, 1.0, lessons)["loss"]
    _expect(loss.isfinite(), f"the loss is not finite {case}")
    loss.backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            gradient = parameter.grad if parameter.grad is not None else torch.zeros(())
            _expect(gradient.isfinite().all(), f"the gradient of {name} is not finite {case}")
            _expect(case != "on noise" or gradient.any(), f"{name} gets no gradient")
