"""A picture of the first validation scenes, for the loggers that take pictures."""

from typing import Any

from lightning import Callback, LightningModule, Trainer
from PIL.Image import Image

from mvba.callbacks.metrics import parts_of
from mvba.examples import as_examples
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
        if trainer.is_global_zero and (room := _SHOWN - len(self._rows)):
            images, truth, *_ = as_examples(batch)
            out = {name: part[:room] for name, part in parts_of(outputs).items()}
            truth = None if truth is None else truth[:room]
            arrays = picture_arrays(images[:room], out, truth)
            self._rows += scene_rows(arrays)
            self._overlays += [overlays(arrays, row) for row in range(len(arrays["image"]))]

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for logger in trainer.loggers if self._rows and not trainer.sanity_checking else ():
            if hasattr(logger, "log_image"):
                logger.log_image("val/scenes", [contact_sheet(self._rows)], trainer.global_step)
                images, step = [row[0] for row in self._rows], trainer.global_step
                captions = [f"scene {n}, step {step}" for n in range(len(images))]
                logger.log_image("val/masks", images, step, caption=captions, masks=self._overlays)
