"""Scores the label maps that another program wrote, as `evaluate --predictions` does."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback

from datamodules.clips import Clip
from datamodules.readers.base import Item
from datamodules.readers.label_files import LabelFiles
from datamodules.scenes import SceneDataModule
from datamodules.utils.errors import require
from mvba.batch import ImageBatch, on_device
from mvba.callbacks.video_metrics import VideoMetrics
from mvba.config.files import Files, read_settings
from mvba.config.options import ARCHITECTURE, INIT_ARGS, merged
from mvba.config.resolving import resolve
from mvba.dotted import Settings
from mvba.evaluation.scoring import Evaluation
from mvba.evaluation.sources import OpenedModel
from mvba.models.base import SlotModel
from mvba.models.decomposition import MAX_SLOTS, from_labels, resized
from mvba.module import MVBAModule
from mvba.module_arguments import Built
from mvba.nn.frozen import FrozenBackbone
from mvba.postprocess.tracked import CARRIED, Labels, Way
from mvba.predictor import BeforeAndAfter, Predictor


class Predictions(SlotModel):
    """Stands for the model that made the label maps. Its slots and backbone are the baselines'.

    With 0 `slots`, the baselines get as many as the label maps have segments at most.
    """

    def __init__(
        self, folder: Path, image_size: int, slots: int, backbone: FrozenBackbone | None
    ) -> None:
        super().__init__(image_size, slots, backbone)
        self.arguments = {}
        self.folder = folder
        self._counts_slots = not slots

    def notice_segments(self, count: int) -> None:
        if self._counts_slots:
            self.slot_count = min(max(self.slot_count, count), MAX_SLOTS)


def open_predictions(
    folder: Path, settings: Settings, configs: Files, slots: int | None
) -> OpenedModel:
    """Wraps another program's predictions as a model that can be scored."""
    is_results_file = folder.is_file() and folder.suffix.lower() == ".json"
    require(
        folder.is_dir() or is_results_file,
        f"--predictions: {folder} is not a folder, nor a JSON file of COCO results",
    )
    asked = merged(read_settings(configs), settings)
    settings = dict(settings)
    backbone_name = settings.pop("model.backbone", asked.get("model.backbone"))
    settings[ARCHITECTURE] = f"{__name__}:{Predictions.__name__}"
    config = resolve(settings | {INIT_ARGS: {"folder": str(folder.absolute())}}, configs)

    size = config.data.image_size
    backbone = FrozenBackbone(backbone_name, size) if backbone_name else None
    model = Predictions(folder, size, slots or config.model.slots or 0, backbone)
    config.model.masks = "decoder"
    return OpenedModel(
        Predictor(model.eval(), title="the predictions"), config, asked=asked, allows_imports=True
    )


def evaluation_of_predictions(built: Built, data: SceneDataModule) -> Evaluation:
    """Scores such predictions on the test split."""
    model = built.predictor.model
    assert isinstance(model, Predictions)
    is_video = data.options.frames > 1
    require(data.batch("test", [0]).masks is not None, "--predictions: the data has no true masks")
    require(
        not (is_video and data.options.is_synthetic), "--predictions: videos must be stored ones"
    )
    require(
        not (is_video and built.predictor.postprocess.steps(is_video)),
        "--predictions: those of videos are scored as they are, without --postprocess",
    )
    files = LabelFiles(model.folder, data.stored, len(data.scenes("test")), data.options)
    return Evaluation(_PredictionModule(built, data, files), data, _PredictedTracks(files))


class _PredictionModule(MVBAModule):
    """Its result for a test scene is what that scene's file holds."""

    def __init__(self, built: Built, data: SceneDataModule, files: LabelFiles) -> None:
        super().__init__(built)
        self.files = files
        scenes = data.scenes("test")
        self.rows = getattr(scenes, "rows", range(len(scenes)))  # of each position in the split

    def configure_callbacks(self) -> list[Callback]:
        """Returns no callbacks.

        Label maps have no features to cache, and no known training images.
        """
        return []

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> ImageBatch:
        return on_device(batch, device)

    def before_and_after(self, batch: ImageBatch, with_raw: bool = True) -> BeforeAndAfter:
        rows = [self.rows[position] for position in batch.position.tolist()]
        labels = torch.from_numpy(np.stack(list(map(self.files.as_scored, rows))))
        found = from_labels(labels.to(batch.images.device))
        self.model.notice_segments(found.masks.shape[1])

        # The labels stay at the size of the true masks, which may be finer than the images.
        raw = replace(resized(found, batch.images.shape[2:]), labels=found.labels)
        if not self.predictor.postprocess.fits_masks:
            return BeforeAndAfter(raw, raw)
        refined = self.predictor.refine(batch.images, found, found)
        return BeforeAndAfter(raw, refined.refined)


class _PredictedTracks(VideoMetrics):
    """Scores clips by their files, in which a label stands for one object throughout."""

    def __init__(self, files: LabelFiles) -> None:
        super().__init__()
        self.files = files

    def methods(self) -> list[str]:
        return [CARRIED]

    def tracked(self, clip: Clip) -> Iterator[tuple[Item, dict[Way, Labels]]]:
        number_of: dict[int, int] = {}  # from 0, for each label in the files
        for row, item in zip(clip.rows, clip.frames(), strict=True):
            if item.ids is None:  # it is not scored, so it needs no file
                continue
            labels, is_seen = self.files.over_image(row, item.image.size)
            values, places = np.unique(labels, return_inverse=True)
            numbers = [number_of.setdefault(value, len(number_of)) for value in values.tolist()]
            yield item, {Way(CARRIED): np.where(is_seen, np.array(numbers)[places], -1)}
