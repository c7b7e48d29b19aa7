"""Logs the model's own loss on the validation and test scenes."""

from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from datamodules.batches import as_floats
from mvba.batch import ImageBatch, as_batch, require_clips, scene_data, with_padding_marked
from mvba.callbacks.loop_scores import LoopScores
from mvba.models.base import has
from mvba.nn.weights import seeded
from mvba.predictor import rows_of
from probing.device import exact_float32


class ValidationLoss(Callback):
    """Logs val/loss, and test/loss if `on_test` is set.

    The loss is taken as at the run's last step. A term that grows with the step would otherwise
    make an early checkpoint look best.
    """

    def __init__(self, on_test: bool) -> None:
        self.on_test = on_test
        self._scores = LoopScores()

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._scores.reset()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if trainer.testing and not self.on_test:
            return
        batch = with_padding_marked(as_batch(batch), trainer, batch_idx, dataloader_idx)
        is_reconstructed = any(outputs.get(x) is not None for x in ("reconstruction", "features"))
        with pl_module.predictor.inference(), exact_float32():
            if pl_module.config.trainer.val_loss == "error" and is_reconstructed:
                losses = _squared_errors(pl_module.model, batch, outputs)
            else:
                losses = _training_losses(trainer, pl_module, batch)
        self._scores.add({"loss": losses}, batch.position, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._scores.finish(pl_module)

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end


def _squared_errors(model: Any, batch: ImageBatch, outputs: Any) -> Tensor:
    """Returns each image's error, in the units that the model reconstructs."""
    estimate = outputs["features"] if model.backbone else model.prepare(outputs["reconstruction"])
    errors: Tensor = (estimate - model.prepare(batch.inputs)).square().mean((1, 2, 3))
    return errors


def _training_losses(trainer: Trainer, module: Any, batch: ImageBatch) -> Tensor:
    """Returns each scene's loss, which is that of the training-sized batch that it falls in."""
    model = module.model
    frames = model.clip_frames
    data = scene_data(trainer)
    require_clips(frames, batch, trainer)
    inputs = batch.inputs
    count = len(batch.images)
    if frames > 1 and data:  # a scene is only the first frame of its clip
        pixels = data.first_frames("test" if trainer.testing else "val", batch.position)
        inputs = module.predictor.inputs_for(as_floats(pixels.to(module.device)))
        count = len(pixels)

    batch_size = (data.options if data else module.config.data).batch_size
    size = frames * max(1, batch_size // frames)
    losses = []
    with seeded(0, "validation", module.device):
        # Every scene gets the same random numbers, so that its loss does not depend on its batch.
        numbers = (
            model.random_numbers(1).to(module.device) if has(model, "random_numbers") else None
        )
        step = torch.full((), module.last_step, device=module.device)
        for first in range(0, count, size):
            rows = min(size, count - first)
            further = {} if numbers is None else {"random_numbers": numbers.expand(rows, -1)}
            loss = model.loss(rows_of(inputs, slice(first, first + size)), step, **further)["loss"]
            losses.append(loss.expand(rows))

    rows_per_scene = count // len(batch.images)  # above 1 where a scene stands for a clip
    return torch.cat(losses)[::rows_per_scene]
