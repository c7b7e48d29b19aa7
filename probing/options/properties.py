"""The options of the task `properties`."""

from dataclasses import dataclass

from probing.options.common import bounded


@dataclass
class PropertyOptions:
    """The options of the task `properties`.

    Args:
        property_scenes: Scenes to train the property heads on; a fifth as many test them.
        property_steps: Least training steps of a property head; it gets at least ten epochs.
    """

    property_scenes: int = bounded(10_000, 20, 10**6)
    property_steps: int = bounded(500, 1, 10**6)
