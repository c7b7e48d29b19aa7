"""The options of the task `captions`."""

from dataclasses import dataclass

from probing.options.common import bounded, listing


@dataclass
class CaptionOptions:
    """The options of the task `captions`.

    Args:
        caption_objects: Objects in the captions' images, 1 to 9.
        caption_trials: Trials, of three images each, for each number of objects.
    """

    caption_objects: list[int] = listing(1, 2, 4, 8, within=(1, 9))
    caption_trials: int = bounded(128, 4, 10**4)
