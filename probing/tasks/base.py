"""The contract of a probing task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from datamodules.batches import as_floats
from datamodules.synthetic.stimuli import Images
from probing.backbones import Backbone
from probing.backbones.floors import floor_features
from probing.features.cache import cache_folder
from probing.features.embedding import Embedder, embed_all, embedder
from probing.options import ProbeOptions
from probing.result import Row

Progress = Callable[[str, int, int], None]
"""Gets what is being done, how much of it is done, and how much there is."""


def quiet(task: str, done: int, total: int) -> None:
    pass


@dataclass
class Subject:
    """A model under test."""

    backbone: Backbone
    options: ProbeOptions
    progress: Progress

    @property
    def cache(self) -> Path | None:
        return None if self.options.cache is None else cache_folder(self.options.cache)

    @cached_property
    def pooled(self) -> Embedder:
        given = self.options
        return embedder(self.backbone, given.readout, given.layers, given.image_size, self.cache)

    def counter(self, total: int) -> Callable[[int], None]:
        return lambda done: self.progress(f"{self.backbone.name}: embedding", done, total)


class Task:
    """One question. A row may hold `units`, which `differences` compares models by."""

    table: str  # the attribute of `Result` that its rows go to
    takes_untrained = True  # when `untrained` is asked for
    needs_untrained = False  # as a floor, whether or not that was asked for

    def check(self, backbone: Backbone) -> None:
        """Refuses a model that it does not apply to, before any work."""

    def measure(self, subject: Subject) -> list[Row]:
        raise NotImplementedError

    def floors(self, options: ProbeOptions, progress: Progress) -> list[Row]:
        return []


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

    def floors(self, options: ProbeOptions, progress: Progress) -> list[Row]:
        step = partial(progress, "floors: embedding")
        features = embed_all(
            self.images,
            lambda pixels: floor_features(as_floats(pixels)),
            lambda done: step(done, len(self.images)),
        )
        return [row for n, x in features.items() for row in self.rows(n, {n: x}, options, progress)]
