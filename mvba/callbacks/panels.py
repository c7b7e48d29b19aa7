"""A picture of the first validation scenes, for the loggers that take pictures."""

from typing import Any

from lightning import Callback, LightningModule, Trainer
from PIL.Image import Image

from mvba.batch import as_batch
from mvba.callbacks.metrics import read_step
from mvba.models.decomposition import map_parts
from mvba.report.pictures import contact_sheet, overlays, picture_arrays, scene_rows

_SHOWN = 6


class ScenePanels(Callback):
    """Logs val/scenes (input, reconstruction, true masks, segments and each slot) and val/masks."""

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._rows: list[list[Image]] = []
        self._overlays: list[dict[str, Any]] = []

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        room = _SHOWN - len(self._rows)
        if trainer.is_global_zero and room:
            batch = as_batch(batch)
            images, truth, *_ = batch
            out = map_parts(read_step(outputs, batch).out, lambda part: part[:room])
            truth = None if truth is None else truth[:room]
            arrays = picture_arrays(images[:room], out, truth)
            self._rows += scene_rows(arrays)
            self._overlays += [overlays(arrays, row) for row in range(len(arrays["image"]))]

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._rows or trainer.sanity_checking:
            return
        step = trainer.global_step
        images = [row[0] for row in self._rows]
        captions = [f"scene {number}, step {step}" for number in range(len(images))]
        for logger in trainer.loggers:
            if hasattr(logger, "log_image"):
                logger.log_image("val/scenes", [contact_sheet(self._rows)], step)
                logger.log_image("val/masks", images, step, caption=captions, masks=self._overlays)
