"""The thorough test of a model that `mvba.check_contract` runs."""

import torch
from torch import Tensor

from mvba.nn.binding import Exponents
from mvba.nn.weights import seeded
from mvba.predictor import Predictor

_LATE_STEP = 10**6  # by which every term of a loss has its full weight


def check_model(model: Predictor) -> None:
    """Raises an AssertionError that says what is wrong, if anything is."""
    with seeded(0, "check"):
        noise = torch.rand(3 * model.clip_frames, 3, model.image_size, model.image_size)
        _check_outputs(model, noise)
        if isinstance(getattr(model, "alphas", None), Exponents):
            _check_binding(model, noise)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            return
        model.check_trainable()
        blank = torch.full_like(noise, 0.5)
        _check_training(model, noise, "on noise", needs_gradients=True)
        _check_training(model, noise, "on noise in bf16", bf16=True)
        _check_training(model, blank, "on a blank image")
        _check_training(model, blank, "on a blank image in bf16", bf16=True)


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def _check_outputs(model: Predictor, images: Tensor) -> None:
    out = model.decompose(images)
    for name, part in (vars(out) | out.slot_values | out.further_masks).items():
        _expect(not isinstance(part, Tensor) or part.isfinite().all(), f"{name} is not finite")
    for name, maps in (("masks", out.masks), ("where", out.where)):
        if maps is not None:
            sums_to_one = maps.min() >= 0 and (maps.sum(1) - 1).abs().max() < 1e-4
            _expect(sums_to_one, f"{name}: no sum to 1")
    _expect(torch.equal(out.masks, model.decompose(images).masks), "evaluation is random")

    beside_others = model.decompose(torch.cat([images[:1], 1 - images[1:]]))
    name = next(name for name in ("slots", "labels", "masks") if getattr(out, name) is not None)
    before = getattr(out, name)[0]
    after = getattr(beside_others, name)[0]
    _expect(
        torch.allclose(before, after, rtol=1e-4, atol=1e-5),
        f"an image's {name} depend on the other images of its batch",
    )


def _check_binding(model: Predictor, images: Tensor) -> None:
    """Raises unless α stays in its range, and is constant in a fixed variant."""
    out = model.decompose(images)
    for stream in model.enhancements:
        fixed = model.alphas.fixed.get(stream)
        low, high = model.alphas.limits if fixed is None else (fixed, fixed)
        alpha = out.slot_values[f"alpha_{stream}"]
        is_inside = ((low <= alpha) & (alpha <= high)).all()
        _expect(is_inside, f"alpha_{stream} leaves [{low:g}, {high:g}]")


def _check_training(
    model: Predictor, images: Tensor, case: str, bf16: bool = False, needs_gradients: bool = False
) -> None:
    model.zero_grad()
    inputs = model.inputs_for(images)
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        loss = model.loss(inputs, torch.tensor(_LATE_STEP))["loss"]
    _expect(loss.isfinite(), f"the loss is not finite {case}")
    loss.backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            gradient = torch.zeros(()) if parameter.grad is None else parameter.grad
            _expect(gradient.isfinite().all(), f"the gradient of {name} is not finite {case}")
            _expect(not needs_gradients or gradient.any(), f"{name} gets no gradient")
