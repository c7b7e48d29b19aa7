"""The `postprocess` section of the config. It is free of torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from datamodules.utils.errors import require

NAMES = ("none", "colours", "edges")
ABOUT_NAMES = "Refines any model's masks: none, colours or edges. A new run has none."

RELINKING = "relinking"
COLOUR_NOISE = 0.05
SMOOTHING_ROUNDS = 4


@dataclass(frozen=True)
class PostprocessOptions:
    """What is done to a model's masks outside training. A value of 0 leaves that step out.

    Args:
        restarts: Times that a slot restarts at the pixel with the largest reconstruction error.
        colour_noise: Gives each pixel to the slot whose colour fits it, by Bayes' rule. This is
            the least spread of a slot's colours.
        smoothing: Rounds of smoothing the masks along the image's edges.
        smoothing_size: The side, in pixels, at which the masks are smoothed.
        relink: In a video, also pass the slots of a model that follows objects by itself through
            the `memory` linker.
    """

    restarts: int = 0
    colour_noise: float = 0.0
    smoothing: int = 0
    smoothing_size: int = 56
    relink: bool = False

    def __post_init__(self) -> None:
        for name in ("restarts", "colour_noise", "smoothing"):
            require(0 <= getattr(self, name) <= 1000, f"postprocess.{name} must be from 0 to 1000")
        require(
            8 <= self.smoothing_size <= 1024, "postprocess.smoothing_size must be from 8 to 1024"
        )

    @property
    def fits_masks(self) -> bool:
        """Whether the masks are fitted to the image's pixels."""
        return bool(self.colour_noise or self.smoothing)

    def steps(self, is_video: bool) -> list[str]:
        """Names each step that is taken. Two evaluations with the same list are comparable."""
        steps = []
        if self.restarts:
            steps.append(f"restarts ({self.restarts})")
        if self.colour_noise:
            steps.append(f"colours (noise {self.colour_noise:g})")
        if self.smoothing:
            steps.append(f"edges ({self.smoothing} rounds at {self.smoothing_size} pixels)")
        if self.relink and is_video:
            steps.append(RELINKING)
        return steps


def named(name: str, before: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that `--postprocess NAME` sets.

    A step that is on already keeps its strength.
    """
    settings: dict[str, Any] = {"postprocess.colour_noise": 0.0, "postprocess.smoothing": 0}
    if name == "none":
        return settings | {"postprocess.restarts": 0, "postprocess.relink": False}

    if name == "colours":
        key, usual = "postprocess.colour_noise", COLOUR_NOISE
    else:
        key, usual = "postprocess.smoothing", SMOOTHING_ROUNDS
    return settings | {key: before.get(key) or usual}


def in_words(steps: list[str]) -> str:
    """Lists the post-processing steps for a report, or says "none"."""
    return ", ".join(steps) or "none"
