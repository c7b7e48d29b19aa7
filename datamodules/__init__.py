"""Scenes and binding pairs drawn on the fly, and readers for stored data."""

from typing import TYPE_CHECKING

from datamodules.errors import InputError
from datamodules.lazy import lazy_names

if TYPE_CHECKING:
    from datamodules.module import SceneDataModule
    from datamodules.options import DataOptions
    from datamodules.pairs import PairDataModule

__all__ = ["DataOptions", "InputError", "PairDataModule", "SceneDataModule"]
__getattr__ = lazy_names(
    __name__, {"DataOptions": "options", "PairDataModule": "pairs", "SceneDataModule": "module"}
)
