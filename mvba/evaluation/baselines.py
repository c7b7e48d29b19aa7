"""Scores the methods that need no training on a test set, once, and keeps the result on disk."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from filelock import FileLock
from torch import Tensor

from datamodules.batches import Batch
from datamodules.sample import Split
from datamodules.scenes import SceneDataModule
from datamodules.utils.errors import InputError
from datamodules.utils.files import cache_folder, read_json, write_json
from mvba.building.build import build_baselines
from mvba.metrics import RAW
from mvba.metrics.conjunctions import conjunction_scores
from mvba.metrics.reconstruction import reconstruction_scores
from mvba.metrics.segmentation import protocol_scores, segmentation_scores, segments_at_size
from mvba.models.base import SlotModel
from mvba.models.baselines import Baseline
from mvba.postprocess.options import PostprocessOptions
from mvba.postprocess.refinement import fit_masks
from mvba.storage.feature_store import FeatureStore
from probing.backbones.digests import source_digest

_MEAN_IMAGE_SCENES = 8000
_TUNING_SCENES = 40
_TUNED_ON: dict[Split, str] = {
    "val": "validation images",
    "train": "training images",
    "test": "test images, since no others have masks",
}


class Tuned(NamedTuple):
    """Holds a baseline with the setting that scored best."""

    setting: str  # for the report
    method: Baseline
    is_fitted: bool = False  # whether its masks get the model's post-processing


class BaselineScorer:
    """Tunes baselines on the validation scenes of `data`, and scores them on its test scenes.

    Args:
        device: Where a backbone runs.
        postprocess: The model's. A baseline takes it if that helps it.
    """

    def __init__(
        self, data: SceneDataModule, device: torch.device | str, postprocess: PostprocessOptions
    ) -> None:
        self.data = data
        self.device = device
        self.postprocess = replace(postprocess, restarts=0, relink=False)
        self._features: FeatureStore | None = None

    @cached_property
    def test_set_hash(self) -> str:
        return scenes_hash(self.data.in_order("test"))

    @cached_property
    def _tuning_split(self) -> Split:
        """The first that has true objects. Tuning on the test split can only favour a baseline."""
        for split in _TUNED_ON:
            if len(self.data.scenes(split)):
                masks = [batch.masks for batch in self.data.in_order(split, limit=_TUNING_SCENES)]
                if any(mask is not None and mask.max() > 0 for mask in masks):
                    return split
        return "test"

    @property
    def tuned_on(self) -> str:
        return _TUNED_ON[self._tuning_split]

    @cached_property
    def _tuning_batches(self) -> list[Batch]:
        return list(self.data.in_order(self._tuning_split, limit=_TUNING_SCENES))

    def score_all(self, model: SlotModel) -> tuple[pd.DataFrame, dict[str, str]]:
        """Returns the mean scores of each baseline that suits `model`, and each one's setting.

        The scores are there twice: as tuned, and under `raw_` without any post-processing.
        """
        means = {}
        settings = {}
        if not model.backbone and len(self.data.scenes("train")):
            # A fingerprint of stored files can miss an edit, so there the mean itself is the key.
            source = self._mean_image.numpy().tobytes() if self.data.stored else None
            scores = self._cached(["mean image", source], self._score_mean_image)
            means["mean image"] = scores | {RAW + key: mean for key, mean in scores.items()}
        if self.data.batch("test", [0]).masks is None:
            return pd.DataFrame(means), {}
        for name, method in build_baselines(model, self.data.options.image_size).items():
            key = [name, method.slot_count, method.image_size, self._tuning_hash, self.postprocess]
            if method.backbone:
                key.append(method.backbone.backbone.identity())
            result = self._cached(key, partial(self._tune_and_score, method))
            settings[name] = result["setting"]
            means[name] = result["means"]
        return pd.DataFrame({name: pd.Series(row) for name, row in means.items()}), settings

    def tune(self, method: Baseline) -> Tuned:
        """Chooses the method's setting, and then whether to fit its masks to the pixels."""
        sample = None
        if method.backbone:
            sample = torch.cat([self._inputs(method, batch) for batch in self._tuning_batches])

        best = self._best([Tuned(*candidate) for candidate in method.candidates(sample).items()])
        if not self.postprocess.fits_masks:
            return best

        setting = ", ".join(filter(None, [best.setting, "fitted to the pixels"]))
        fitted = Tuned(setting, best.method, is_fitted=True)
        return self._best([best, fitted] if method.follows_pixels else [fitted, best])

    def _best(self, candidates: list[Tuned]) -> Tuned:
        """Returns the candidate with the highest FG-ARI + mBO, or the first if there are no true
        masks to tune on.
        """
        batches = self._tuning_batches
        if len(candidates) == 1 or batches[0].masks is None:
            return candidates[0]

        def merit(candidate: Tuned) -> float:
            means = _means(self._scores(candidate, self._tuning_split, batches))
            return means["fg_ari"] + means["mbo"]

        return max(candidates, key=merit)

    def _tune_and_score(self, method: Baseline) -> dict[str, Any]:
        tuned = self.tune(method)
        means = _means(self._scores(tuned, "test", self.data.in_order("test")))
        return {"setting": tuned.setting, "means": means}

    def _scores(
        self, tuned: Tuned, split: Split, batches: Iterable[Batch]
    ) -> Iterator[dict[str, Tensor]]:
        for batch in batches:
            masks = tuned.method.segment(self._inputs(tuned.method, batch))
            raw_scores = scores = self._scores_of(masks, split, batch)
            if tuned.is_fitted:
                fitted = fit_masks(masks, batch.images, self.postprocess)
                scores = self._scores_of(fitted, split, batch)
            yield scores | {RAW + key: values for key, values in raw_scores.items()}

    def _scores_of(self, masks: Tensor, split: Split, batch: Batch) -> dict[str, Tensor]:
        assert batch.masks is not None
        extra_keys = self.data.options.further_scores
        segments = segments_at_size(masks, batch.masks)
        classes = self.data.classes(split, batch.position) if extra_keys else []
        extra = protocol_scores(segments, batch.masks, classes, extra_keys)
        return segmentation_scores(segments, batch.masks) | extra

    def _inputs(self, method: Baseline, batch: Batch) -> Tensor:
        if not method.backbone:
            return method.prepare(batch.images)

        self._features = self._features or FeatureStore(method, self.data, self.device)
        return self._features.features_for(batch.pixels)[method.reads]

    @cached_property
    def _mean_image(self) -> Tensor:
        count = min(len(self.data.scenes("train")), _MEAN_IMAGE_SCENES)
        sums = [batch.pixels.sum(0) for batch in self.data.in_order("train", limit=count)]
        return torch.stack(sums).sum(0).permute(2, 0, 1) / (255 * count)

    def _score_mean_image(self) -> dict[str, float]:
        def scores(batch: Batch) -> dict[str, Tensor]:
            images = batch.images
            reconstructed = self._mean_image.expand_as(images)
            values = reconstruction_scores(reconstructed, images)
            if batch.masks is not None and batch.masks.shape[1:] == images.shape[2:]:
                values |= conjunction_scores(reconstructed, images, batch.masks)
            return values

        return _means(map(scores, self.data.in_order("test")))

    @cached_property
    def _tuning_hash(self) -> str:
        return scenes_hash(self._tuning_batches)

    def _cached(self, key: list[Any], compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Computes a result once, and keeps it in the cache.

        Cells of a study that end together wait for the first one's result.

        A cache that cannot be read or written only costs time.
        """
        code = source_digest("mvba/**/*.py", "datamodules/**/*.py")
        identity = repr([code, self.data.identity(), self.test_set_hash, *key])
        name = hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:32]
        file = cache_folder() / "baselines" / f"{name}.json"
        with ExitStack() as stack:
            with suppress(OSError):
                file.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(file.with_suffix(".lock"), timeout=600))
            with suppress(InputError):
                return read_json(file)
            result = compute()
            with suppress(InputError):
                write_json(file, result)
            return result


def scenes_hash(batches: Iterable[Batch]) -> str:
    """Returns a hash of the images and masks of these scenes."""
    digest = hashlib.sha256()
    for batch in batches:
        for row, image in enumerate(batch.pixels):
            digest.update(image.numpy().tobytes())
            if batch.masks is not None:
                digest.update(batch.masks[row].numpy().tobytes())
    return digest.hexdigest()


def _means(scores: Iterable[dict[str, Tensor]]) -> dict[str, float]:
    batches = list(scores)
    return {key: float(torch.cat([row[key] for row in batches]).nanmean()) for key in batches[0]}
