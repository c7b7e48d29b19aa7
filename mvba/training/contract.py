"""A thorough test that users can run on a model or a stage of their own."""

from collections.abc import Mapping
from typing import Any

from mvba.building.build import build_predictor
from mvba.building.checks import check_model
from mvba.callbacks.custom import build_callbacks
from mvba.config.architectures import takes
from mvba.config.reading import checked
from mvba.config.resolving import resolve


def check_contract(settings: Mapping[str, Any] | None = None, config: str = "fast") -> None:
    """Builds the model that `settings` describe on top of `config`, and tests it.

        check_contract({"model.architecture": "mine.py:Net"})

    It raises an AssertionError that says what is wrong, unless all of these hold:

    - The shapes are right, and masks sum to 1.
    - α is in its range, and is 1 in a fixed variant.
    - Evaluation repeats, and does not mix the images of a batch.
    - Every parameter gets a gradient.
    - Outputs and gradients are finite, also on a blank image and in bf16.

    Args:
        settings: Config keys that describe the model.
        config: The shipped config or YAML file that they are laid over.
    """
    given = checked(settings or {})
    resolved = resolve(given, config)
    takes_any_size = takes(resolved.model, "variant") and not resolved.model.backbone
    if takes_any_size and "data.image_size" not in given:
        resolved.data.image_size = 32  # for speed
    model = build_predictor(resolved)
    build_callbacks(resolved.trainer.callbacks)
    check_model(model)
