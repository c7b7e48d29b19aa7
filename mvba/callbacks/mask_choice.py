"""Chooses between the decoder's masks and the attention's, for `model.masks: auto`."""

from collections.abc import Callable
from itertools import islice

import torch
from lightning import LightningModule

from datamodules.batches import FILLER
from mvba.metrics.segmentation import segmentation_scores, segments_at_size
from mvba.models.base import SlotModel
from mvba.models.decomposition import Decomposition
from mvba.training.batch import Batch

_SOURCES = ("decoder", "attention")


def choose_masks(
    module: LightningModule, model: SlotModel, decompose: Callable[[Batch], Decomposition]
) -> None:
    """Sets `model.masks_from` to the source with the higher FG-ARI + mBO on the validation set.

    It runs before validation scores anything, so that a checkpoint has the score it was kept for.
    """
    trainer = module.trainer
    loader = trainer.val_dataloaders
    if isinstance(loader, dict):
        loader = list(loader.values())
    if isinstance(loader, list | tuple):
        loader = loader[0]
    limit = trainer.num_val_batches[0]
    previous = model.masks_from
    totals = torch.zeros(len(_SOURCES))
    for loaded in islice(loader or (), limit if isinstance(limit, int) else None):
        batch = module.transfer_batch_to_device(loaded, module.device, 0)
        if batch.masks is None:
            continue
        truth = batch.masks.cpu()
        for index, source in enumerate(_SOURCES):
            model.masks_from = source
            scores = segmentation_scores(segments_at_size(decompose(batch).segments, truth), truth)
            totals[index] += (scores["fg_ari"] + scores["mbo"])[batch.position != FILLER].nansum()
    totals = trainer.strategy.reduce(totals.to(module.device))
    model.masks_from = _SOURCES[int(totals.argmax())] if totals.any() else previous
