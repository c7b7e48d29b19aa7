"""The `study` section of a config: the arms, and the analysis that is named beforehand."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from datamodules.utils.errors import require
from mvba.config.options import Config
from mvba.metrics import HIGHER_IS_BETTER, LOWER_IS_BETTER, RAW, is_of_further_masks
from mvba.study.ablation import VARIANTS, usual_contrasts

MAX_CELLS = 10_000
PRIMARY_METRICS = ("video_fg_ari", "paper_mse", "feature_mse", "mse", "fg_ari")


@dataclass
class StudyOptions:
    """Arms x seeds, and what to conclude from them.

    Args:
        arms: Names of variants, or a mapping from any name to that arm's overrides.
        axes: A mapping from config keys to lists of values; each arm runs at each combination.
        search: A mapping from config keys to lists of values. Each arm tries every combination, and
            only its best one on the validation set is scored on the test set.
        seeds: How many seeds, counted up from `seed`.
        metric: The primary metric; null for the first of video_fg_ari, paper_mse, feature_mse and
            fg_ari that all arms have.
        contrasts: The planned comparisons, each as a:b; null for those of the MVBA paper, or
            without its arms, the first arm against each other.
        margin: A difference under this, in percent of a's mean, is too small to matter.
        table: The metrics of the table for a paper; null for the main ones.
        shifts: Also score each run under these shifts, or `all`, as `mvba evaluate --shifts` does.
    """

    arms: list[str] | dict[str, Any] = field(default_factory=lambda: list(VARIANTS))
    axes: dict[str, Any] = field(default_factory=dict)
    search: dict[str, Any] = field(default_factory=dict)
    seeds: int = 5
    metric: str | None = None
    contrasts: list[str] | None = None
    margin: float = 5.0
    table: list[str] | None = None
    shifts: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        require(self.arms, "study.arms cannot be empty")
        require(1 <= self.seeds <= MAX_CELLS, f"study.seeds must be from 1 to {MAX_CELLS:,}")
        require(0 < self.margin < float("inf"), "study.margin must be above 0")
        known = sorted(LOWER_IS_BETTER | HIGHER_IS_BETTER)
        listed = ", ".join(name for name in known if not name.startswith(RAW))
        named = [("metric", self.metric)] if self.metric else []
        for option, name in [*named, *(("table", name) for name in self.table or [])]:
            require(
                name in known or is_of_further_masks(name),
                f"study.{option}: {name!r} is not one of {listed}",
            )


@dataclass
class StudyConfig(Config):
    """Holds the config of `mvba study`."""

    __doc__ = Config.__doc__
    study: StudyOptions = field(default_factory=StudyOptions)


@dataclass
class Plan:
    """What was named before the scores were seen."""

    arms: list[str]
    contrasts: list[tuple[str, str]]
    metric: str | None = None
    margin: float = 5.0
    lower_is_better: Collection[str] = LOWER_IS_BETTER
    notes: list[str] = field(default_factory=list)
    table: list[str] | None = None


def planned_pairs(contrasts: list[str] | None, arms: list[str]) -> list[tuple[str, str]]:
    """Returns the two arms of each contrast that is named, or of the default contrasts."""
    if contrasts is None:
        return usual_contrasts(arms) or [(arms[0], other) for other in arms[1:]]
    pairs = []
    for text in contrasts:
        cuts = [
            (text[:index].strip(), text[index + 1 :].strip())
            for index, c in enumerate(text)
            if c == ":"
        ]
        matches = [(a, b) for a, b in cuts if a != b and {a, b} <= {*arms}]
        require(matches, f"contrasts: {text!r} is not a:b for two of {', '.join(arms)}")
        require(
            matches[0] not in pairs and matches[0][::-1] not in pairs,
            f"contrasts: {text!r} is listed twice",
        )
        pairs.append(matches[0])
    return pairs
