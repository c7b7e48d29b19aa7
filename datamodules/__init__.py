"""Scenes and binding pairs generated on the fly, and readers for stored data."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from datamodules.options import DataOptions
    from datamodules.pairs import PairDataModule
    from datamodules.scenes import SceneDataModule
    from datamodules.synthetic.stimuli import Canvas
    from datamodules.utils.errors import InputError

__all__ = ["Canvas", "DataOptions", "InputError", "PairDataModule", "SceneDataModule"]
__getattr__, __dir__, _ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "synthetic.stimuli": ["Canvas"],
        "options": ["DataOptions"],
        "pairs": ["PairDataModule"],
        "scenes": ["SceneDataModule"],
        "utils.errors": ["InputError"],
    },
)
