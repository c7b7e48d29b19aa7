"""Where released programs find `Canvas`, for `PairDataModule(canvas=...)`."""

from datamodules.synthetic.stimuli import Canvas

__all__ = ["Canvas"]
