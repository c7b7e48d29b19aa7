"""Puts the arms of a comparison under the same post-processing: none, or one for all."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd

from datamodules.utils.errors import InputError
from mvba.config.options import config_from
from mvba.metrics import RAW
from mvba.postprocess.options import RELINKING, in_words
from mvba.study.scores import RunScores


@dataclass
class SharedPostprocessing:
    """What was done to every arm's masks before they were scored."""

    steps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_known: bool = True  # a CSV file from elsewhere does not say

    def sentence(self) -> str:
        unknown = "" if self.is_known else ", as far as the inputs say"
        return f"Post-processing, for every arm: {in_words(self.steps)}{unknown}."


def steps_of(scores: RunScores) -> list[str]:
    """Returns the post-processing that an evaluation had."""
    if not scores.meta:
        return []
    options = config_from(scores.meta["config"]).postprocess
    return options.steps(is_video=_follows_objects(scores))


def _follows_objects(scores: RunScores) -> bool:
    return scores.meta.get("tracking") not in (None, "memory")


def with_same_postprocessing(inputs: Sequence[RunScores], name: str | None) -> SharedPostprocessing:
    """Gives all inputs the same post-processing, or raises.

    `name` is what `--postprocess` says. Under none, raw scores take the refined ones' place.

    Evaluations that were refined alike, and that hold no raw scores, can be compared as they are.
    """
    runs = [scores for scores in inputs if scores.meta]
    is_known = len(runs) == len(inputs)
    lacking_raw = [scores for scores in runs if steps_of(scores) and not _raw_columns(scores.table)]
    if name in (None, "none") and not lacking_raw:
        refined = [scores for scores in inputs if _raw_columns(scores.table)]
        for scores in refined:
            scores.table = without_postprocessing(scores.table)
            scores.takes_raw = True
        note = f"{len(refined)} inputs were post-processed, so their raw scores are compared."
        return SharedPostprocessing([], [note] if refined else [], is_known)

    if name == "none" or (name is None and _unlike_pair(runs)):
        source = lacking_raw[0].source
        raise InputError(
            f"{source} was scored with {in_words(steps_of(lacking_raw[0]))}, and holds no raw "
            "scores; score it again with `mvba evaluate RUN --postprocess none`"
        )

    postprocessing = as_scored(inputs)
    if name and runs and not any(step.startswith(name) for step in postprocessing.steps):
        raise InputError(
            f"--postprocess {name}: {runs[0].source} was scored with "
            f"{in_words(postprocessing.steps)}; score each run with "
            f"`mvba evaluate RUN --postprocess {name}`"
        )
    return postprocessing


def as_scored(inputs: Sequence[RunScores]) -> SharedPostprocessing:
    """Returns the post-processing that all evaluations share. A difference is refused."""
    runs = [scores for scores in inputs if scores.meta]
    if pair := _unlike_pair(runs):
        first, second = (f"{scores.source} had {in_words(steps_of(scores))}" for scores in pair)
        raise InputError(
            f"the post-processing differs: {first}, and {second}; score them again with the same "
            "`postprocess` keys, or compare their raw scores"
        )

    # The lists now differ at most in relinking, which the longest one has.
    steps = max(map(steps_of, runs), key=len, default=[])
    return SharedPostprocessing(steps, is_known=len(runs) == len(inputs))


def _unlike_pair(runs: Sequence[RunScores]) -> tuple[RunScores, RunScores] | None:
    """Returns two runs that differ in post-processing, if any do.

    A model that does not follow objects is always linked, so relinking counts for the others.
    """

    def on_images(scores: RunScores) -> list[str]:
        return [step for step in steps_of(scores) if step != RELINKING]

    followers = [scores for scores in runs if _follows_objects(scores)]
    for group, steps in ((runs, on_images), (followers, steps_of)):
        for other in group[1:]:
            if steps(other) != steps(group[0]):
                return group[0], other
    return None


def _raw_columns(table: pd.DataFrame, prefix: str = "") -> dict[str, str]:
    """Returns each column of raw scores, and the column that has them refined."""
    start = prefix + RAW
    return {name: prefix + name.removeprefix(start) for name in table if name.startswith(start)}


def without_postprocessing(table: pd.DataFrame, prefix: str = "") -> pd.DataFrame:
    """Puts a table's raw scores in the place of the post-processed ones."""
    raw_columns = _raw_columns(table, prefix)
    raw_scores = {refined: table[raw] for raw, refined in raw_columns.items()}
    return table.drop(columns=list(raw_columns)).assign(**raw_scores)
