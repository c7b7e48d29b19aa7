"""Train and judge slot models, from the command line or under your own Trainer."""

from typing import TYPE_CHECKING

import lazy_loader

from mvba import import_fallback

if TYPE_CHECKING:
    from datamodules.utils.errors import InputError
    from mvba.callbacks.metrics import ReconstructionMetrics, SegmentationMetrics
    from mvba.callbacks.video_metrics import VideoMetrics
    from mvba.evaluation.evaluator import evaluate
    from mvba.evaluation.tracking import track
    from mvba.losses.rendering import Rendering
    from mvba.metrics.segmentation import score_masks
    from mvba.models.decomposition import Decomposition
    from mvba.module import MVBAModule
    from mvba.nn.binding import Enhancer
    from mvba.predictor import Predictor
    from mvba.storage.checkpoint import load
    from mvba.training.contract import check_contract
    from mvba.training.start import train

__version__ = "0.5.0"
__all__ = [
    "Decomposition",
    "Enhancer",
    "InputError",
    "MVBAModule",
    "Predictor",
    "ReconstructionMetrics",
    "Rendering",
    "SegmentationMetrics",
    "VideoMetrics",
    "check_contract",
    "evaluate",
    "load",
    "score_masks",
    "track",
    "train",
]
__getattr__, __dir__, _ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "callbacks.metrics": ["ReconstructionMetrics", "SegmentationMetrics"],
        "storage.checkpoint": ["load"],
        "config.options": ["InputError"],
        "training.contract": ["check_contract"],
        "evaluation.evaluator": ["evaluate"],
        "evaluation.tracking": ["track"],
        "callbacks.video_metrics": ["VideoMetrics"],
        "losses.rendering": ["Rendering"],
        "metrics.segmentation": ["score_masks"],
        "models.decomposition": ["Decomposition"],
        "module": ["MVBAModule"],
        "predictor": ["Predictor"],
        "nn.binding": ["Enhancer"],
        "training.start": ["train"],
    },
)
import_fallback.share_names()
