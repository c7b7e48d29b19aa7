"""Scores of validation and test images. docs/metrics.md defines them.

They work for any module whose validation and test steps return a `Decomposition`, or a mapping
with `reconstruction` (B x 3 x H x W in [0, 1]) or `masks` (B x K x H x W).
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from numpy.typing import NDArray
from torch import Tensor

from datamodules.sample import Split
from datamodules.scenes import SceneDataModule
from datamodules.support.errors import require
from mvba.examples import Examples, as_examples
from mvba.metrics.conjunctions import CONJUNCTION_KEYS, conjunction_scores
from mvba.metrics.reconstruction import RECONSTRUCTION_KEYS, reconstruction_scores, slot_mse
from mvba.metrics.segmentation import (
    PROTOCOL_KEYS,
    SEGMENTATION_KEYS,
    at_size,
    protocol_scores,
    segmentation_scores,
)
from mvba.metrics.tally import Tally
from mvba.model.outputs import VISIBLE, Decomposition

Parts = Mapping[str, Tensor]


def parts_of(outputs: Any) -> Parts:
    """What a validation or test step returned, less what is None."""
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
        self.tally = Tally(keys, nan_skips)

    def scores(self, out: Parts, batch: Examples) -> dict[str, Tensor]:
        raise NotImplementedError

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.tally.reset()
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
        examples, out = as_examples(batch), parts_of(outputs)
        if examples.images.is_mps:  # it has no float64
            examples = examples._replace(images=examples.images.cpu())
            out = {name: part.cpu() for name, part in out.items()}
        self.tally.add(pl_module, self.scores(out, examples), examples.position, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.tally.close(pl_module, self.is_logged)

    on_test_epoch_start, on_test_epoch_end = on_validation_epoch_start, on_validation_epoch_end
    on_test_batch_end = on_validation_batch_end


class ReconstructionMetrics(Scoring):
    """mse, psnr, ssim and l1; their paper_* forms; and slot_mse or feature_mse."""

    def __init__(self) -> None:
        super().__init__([*RECONSTRUCTION_KEYS, "slot_mse", "feature_mse"], nan_skips=False)

    def scores(self, out: Parts, batch: Examples) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        if "reconstruction" in out:
            found |= reconstruction_scores(out["reconstruction"], batch.images)
        if "slot_images" in out and "masks" in out:
            masks = out.get("painted_masks", out["masks"])  # fitted ones have seen the answer
            found["slot_mse"] = slot_mse(out["slot_images"], masks, batch.images)
        if "features" in out and "inputs" in out:
            error = out["features"] - out["inputs"]
            found["feature_mse"] = error.double().square().mean((1, 2, 3))
        return found


class SegmentationMetrics(Scoring):
    """ari, fg_ari, miou, mbo, count_accuracy, conjunction_error and miss_rate, given true masks."""

    def __init__(self) -> None:
        super().__init__([*SEGMENTATION_KEYS, *CONJUNCTION_KEYS, *PROTOCOL_KEYS], nan_skips=True)

    def scores(self, out: Parts, batch: Examples) -> dict[str, Tensor]:
        if batch.masks is None:
            return {}
        found, truth, size = dict[str, Tensor](), batch.masks.cpu(), tuple(batch.images.shape[2:])
        if "masks" in out:
            shape = tuple(out["masks"].shape)
            require(shape[2:] == size, f"masks must be B x K x {size[0]} x {size[1]}, not {shape}")
            found |= segmentation_scores(segments := at_size(out["masks"], truth), truth)
            if self.data and (keys := self.data.options.extra_scores):
                classes = self.data.classes(self.split, batch.position)
                found |= protocol_scores(segments, truth, classes, keys)
        if "reconstruction" in out and truth.shape[1:] == size:
            rebuilt = out["reconstruction"].float().cpu()
            found |= conjunction_scores(rebuilt, batch.images.cpu(), truth)
        return found


class Alphas(Scoring):
    """Keeps the α of each slot that owns a part of its image: a column a stream and slot."""

    is_logged = False

    def __init__(self, streams: Sequence[str], slots: int) -> None:
        self.streams = streams
        super().__init__([f"{s} {slot}" for s in streams for slot in range(slots)], nan_skips=True)

    def values(self, stream: str) -> NDArray[np.float32]:
        """Of the last loop."""
        found = self.tally.table.filter(like=stream).to_numpy(np.float32)
        return found[~np.isnan(found)]

    def scores(self, out: Parts, batch: Examples) -> dict[str, Tensor]:
        in_use = out["masks"].mean((2, 3)) >= VISIBLE
        return {
            f"{stream} {slot}": column
            for stream in self.streams
            for slot, column in enumerate(out[f"alpha_{stream}"].where(in_use, torch.nan).T)
        }
