"""Chooses between the decoder's masks and the attention's, for `model.masks: auto`."""

from itertools import islice
from typing import Any

import torch
from lightning import Callback, Trainer

from datamodules.batches import FILLER
from mvba.metrics.segmentation import segmentation_scores, segments_at_size

_SOURCES = ("decoder", "attention")


class MaskChoice(Callback):
    """Takes the masks from the source with the higher FG-ARI + mBO on the validation set.

    It acts before validation scores anything, so that a checkpoint has the score it was kept for.
    """

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.validating:
            return
        loader = trainer.val_dataloaders
        if isinstance(loader, dict):
            loader = list(loader.values())
        if isinstance(loader, list | tuple):
            loader = loader[0]
        limit = trainer.num_val_batches[0]
        predictor = pl_module.predictor
        previous = predictor.masks_from
        totals = torch.zeros(len(_SOURCES))
        for loaded in islice(loader or (), limit if isinstance(limit, int) else None):
            batch = pl_module.transfer_batch_to_device(loaded, pl_module.device, 0)
            if batch.masks is None:
                continue
            truth = batch.masks.cpu()
            for index, source in enumerate(_SOURCES):
                predictor.take_masks_from(source)
                segments = segments_at_size(pl_module.predict_step(batch).segments, truth)
                scores = segmentation_scores(segments, truth)
                totals[index] += (scores["fg_ari"] + scores["mbo"])[
                    batch.position != FILLER
                ].nansum()
        totals = trainer.strategy.reduce(totals.to(pl_module.device))
        predictor.take_masks_from(_SOURCES[int(totals.argmax())] if totals.any() else previous)
