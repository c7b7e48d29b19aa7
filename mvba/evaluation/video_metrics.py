"""Scores of whole validation and test clips. docs/video.md defines them."""

from typing import Any

import pandas as pd
import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from datamodules.batches import FILLER
from datamodules.utils.errors import require
from mvba.batch import Batch
from mvba.callbacks.metrics import Parts, Scoring
from mvba.evaluation.tracking import clip_scores, methods_of, tracked_frames
from mvba.metrics import VIDEO_KEYS
from mvba.metrics.image_scores import LoopScores
from mvba.postprocess.linking import LINKERS


class VideoMetrics(Scoring):
    """Logs video_fg_ari, video_mbo and the other video scores of an `MVBAModule`.

    It needs a `SceneDataModule` with `frames` above 1. Each validation or test scene is then the
    first frame of a clip, and that clip is tracked whole. A test scores the baselines too.
    """

    def __init__(self) -> None:
        super().__init__(VIDEO_KEYS, nan_skips=True)
        self._baselines = {method: LoopScores(VIDEO_KEYS, nan_skips=True) for method in LINKERS}

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_validation_epoch_start(trainer, pl_module)
        require(
            self.data and self.data.options.frames > 1,
            "VideoMetrics needs a SceneDataModule whose `frames` is above 1",
        )
        assert self.data
        self._module = pl_module
        self._clips = self.data.clips(self.split)
        self._methods = methods_of(pl_module.model)[: None if trainer.testing else 1]
        for scores in self._baselines.values():
            scores.reset()

    def scores(self, out: Parts, batch: Batch) -> dict[str, Tensor]:
        if not self._clips:
            return {}
        clips = [self._scores_of(position) for position in batch.position.tolist()]

        def columns(method: str) -> dict[str, Tensor]:
            table = pd.DataFrame([clip.get(method, {}) for clip in clips], columns=VIDEO_KEYS)
            return {key: torch.tensor(table[key].to_numpy(float)) for key in VIDEO_KEYS}

        own, *baselines = self._methods
        for method in baselines:
            self._baselines[method].add(self._module, columns(method), batch.position, 0)
        return columns(own)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_epoch_end(trainer, pl_module)
        for scores in self._baselines.values():
            scores.finish(pl_module, log=False)

    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end

    def baseline_means(self) -> pd.DataFrame:
        """Of the last test, with a column for each way to link frames that were split alone."""
        tables = {f"frames linked by {x}": scores.table for x, scores in self._baselines.items()}
        return pd.DataFrame({name: table.mean() for name, table in tables.items() if len(table)})

    def _scores_of(self, position: int) -> dict[str, dict[str, float]]:
        if position == FILLER:
            return {}
        assert self.data
        framing = self.data.options.fit, self.data.options.crop
        model = self._module.model
        return clip_scores(tracked_frames(model, self._clips[position], *framing, self._methods))
