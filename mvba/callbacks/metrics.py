"""Scores of validation and test images. docs/metrics.md defines them.

They work for any module whose validation and test steps return a `Decomposition`, or a mapping
with `reconstruction` (B x 3 x H x W in [0, 1]) or `masks` (B x K x H x W).
"""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from datamodules.sample import Split
from datamodules.scenes import SceneDataModule
from datamodules.utils.errors import require
from mvba.batch import Batch, as_batch
from mvba.metrics.conjunctions import CONJUNCTION_KEYS, conjunction_scores
from mvba.metrics.image_scores import LoopScores
from mvba.metrics.reconstruction import RECONSTRUCTION_KEYS, reconstruction_scores, slot_mse
from mvba.metrics.segmentation import (
    PROTOCOL_KEYS,
    SEGMENTATION_KEYS,
    protocol_scores,
    segmentation_scores,
    segments_at_size,
)
from mvba.models.decomposition import Decomposition

Parts = Mapping[str, Tensor]


def parts_of(outputs: Any) -> Parts:
    """The tensors that a validation or test step returned."""
    outputs = vars(outputs) if isinstance(outputs, Decomposition) else outputs
    require(
        isinstance(outputs, Mapping) and {"reconstruction", "masks"} & outputs.keys(),
        "the metric callbacks need validation_step and test_step to return a mapping with "
        "`reconstruction` or `masks`",
    )
    return {name: part for name, part in outputs.items() if part is not None}


class Scoring(Callback):
    """Logs each score's mean over all ranks, as val/NAME or test/NAME."""

    is_logged = True

    def __init__(self, keys: Sequence[str], nan_skips: bool) -> None:
        self.loop_scores = LoopScores(keys, nan_skips)

    def scores(self, out: Parts, batch: Batch) -> dict[str, Tensor]:
        raise NotImplementedError

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.loop_scores.reset()
        data = getattr(trainer, "datamodule", None)
        self.data = data if isinstance(data, SceneDataModule) else None
        self.split: Split = "test" if trainer.testing else "val"

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        batch = as_batch(batch)
        out = parts_of(outputs)
        if batch.images.is_mps:  # it has no float64
            batch = batch._replace(images=batch.images.cpu())
            out = {name: part.cpu() for name, part in out.items()}
        self.loop_scores.add(pl_module, self.scores(out, batch), batch.position, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.loop_scores.finish(pl_module, self.is_logged)

    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end
    on_test_batch_end = on_validation_batch_end


class ReconstructionMetrics(Scoring):
    """Logs mse, psnr, ssim and l1; their paper_* forms; and slot_mse or feature_mse."""

    def __init__(self) -> None:
        super().__init__([*RECONSTRUCTION_KEYS, "slot_mse", "feature_mse"], nan_skips=False)

    def scores(self, out: Parts, batch: Batch) -> dict[str, Tensor]:
        values: dict[str, Tensor] = {}
        if "reconstruction" in out:
            values |= reconstruction_scores(out["reconstruction"], batch.images)
        if "slot_images" in out and "masks" in out:
            masks = out.get("painted_masks", out["masks"])  # refined ones have seen the answer
            values["slot_mse"] = slot_mse(out["slot_images"], masks, batch.images)
        if "features" in out and "inputs" in out:
            error = out["features"] - out["inputs"]
            values["feature_mse"] = error.double().square().mean((1, 2, 3))
        return values


class SegmentationMetrics(Scoring):
    """Logs ari, fg_ari, miou, mbo, count_accuracy, conjunction_error and miss_rate.

    It needs true masks.
    """

    def __init__(self) -> None:
        super().__init__([*SEGMENTATION_KEYS, *CONJUNCTION_KEYS, *PROTOCOL_KEYS], nan_skips=True)

    def scores(self, out: Parts, batch: Batch) -> dict[str, Tensor]:
        if batch.masks is None:
            return {}
        values: dict[str, Tensor] = {}
        truth = batch.masks.cpu()
        size = tuple(batch.images.shape[2:])
        if "masks" in out:
            masks = out.get("labels", out["masks"])
            require(
                masks.ndim == 4 or (masks.ndim == 3 and not masks.is_floating_point()),
                f"masks must be B x K x h x w, or labels B x h x w, not {tuple(masks.shape)}",
            )
            segments = segments_at_size(masks, truth)
            values |= segmentation_scores(segments, truth)
            if self.data and (keys := self.data.options.extra_scores):
                classes = self.data.classes(self.split, batch.position)
                values |= protocol_scores(segments, truth, classes, keys)
        if "reconstruction" in out and truth.shape[1:] == size:
            rebuilt = out["reconstruction"].float().cpu()
            values |= conjunction_scores(rebuilt, batch.images.cpu(), truth)
        return values
