"""The contract of a probing task."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from datamodules.drawn.stimuli import Images
from probing.options import ProbeOptions
from probing.result import Row

Progress = Callable[[str, int, int], None]
"""Gets what is being done, how much of it is done, and how much there is."""


def quiet(task: str, done: int, total: int) -> None:
    pass


class Task(Protocol):
    """One question, asked of each layer's features of `images`."""

    table: str  # the attribute of `Result` that its rows go to
    images: Images

    def rows(
        self, name: str, features: Mapping[str, Any], options: ProbeOptions, progress: Progress
    ) -> list[Row]: ...
