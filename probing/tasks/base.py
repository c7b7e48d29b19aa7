"""The contract of a probing task."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

from datamodules.batches import as_floats
from datamodules.synthetic.stimuli import Canvas, Images
from datamodules.utils.draws import stable_hash
from datamodules.utils.files import cache_folder
from probing.backbones import Backbone
from probing.backbones.baselines import baseline_features
from probing.features.cache import Features
from probing.features.embedding import Embedder, embed_all, embedder, store_for
from probing.measures.verdicts import add_verdicts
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
    pass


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
        """What is stored outlasts a kill. `kind` must name all that it depends on but the model."""
        return self.store_of(self.backbone, kind, side)

    def store_of(self, backbone: Backbone, kind: str, side: int) -> Store:
        if self.cache is None:
            return lambda _pixels, compute: compute()
        return store_for(backbone, f"{kind} at {side}", self.cache).get

    def counter(self, total: int, doing: str = "embedding") -> Callable[[int], None]:
        """A function that is told how many of `total` are done, and reports it."""
        return lambda done: self.progress(f"{self.backbone.name}: {doing}", done, total)


class Task:
    """One question, with its table, figure and finding.

    Each row has `unbound`, which a model with the same features and no binding scores, and the `p`
    of a score above that. benchmarks/planted/ must have both kinds of model for each task. A row
    that has a `task` and `units` enters the ranking of models under that name.
    """

    table: str  # the attribute of `Result` that its rows go to, and the name of its file
    verdict = "binds"  # the column that says whether the score is above `unbound`
    takes_untrained = True  # when `untrained` is asked for
    needs_untrained = False  # as a baseline, whether or not that was asked for
    asks_questions = False  # of a vision-language model

    def check(self, backbone: Backbone) -> None:
        """Refuses a model that it does not apply to, before any work."""

    def measure(self, subject: Subject) -> list[Row]:
        """One model's rows of the table, such as one for each layer."""
        raise NotImplementedError

    def baselines(self, options: ProbeOptions, progress: Progress) -> list[Row]:
        """The rows of what needs no model, such as raw pixels."""
        return []

    def judge(self, rows: list[Row]) -> None:
        """Adds the verdict to the rows of all models."""
        add_verdicts(rows, self.verdict)

    def further_scores(self, rows: list[Row]) -> list[Row]:
        """Rows of the ranking for scores that are not means over units."""
        return []

    @staticmethod
    def panels(table: pd.DataFrame) -> list[Panel]:
        """The plots of its figure in the report."""
        raise NotImplementedError

    @staticmethod
    def answers(table: pd.DataFrame) -> Iterator[str]:
        """A plain sentence on each model, which needs no other to be understood."""
        raise NotImplementedError

    @staticmethod
    def findings(table: pd.DataFrame) -> Iterator[str]:
        """Further sentences, for a reader who knows the task."""
        return iter(())

    @staticmethod
    def logged(table: pd.DataFrame) -> Logged:
        """The scores that go to W&B, and into the curves over training."""
        raise NotImplementedError


class FurtherTask(Task):
    """A task that makes its own stimuli, and has a section of its own in the report."""

    title: str
    caption: str  # says how to read its figure, and what good looks like
    takes_scenes = False  # stored ones
    takes_items = False  # a published test, with its images

    def __init__(self, canvas: Canvas, options: ProbeOptions, files: Files) -> None:
        self.canvas = canvas
        self.options = options

    def pictures(self, result: Result) -> dict[str, Figure]:
        """Figures for the report that need the stimuli, by their headings."""
        return {}


class PooledTask(Task):
    """Asked of one vector for each layer and each of `images`."""

    images: Images

    def rows(
        self, name: str, features: Mapping[str, Any], options: ProbeOptions, progress: Progress
    ) -> list[Row]:
        raise NotImplementedError

    def measure(self, subject: Subject) -> list[Row]:
        features = embed_all(self.images, subject.pooled, subject.counter(len(self.images)))
        return self.rows(subject.backbone.name, features, subject.options, subject.progress)

    def baselines(self, options: ProbeOptions, progress: Progress) -> list[Row]:
        step = partial(progress, "baselines: embedding")
        features = embed_all(
            self.images,
            lambda pixels: baseline_features(as_floats(pixels)),
            lambda done: step(done, len(self.images)),
        )
        rows = []
        for name, values in features.items():
            rows += self.rows(name, {name: values}, options, progress)
        return rows
