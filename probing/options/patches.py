"""The options of the task `patches`."""

from dataclasses import dataclass

from probing.options.common import bounded


@dataclass
class PatchOptions:
    """The options of the task `patches`.

    Args:
        patch_images: Most scenes to train the patch probe on; half as many test it.
    """

    patch_images: int = bounded(500, 10, 10**6)
