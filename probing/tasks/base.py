"""The contract of a probing task."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from datamodules.batches import as_floats
from datamodules.synthetic.stimuli import Canvas, Images
from datamodules.utils.files import cache_folder
from datamodules.utils.random_streams import stable_hash
from probing.backbones import Backbone
from probing.backbones.baselines import baseline_features
from probing.features.cache import Features
from probing.features.embedding import Embedder, embed_all, embedder, store_for
from probing.measures.verdicts import add_detectable_effects, add_verdicts
from probing.options import Files, ProbeOptions
from probing.plotting.curves import Panel
from probing.result import Result, Row

Progress = Callable[[str, int, int], None]
"""Gets what is being done, how much of it is done, and how much there is."""
Logged = Iterator[tuple[str, str, float]]
"""Scores for a logger: the backbone, LAYER/NAME, and the value."""
Store = Callable[[Tensor, Callable[[], Features]], Features]
"""Takes pixels and a way to compute something of them, and computes it only once."""


def quiet(task: str, done: int, total: int) -> None:
    """Reports no progress."""


@dataclass
class Subject:
    """A model under test."""

    backbone: Backbone
    options: ProbeOptions
    progress: Progress
    notes: list[str] = field(default_factory=list)

    @property
    def cache(self) -> Path | None:
        """We cannot tell when a user's code changes, so its features are kept only under a key."""
        key = self.options.cache_key
        if self.options.cache is None or not (self.backbone.is_named or key):
            return None
        folder = cache_folder(self.options.cache)
        return folder if self.backbone.is_named else folder / f"key-{stable_hash(key):x}"

    @cached_property
    def pooled(self) -> Embedder:
        """Turns images into one vector for each layer."""
        return embedder(self.backbone, self.options.readout, self.options.layers, self.cache)

    def store(self, kind: str, side: int) -> Store:
        """Returns a store that outlasts a kill.

        `kind` must name all that it depends on but the model.
        """
        return self.store_of(self.backbone, kind, side)

    def store_of(self, backbone: Backbone, kind: str, side: int) -> Store:
        if self.cache is None:
            return lambda _pixels, compute: compute()
        return store_for(backbone, f"{kind} at {side}", self.cache).get

    def counter(self, total: int, doing: str = "embedding") -> Callable[[int], None]:
        """Returns a function that is told how many of `total` are done, and reports it."""
        return lambda done: self.progress(f"{self.backbone.name}: {doing}", done, total)


class Picture(NamedTuple):
    """A further figure of a task's report."""

    heading: str
    figure: Figure | None
    caption: str = ""
    file: str = ""  # its name in figures/, if it is saved


class Task:
    """One question, with its stimuli, its table, its figure and its answer.

    Each row has `unbound`, which a model with the same features and no binding scores, and the `p`
    of a score above that. benchmarks/planted/ must have both kinds of model for each task. A row
    that has a `task` and `units` enters the ranking of models under that name.
    """

    table: str  # the attribute of `Result` that its rows go to, and the name of its file
    title: str
    caption: str  # says how to read its figure, and what good looks like
    figure_file = ""  # if that is not named as the table is
    score = ("accuracy", "ci_low", "ci_high")  # the columns of its main score and interval
    score_name = "accuracy"
    conditions: tuple[str, ...] = ()  # the columns that tell its tests apart, other than the layer
    verdict = "binds"  # the column that says whether the score is above `unbound`
    reads = ""  # the field of `Files` that it takes, if any
    takes_untrained = True  # when `untrained` is asked for
    needs_untrained = False  # as a baseline, whether or not that was asked for
    asks_questions = False  # of a vision-language model
    ranks_by_readout = False  # whether models are ranked by what `readout` makes of their layers

    def __init__(self, options: ProbeOptions, files: Files) -> None:
        self.options = options
        self.canvas = Canvas(options.image_size, options.colours, options.shapes, options.seed)
        self.notes: list[str] = []

    @staticmethod
    def applies(options: ProbeOptions, files: Files) -> bool:
        """Says whether a task that was asked for has anything to measure."""
        return True

    def check(self, backbone: Backbone) -> None:
        """Refuses a model that it does not apply to, before any work."""

    def measure(self, subject: Subject) -> list[Row]:
        """Returns one model's rows of the table, such as one for each layer."""
        raise NotImplementedError

    def baselines(self, options: ProbeOptions, progress: Progress) -> list[Row]:
        """Returns the rows of what needs no model, such as raw pixels."""
        return []

    def judge(self, rows: list[Row]) -> None:
        """Adds the verdict, and the smallest effect that it could find, to all models' rows."""
        add_verdicts(rows, self.verdict)
        add_detectable_effects(rows)

    def further_scores(self, rows: list[Row]) -> list[Row]:
        """Returns rows of the ranking for scores that are not means over units."""
        return []

    @staticmethod
    def panels(table: pd.DataFrame) -> list[Panel]:
        """Returns the plots of its figure in the report."""
        raise NotImplementedError

    @staticmethod
    def answers(table: pd.DataFrame) -> Iterator[str]:
        """Yields a plain sentence on each model, which needs no other to be understood."""
        raise NotImplementedError

    @staticmethod
    def findings(table: pd.DataFrame) -> Iterator[str]:
        """Yields further sentences, for a reader who knows the task."""
        return iter(())

    @staticmethod
    def logged(table: pd.DataFrame) -> Logged:
        """Returns the scores that go to W&B, and into the curves over training."""
        raise NotImplementedError

    def samples(self) -> dict[str, list[tuple[str, NDArray[np.uint8]]]]:
        """Returns a few of its stimuli for the report, with their captions, under headings."""
        return {}

    def pictures(self, result: Result) -> list[Picture]:
        """Returns the further figures of its report."""
        return []


def pooled_features(images: Images, subject: Subject) -> Features:
    """Returns one vector for each of a model's layers and each image."""
    return embed_all(images, subject.pooled, subject.counter(len(images)))


def features_of_baselines(images: Images, progress: Progress) -> Features:
    """Returns one vector for each baseline and each image."""
    return embed_all(
        images,
        lambda pixels: baseline_features(as_floats(pixels)),
        lambda done: progress("baselines: embedding", done, len(images)),
    )
