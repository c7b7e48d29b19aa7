"""Scores of validation and test images. docs/metrics.md defines them.

They work for any module whose validation and test steps return a `Decomposition`, or a mapping
with `reconstruction` (B x 3 x H x W in [0, 1]) or `masks` (B x K x H x W).
"""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from datamodules.sample import Split
from datamodules.scenes import SceneDataModule
from datamodules.utils.errors import require
from mvba.batch import ImageBatch, as_batch, with_padding_marked
from mvba.building.custom_outputs import as_decomposition
from mvba.callbacks.loop_scores import LoopScores
from mvba.metrics import RAW
from mvba.metrics.conjunctions import conjunction_scores
from mvba.metrics.reconstruction import reconstruction_scores, slot_mse
from mvba.metrics.segmentation import protocol_scores, segmentation_scores, segments_at_size
from mvba.models.decomposition import Decomposition, map_parts

Scores = dict[str, Tensor]


class Step(NamedTuple):
    """What a validation or test step returned, with a row for each image or frame."""

    out: Decomposition
    raw: Decomposition | None = None  # without post-processing, if any was applied
    inputs: Tensor | None = None  # the patch features that the model reconstructs
    has_time: bool = False  # whether it had an axis of time, so that slots follow objects


def read_step(outputs: Any, batch: ImageBatch) -> Step:
    """Reads what a validation or test step returned. It raises if there is nothing to score."""
    parts = vars(outputs) if isinstance(outputs, Decomposition) else outputs
    require(
        isinstance(parts, Mapping) and {"reconstruction", "masks"} & parts.keys(),
        "the metric callbacks need validation_step and test_step to return a mapping with "
        "`reconstruction` or `masks`",
    )
    names = [field.name for field in fields(Decomposition) if field.name in parts]
    out = replace(as_decomposition(parts), **{name: parts[name] for name in names})

    first = out.reconstruction if out.masks is None else out.masks
    assert first is not None
    has_time = batch.frames > 1 and len(first) * batch.frames == len(batch.images)
    if has_time:
        out = map_parts(out, lambda part: part.flatten(0, 1))
    raw = parts.get("raw")
    return Step(out, raw if isinstance(raw, Decomposition) else None, parts.get("inputs"), has_time)


class Scoring(Callback):
    """Logs each score's mean over all ranks, as val/NAME or test/NAME."""

    is_logged = True
    nan_skips = False

    def __init__(self) -> None:
        self.loop_scores = LoopScores(self.nan_skips)

    def scores(self, step: Step, batch: ImageBatch) -> Scores:
        """Returns each image's scores by name."""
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
        batch = with_padding_marked(as_batch(batch), trainer, batch_idx, dataloader_idx)
        step = read_step(outputs, batch)
        if batch.images.is_mps:  # it has no float64
            batch = batch._replace(images=batch.images.cpu())
            step = step._replace(
                out=map_parts(step.out, Tensor.cpu),
                raw=step.raw and map_parts(step.raw, Tensor.cpu),
                inputs=None if step.inputs is None else step.inputs.cpu(),
            )
        self.loop_scores.add(self.scores(step, batch), batch.position, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.loop_scores.finish(pl_module, self.is_logged)

    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end
    on_test_batch_end = on_validation_batch_end


def _with_raw_reconstruction(step: Step, score: Callable[[Decomposition, Any], Scores]) -> Scores:
    """Scores the result, and the raw one too. `score` takes either, and the rows to score.

    Post-processing leaves most images' reconstructions as they were, so those are scored once.
    """
    scores = score(step.out, slice(None))
    if step.raw is None or not scores:
        return scores

    reconstructed = "features" if step.out.reconstruction is None else "reconstruction"
    differs = (
        (getattr(step.raw, reconstructed) != getattr(step.out, reconstructed)).flatten(1).any(1)
    )
    rows = differs.nonzero()[:, 0].tolist()
    raw_scores = {name: values.clone() for name, values in scores.items()}
    if rows:
        for name, values in score(step.raw, rows).items():
            raw_scores[name][rows] = values
    return scores | {RAW + name: values for name, values in raw_scores.items()}


class ReconstructionMetrics(Scoring):
    """Logs mse, psnr, ssim and l1; their paper_* forms; and slot_mse or feature_mse."""

    def scores(self, step: Step, batch: ImageBatch) -> Scores:
        """Returns each image's reconstruction errors."""

        def score(out: Decomposition, rows: Any) -> Scores:
            images = batch.images[rows]
            scores: Scores = {}
            if out.reconstruction is not None:
                scores |= reconstruction_scores(out.reconstruction[rows], images)
            if out.slot_images is not None and out.masks is not None:
                # Refined masks have seen the answer, so the decoder's are taken.
                masks = out.masks if out.painted_masks is None else out.painted_masks
                scores["slot_mse"] = slot_mse(out.slot_images[rows], masks[rows], images)
            if out.features is not None and step.inputs is not None:
                error = out.features[rows] - step.inputs[rows]
                scores["feature_mse"] = error.double().square().mean((1, 2, 3))
            return scores

        return _with_raw_reconstruction(step, score)


class SegmentationMetrics(Scoring):
    """Logs ari, fg_ari, miou, mbo, count_accuracy, conjunction_error and miss_rate.

    It needs true masks. The scores of a further `masks_NAME` end in `_NAME`.
    """

    nan_skips = True

    def scores(self, step: Step, batch: ImageBatch) -> Scores:
        """Returns each image's segmentation scores, or none if the batch has no true masks."""
        if batch.masks is None:
            return {}

        truth = batch.masks.cpu()
        scores: Scores = {}
        if step.out.masks is not None:
            scores |= self._of_masks(step.out.segments, truth, batch.position)
        if step.raw is not None:
            raw_scores = self._of_masks(step.raw.segments, truth, batch.position)
            scores |= {RAW + key: values for key, values in raw_scores.items()}
        for name, masks in step.out.further_masks.items():
            further_scores = segmentation_scores(_segments(masks, truth), truth)
            scores |= {f"{key}_{name}": values for key, values in further_scores.items()}

        def conjunctions(out: Decomposition, rows: Any) -> Scores:
            if out.reconstruction is None or truth.shape[1:] != batch.images.shape[2:]:
                return {}
            reconstructed = out.reconstruction[rows].float().cpu()
            return conjunction_scores(reconstructed, batch.images[rows].cpu(), truth[rows])

        return scores | _with_raw_reconstruction(step, conjunctions)

    def _of_masks(self, masks: Tensor, truth: Tensor, position: Tensor) -> Scores:
        segments = _segments(masks, truth)
        scores = segmentation_scores(segments, truth)
        if self.data and (keys := self.data.options.further_scores):
            classes = self.data.classes(self.split, position)
            scores |= protocol_scores(segments, truth, classes, keys)
        return scores


def _segments(masks: Tensor, truth: Tensor) -> Tensor:
    require(
        masks.ndim == 4 or (masks.ndim == 3 and not masks.is_floating_point()),
        f"masks must be B x K x h x w, or labels B x h x w, not {tuple(masks.shape)}",
    )
    return segments_at_size(masks, truth)
