"""Scores of whole validation and test clips. docs/metrics.md defines them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning import LightningModule, Trainer
from PIL import Image
from torch import Tensor, nn

from datamodules.batches import FILLER
from datamodules.clips import Clip
from datamodules.readers.base import Item
from datamodules.sample import IGNORE
from datamodules.utils.errors import require
from datamodules.utils.plugins import ComponentSpec, class_path_of
from mvba.batch import ImageBatch, as_batch, with_padding_marked
from mvba.building.custom import wrapped
from mvba.callbacks.loop_scores import LoopScores
from mvba.callbacks.metrics import Scoring, read_step
from mvba.callbacks.ranks import gather
from mvba.metrics import RAW, VIDEO_KEYS
from mvba.metrics.segmentation import segments_at_size
from mvba.metrics.video import ClipScores
from mvba.models.decomposition import concatenated
from mvba.postprocess.linking import MemoryLinker
from mvba.postprocess.tracked import CARRIED, Labels, Tracked, Way, methods_of, tracked_frames
from mvba.predictor import Predictor
from mvba.report.pictures import overlay

Strip = dict[int, Image.Image]
"""Small pictures of a tracked clip, by the number of the frame."""

_SHOWN_FRAMES = range(0, 24, 3)
_SHOWN_CLIPS = 2  # of the first ones, and of the worst


class VideoMetrics(Scoring):
    """Logs video_fg_ari, video_mbo and the other video scores.

    With a `SceneDataModule` whose `frames` is above 1, each validation or test scene is the first
    frame of a clip, and that clip is tracked whole. A LightningModule of your own then needs a
    `forward` as docs/your_model.md describes it.

    With a loader of your own that gives clips and their masks, the `masks` that your step returns
    are scored. They are taken as they are if they have an axis of time, and else they are linked.
    """

    nan_skips = True

    def __init__(self) -> None:
        super().__init__()
        self.baselines: dict[str, LoopScores] = {}  # of the last test, by the way of linking
        self.strips: dict[str, tuple[float, Strip]] = {}  # with the clip's mBO, by its name

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_epoch_start(trainer, pl_module)
        require(
            not self.data or self.data.options.frames > 1,
            "VideoMetrics needs a SceneDataModule whose `frames` is above 1, or a loader of clips",
        )
        self._model = self._model_of(pl_module)
        methods = self.methods()
        self.method = methods[0]
        has_baselines = trainer.testing and self.data
        self.baselines = {x: LoopScores(nan_skips=True) for x in methods[1:] if has_baselines}
        self.strips = {}

        self._ways = [Way(method) for method in (self.method, *self.baselines)]
        steps = self._model and self._model.postprocess.steps(is_video=self.method == CARRIED)
        if steps and trainer.testing:
            self._ways += [Way(way.method, is_raw=True) for way in self._ways]

    def methods(self) -> list[str]:
        """Returns the ways of following objects. The first is the model's own."""
        return methods_of(self._model) if self._model else ["memory"]

    def tracked(self, clip: Clip) -> Iterator[tuple[Item, dict[Way, Labels]]]:
        """Yields each frame of a clip, with its labels under each way of tracking."""
        assert self.data
        options = self.data.options
        return tracked_frames(self._model, clip, options, self._ways)

    def _model_of(self, module: LightningModule) -> Predictor | None:
        """Returns the predictor that tracks the clips, or None where the step's own result is
        scored.
        """
        model = getattr(module, "predictor", None)
        if isinstance(model, Predictor):
            return model
        if not self.data:
            return None

        options = self.data.options
        spec = ComponentSpec("VideoMetrics", class_path_of(type(module)), nn.Module)
        model = wrapped(spec, options.image_size, 2, options.frames, module)
        return Predictor(model, title=spec.title)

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
        if self.data:
            clips = self.data.clips(self.split)
            if not clips:  # they have no masks
                return
            position = batch.position
            rows = [{} if at == FILLER else self._of_clip(clips[at]) for at in position.tolist()]
        else:
            position = batch.position[:: batch.frames]
            rows = self._of_batch(outputs, batch)

        for method, scores in {self.method: self.loop_scores, **self.baselines}.items():
            columns: dict[str, Tensor] = {}
            for way in (way for way in self._ways if way.method == method):
                table = pd.DataFrame([row.get(way, {}) for row in rows], columns=VIDEO_KEYS)
                table = table.add_prefix(RAW if way.is_raw else "")
                columns |= {key: torch.tensor(table[key].to_numpy(float)) for key in table}
            scores.add(columns, position, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_epoch_end(trainer, pl_module)
        for scores in self.baselines.values():
            scores.finish(pl_module, log=False)
        self.strips = {name: x for strips in gather(self.strips) for name, x in strips.items()}
        self._drop_strips()

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def _of_clip(self, clip: Clip) -> dict[Way, dict[str, float]]:
        """Scores one clip. A frame without a mask is tracked through, and not scored."""
        scores: dict[Way, ClipScores] = defaultdict(ClipScores)
        strip = {}
        for number, (item, labels) in enumerate(self.tracked(clip)):
            if number in _SHOWN_FRAMES and self.split == "test":
                strip[number] = overlay(item.image, labels[self._ways[0]])
                strip[number].thumbnail((128, 128))
            for way, segments in labels.items():
                if item.ids is not None:
                    scores[way].add(segments.clip(0), np.where(segments < 0, IGNORE, item.ids))

        computed = {way: scores[way].compute() for way in self._ways}
        self.strips[clip.name] = computed[self._ways[0]]["video_mbo"], strip
        self._drop_strips()
        return computed

    def _drop_strips(self) -> None:
        first = list(self.strips)[:_SHOWN_CLIPS]
        worst = sorted(self.strips, key=lambda name: self.strips[name][0])[:_SHOWN_CLIPS]
        self.strips = {name: self.strips[name] for name in (*first, *worst)}

    def _of_batch(self, outputs: Any, batch: ImageBatch) -> list[dict[Way, dict[str, float]]]:
        """Scores the clips that a loader of the user's gave."""
        require(
            batch.frames > 1 and batch.masks is not None,
            "VideoMetrics needs batches of clips B x T x 3 x H x W, with true masks B x T x H x W",
        )
        assert batch.masks is not None
        step = read_step(outputs, batch)
        rows = []
        for first in range(0, len(batch.images), batch.frames):
            clip = slice(first, first + batch.frames)
            frames = batch.images[clip]
            truth = batch.masks[clip].cpu()
            if self._model:
                tracked = Tracked(self._model, self._ways)(frames)
                found = {way: concatenated(outs).segments for way, outs in tracked.items()}
                labels = {way: segments_at_size(masks, truth) for way, masks in found.items()}
            else:
                segments = segments_at_size(step.out.segments[clip], truth)
                labels = {self._ways[0]: segments if step.has_time else _linked(segments, frames)}
            rows.append({way: _clip_scores(own, truth) for way, own in labels.items()})
        return rows


def _linked(segments: Tensor, frames: Tensor) -> Tensor:
    """Numbers the segments of each frame, T x H x W, by the tracks of the `memory` linker."""
    linker = MemoryLinker()
    tracked = []
    for labels, image in zip(segments, frames.float().cpu(), strict=True):
        values, from_zero = labels.unique(return_inverse=True)
        slot_of_track = linker(from_zero.numpy(), image.numpy(), len(values))
        tracked.append(torch.tensor(slot_of_track).argsort()[from_zero])
    return torch.stack(tracked)


def _clip_scores(segments: Tensor, truth: Tensor) -> dict[str, float]:
    scores = ClipScores()
    from_zero = segments.unique(return_inverse=True)[1]
    for frame_segments, frame_truth in zip(from_zero.numpy(), truth.numpy(), strict=True):
        scores.add(frame_segments, frame_truth)
    return scores.compute()
