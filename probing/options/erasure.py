"""The options of the task `erasure`."""

from dataclasses import dataclass

from probing.options.common import bounded


@dataclass
class ErasureOptions:
    """The options of the task `erasure`.

    Args:
        erasure_scenes: Test scenes for each layer and each set of removed directions.
    """

    erasure_scenes: int = bounded(160, 4, 10**5)
