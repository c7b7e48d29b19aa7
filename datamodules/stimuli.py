"""Where released programs find `Canvas`, for `PairDataModule(canvas=...)`."""

from datamodules.drawn.stimuli import Canvas

__all__ = ["Canvas"]
