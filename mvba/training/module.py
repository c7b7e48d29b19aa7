"""The LightningModule around the model."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from datamodules.draws import stable_hash
from datamodules.module import Batch
from mvba.config import Config
from mvba.model.network import MVBA
from mvba.model.objective import objective
from mvba.training.checkpoint import CHECKPOINT_VERSION
from mvba.training.optimizer import Optimizer, schedule


class MVBAModule(LightningModule):
    """Everything that varies over a run is a function of (seed, step): the learning rate, the
    costs' ramp and all noise. So weights, optimiser state and the step are all that resume needs.
    """

    def __init__(self, model: MVBA, config: Config) -> None:
        super().__init__()
        self.model, self.config = model, config
        self.cached_inputs: Callable[[Tensor], Tensor] | None = None  # by position in `train`
        self._objective = torch.compile(objective) if config.trainer.compile else objective

    def configure_optimizers(self) -> Optimizer:
        self._optimizer = Optimizer(self.model, self.config.optimizer)
        return self._optimizer

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> tuple[Batch, Any]:
        inputs = self.cached_inputs(batch.position) if self.cached_inputs else None
        return batch._replace(masks=None), inputs  # training never sees true masks

    def training_step(self, pair: tuple[Batch, Tensor | None], batch_idx: int) -> dict[str, Tensor]:
        (batch, inputs), config, step = pair, self.config, self.global_step
        recipe, passes = config.experimental, config.trainer.accumulate
        part = self.global_rank * passes + batch_idx % passes
        self._optimizer.scale_rates(schedule(step, config.trainer.max_steps, config.optimizer))
        jitter = None
        if recipe.pixels:
            # Drawn for the global batch, so that a scene's pixels do not depend on its device.
            self._reseed("pixels", step)
            jitter = torch.rand(config.data.batch_size, recipe.pixels, device=self.device)
            jitter = jitter.split(len(batch.position))[part]
        self._reseed("noise", step, part)
        ramp = torch.full((), min(1.0, step / recipe.cost_ramp), device=self.device)
        inputs = self.model.prepare(batch.images) if inputs is None else inputs
        return self.step_on(inputs, jitter, ramp)

    def step_on(self, inputs: Tensor, jitter: Tensor | None, ramp: Tensor) -> dict[str, Tensor]:
        loss = self._objective(self.model, inputs, jitter, ramp)
        return {"loss": loss.total, "figures": torch.stack(loss).detach()}

    def _reseed(self, *key: object) -> None:
        seed = stable_hash(self.config.seed, *key)
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            getattr(torch, self.device.type).manual_seed(seed)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Lightning's count of batches would tie the checkpoint to one `accumulate` and make it
        # skip into an epoch; our sampler starts from the step alone.
        del checkpoint["loops"]
        checkpoint |= {"format_version": CHECKPOINT_VERSION, "config": asdict(self.config)}
        if self.model.backbone:
            checkpoint["backbone_digest"] = self.model.backbone.digest

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        progress = self.trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress
        progress.optimizer.step.total.completed = checkpoint["global_step"]
