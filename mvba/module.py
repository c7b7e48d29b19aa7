"""The LightningModule around any model: its steps, and its optimiser."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch._functorch.config
from lightning import Callback, LightningModule
from torch import Tensor, nn

from datamodules.utils.errors import require
from datamodules.utils.random_streams import stable_hash
from mvba.batch import ImageBatch, as_batch, on_device, require_clips, scene_data
from mvba.building.build import gives_attention
from mvba.building.own_optimizer import long_epoch_of, own_optimizer
from mvba.callbacks.mask_choice import MaskChoice
from mvba.callbacks.scene_data import FeatureCaching, TrainingImages
from mvba.callbacks.training_log import TrainingLog
from mvba.callbacks.validation_loss import ValidationLoss
from mvba.config.files import Files
from mvba.config.reading import data_with_absolute_paths
from mvba.models.base import has
from mvba.models.decomposition import Decomposition
from mvba.module_arguments import Built, built_from, built_from_checkpoint, module_settings
from mvba.nn.weights import seed_all
from mvba.optim import Optimizer, clip_gradients, schedule
from mvba.plain import without_numpy
from mvba.predictor import BeforeAndAfter, Predictor
from mvba.storage import checkpoint as checkpoints
from probing.backbones import Backbone
from probing.device import exact_float32

Loss = Callable[..., dict[str, Tensor]]

# Lightning would tell every user of a data module that our hook is the one that runs.
warnings.filterwarnings("ignore", "You have overridden `transfer_batch_to_device` in `LightningM")


class StepShare(NamedTuple):
    """One pass's share of an optimiser step, which devices and accumulation may divide."""

    step: int
    part: int = 0  # the number of this pass, over all devices
    parts: int = 1


class MVBAModule(LightningModule):
    """Trains and scores any model of the suite, under any Trainer.

    Everything that varies over a run is a function of the seed and the step: the learning rate,
    the weights of the loss, and all noise. So a resume needs only the weights, the optimiser's
    state and the step.

    Args:
        settings: A model, such as `MVBA()`; or config keys that describe one, as in
            `{"model.variant": "baseline"}`. Without a `seed`, it is that of `seed_everything`, or
            else 0.
        config: The shipped configs or YAML files that give all else, such as the optimiser.
    """

    predictor: Predictor

    def __init__(
        self, settings: nn.Module | Mapping[str, Any] | Built | None = None, config: Files = "fast"
    ) -> None:
        super().__init__()
        built = settings if isinstance(settings, Built) else built_from(settings, config)
        self.config = built.config
        self.model: Any = built.predictor.model
        vars(self)["predictor"] = built.predictor  # not as a child, since it shares the weights
        self.lacks_arguments = built.lacks_arguments
        self.training_log = TrainingLog(built.logs_each_step)
        self._callbacks = self._own_callbacks(built)
        self._total_steps = float(self.config.trainer.max_steps)
        self.save_hyperparameters({"settings": module_settings(self.config)})

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: Any = "cpu",
        *,
        settings: Mapping[str, Any] | None = None,
        allow_imports: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Opens whatever `mvba.load` does, with `settings` laid over the stored ones.

        A class of your own needs `allow_imports=True`, since that runs the file that it names.
        """
        path = checkpoints.checkpoint_file(checkpoint_path)
        built = built_from_checkpoint(path, settings or {}, allow_imports)
        kwargs |= {"settings": built, "weights_only": True, "_instantiator": None}
        return super().load_from_checkpoint(path, map_location, **kwargs)

    def forward(self, images: Tensor, slots: int | None = None) -> Decomposition:
        """Splits images B x 3 x H x W in [0, 1] into `slots` slots, or the model's own number."""
        return self.predictor.decompose(images, slots)

    def as_backbone(self, layers: Sequence[str] | None = None) -> Backbone:
        """Returns the model as `probing.BindingMonitor` reads it."""
        return self.predictor.as_backbone(layers)

    # Set-up.

    def _own_callbacks(self, built: Built) -> list[Callback]:
        callbacks: list[Callback] = [TrainingImages()]
        if self.model.backbone:
            callbacks.append(FeatureCaching())
        if self.config.model.masks == "auto" and gives_attention(self.predictor):
            callbacks.append(MaskChoice())
        if has(self.model, "loss"):
            callbacks.append(ValidationLoss(built.logs_test_loss))
        return callbacks

    def configure_callbacks(self) -> list[Callback]:
        attached = self.trainer.callbacks  # type: ignore[attr-defined]
        return [callback for callback in self._callbacks if callback not in attached]

    def setup(self, stage: str) -> None:
        precision = self.trainer.precision
        require(
            precision in ("32-true", "16-mixed", "bf16-mixed"),
            f"precision={precision!r}: the weights must stay float32; use a mixed one, or 32",
        )
        if stage == "fit":
            self.predictor.check_trainable()

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> ImageBatch:
        batch = on_device(batch, device)
        if self.model.backbone and batch.features is None:
            return batch._replace(features=self.model.embed(batch.images))  # type: ignore[no-any-return]
        return batch  # type: ignore[no-any-return]

    # Training.

    def on_train_start(self) -> None:
        trainer = self.trainer
        counts_steps = trainer.max_steps > 0 and trainer.max_epochs == -1
        total = trainer.max_steps if counts_steps else trainer.estimated_stepping_batches
        self._total_steps = total if total > 0 else math.inf
        self._follow_schedule()

    @property
    def last_step(self) -> int:
        """The step at which training will end."""
        has_end = self._total_steps < math.inf
        return int(self._total_steps) if has_end else self.config.trainer.max_steps

    def training_step(self, batch: Any, batch_idx: int = 0) -> dict[str, Any]:
        batch = as_batch(batch)
        require_clips(self.model.clip_frames, batch, self.trainer)
        passes = self.trainer.accumulate_grad_batches
        part = self.global_rank * passes + batch_idx % passes
        share = StepShare(self.global_step, part, self.trainer.world_size * passes)
        losses = self.compute_losses(self.loss_arguments(batch, share))
        self.training_log.add(self, losses)
        return {"loss": losses["loss"]}

    def loss_arguments(self, batch: ImageBatch, share: StepShare) -> dict[str, Tensor]:
        """Gathers the tensors that the loss depends on, and seeds the noise of this pass."""
        arguments = dict(batch.features or {"images": batch.images})
        arguments["step"] = torch.full((), share.step, device=self.device)
        if has(self.model, "random_numbers"):
            # They are drawn for the whole step, so that a scene's do not depend on its device.
            self.reseed("pixels", share.step)
            count = len(batch.images)
            numbers = self.model.random_numbers(share.parts * count, self.device)
            arguments["random_numbers"] = numbers.split(count)[share.part]
        self.reseed("noise", share.step, share.part)
        return arguments

    def compute_losses(self, arguments: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the model's loss terms by name."""
        return losses_of(self._loss, arguments)

    def reseed(self, *key: object) -> None:
        """Seeds the random generators from the run's seed and this key, such as the step."""
        seed_all(stable_hash(self.config.seed, *key), self.device)

    @cached_property
    def _loss(self) -> Loss:
        loss: Loss = self.model.loss
        if not self.config.trainer.compile:
            return loss
        # Lightning runs the backward pass outside autocast, and torch.compile assumes the opposite.
        outside_autocast = torch._functorch.config.patch(backward_pass_autocast="off")
        return outside_autocast(torch.compile(loss))  # type: ignore[no-any-return]

    # The optimiser.

    def configure_optimizers(self) -> Any:
        if self.config.optimizer.name != "auto" or not has(self.model, "configure_optimizers"):
            return Optimizer(self, self.config.optimizer)
        own = own_optimizer(self.predictor, long_epoch_of(self._trainer) or self._trainer)
        return [own.optimizer], own.schedulers

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clips by `optimizer.clip`, unless the Trainer has a limit of its own."""
        limit = self.config.optimizer.clip if gradient_clip_val is None else gradient_clip_val
        by_value = gradient_clip_algorithm == "value"
        norm = clip_gradients(optimizer, 0 if by_value else limit)
        self.training_log.add(self, {"grad_norm": norm})
        if by_value:
            self.clip_gradients(optimizer, limit, gradient_clip_algorithm)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._follow_schedule()

    def _follow_schedule(self) -> None:
        """Sets the learning rate, unless there is a scheduler or an optimiser of another kind."""
        if self.trainer.lr_scheduler_configs:
            return
        factor = schedule(self.global_step, self._total_steps, self.config.optimizer)
        for optimizer in self.trainer.optimizers:
            if isinstance(optimizer, Optimizer):
                optimizer.scale_rates(factor)

    # Validation, test and prediction.

    def validation_step(
        self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> dict[str, Any]:
        """Returns the parts of a `Decomposition`, for callbacks.

        `inputs` is the patch features that the model reconstructs, if it has a backbone. `raw` is
        the result without post-processing, if any was applied.
        """
        batch = as_batch(batch)
        raw, out = self.before_and_after(batch)
        patches = batch.features["patches"] if batch.features else None
        return {**vars(out), "inputs": patches, "raw": None if raw is out else raw}

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> dict[str, Any]:
        return self.validation_step(batch, batch_idx, dataloader_idx)

    def predict_step(
        self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> Decomposition:
        return self.before_and_after(as_batch(batch), with_raw=False).refined

    def before_and_after(self, batch: ImageBatch, with_raw: bool = True) -> BeforeAndAfter:
        """Returns what the model makes of a batch, in float32 under any precision."""
        data = self._trainer and scene_data(self._trainer)
        at_once = data.options.eval_batch_size if data else None
        with exact_float32():
            return self.predictor.before_and_after(batch.images, batch.features, with_raw, at_once)

    # Checkpoints. A callback would be left out of those that hold only weights.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        config = replace(
            self.config, trainer=replace(self.config.trainer, max_steps=self.last_step)
        )
        records = checkpoints.records_of(self.predictor, config)
        checkpoint |= records | {"code": checkpoint.get("code", {}) | records.get("code", {})}
        checkpoint |= self.training_log.state(self) | {"lacks_arguments": self.lacks_arguments}
        checkpoint.get("hyper_parameters", {})["settings"] = module_settings(self.config)
        if data := scene_data(
            self.trainer
        ):  # so that `mvba evaluate` scores the Trainer's test set
            checkpoint["data"] = asdict(data_with_absolute_paths(data.options))
        elif self.trainer.train_dataloader is not None:
            checkpoint["data"] = None
        checkpoint |= without_numpy(checkpoint)  # such as a learning rate from a user's schedule

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.admit(checkpoint, "the checkpoint")  # Lightning has read the file itself
        checkpoints.load_records(self.predictor, checkpoint, self.config)
        origin = checkpoints.origin_of(self.predictor)
        checkpoints.check_origin(origin, checkpoint, quiet=self.global_rank > 0)
        if self._trainer is None or self.trainer.state.fn != "fit":
            return
        self.training_log.resume(checkpoint)
        passes = self.trainer.accumulate_grad_batches
        checkpoint.setdefault("loops", checkpoints.loop_progress(checkpoint["global_step"], passes))


def losses_of(loss: Loss, arguments: dict[str, Tensor]) -> dict[str, Tensor]:
    """Calls a model's loss with what `loss_arguments` gathered."""
    inputs = dict(arguments)
    further = {name: inputs.pop(name) for name in ("step", "random_numbers") if name in inputs}
    return loss(inputs.get("images", inputs), **further)
