"""The options of the task `foils`."""

from dataclasses import dataclass

from probing.options.common import bounded


@dataclass
class FoilOptions:
    """The options of the task `foils`.

    Args:
        foil_items: Most items of each part of the foils, chosen at random.
    """

    foil_items: int = bounded(100_000, 2, 10**6)
