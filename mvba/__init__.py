"""Train and compare the MVBA variants, from the command line or under your own Trainer."""

from typing import TYPE_CHECKING

import lazy_loader

from mvba import siblings

if TYPE_CHECKING:
    from datamodules.support.errors import InputError
    from mvba.callbacks.metrics import ReconstructionMetrics, SegmentationMetrics
    from mvba.checkpoint import load
    from mvba.contract import check_contract
    from mvba.metrics.segmentation import score_masks
    from mvba.model.enhancement import Enhancer
    from mvba.model.outputs import Decomposition, Rendering
    from mvba.module import MVBAModule
    from mvba.run.start import train

__version__ = "0.2.0"
__all__ = [
    "Decomposition",
    "Enhancer",
    "InputError",
    "MVBAModule",
    "ReconstructionMetrics",
    "Rendering",
    "SegmentationMetrics",
    "check_contract",
    "load",
    "score_masks",
    "train",
]
__getattr__, __dir__, _ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "callbacks.metrics": ["ReconstructionMetrics", "SegmentationMetrics"],
        "checkpoint": ["load"],
        "config.options": ["InputError"],
        "contract": ["check_contract"],
        "metrics.segmentation": ["score_masks"],
        "model.enhancement": ["Enhancer"],
        "model.outputs": ["Decomposition", "Rendering"],
        "module": ["MVBAModule"],
        "run.start": ["train"],
    },
)
siblings.share_names()
