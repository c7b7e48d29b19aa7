"""The options of the task `interchange`."""

from dataclasses import dataclass

from probing.options.common import bounded


@dataclass
class InterchangeOptions:
    """The options of the task `interchange`.

    Args:
        interchange_trials: Scenes that get the activations of two others.
    """

    interchange_trials: int = bounded(32, 2, 10**4)
