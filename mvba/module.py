"""The LightningModule around any model."""

import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from lightning import LightningModule
from torch import Tensor

from datamodules.batches import Batch as SceneBatch
from datamodules.batches import as_floats
from datamodules.sample import Split
from datamodules.scenes import SceneDataModule
from datamodules.utils.draws import stable_hash
from datamodules.utils.errors import require
from mvba import checkpoint as checkpoints
from mvba import compat
from mvba.batch import Batch, as_batch
from mvba.config.effects import unused_keys
from mvba.config.files import Files, read_settings
from mvba.config.options import Config, settings_of
from mvba.config.reading import checked
from mvba.config.resolving import resolve
from mvba.console import progress, warn
from mvba.features import FeatureStore, WithFeatures
from mvba.intervals import gets_row, steps_per_row
from mvba.losses.teacher import pseudo_labels_from
from mvba.mask_choice import choose_masks
from mvba.metrics.image_scores import LoopScores
from mvba.metrics.running_means import RunningMeans
from mvba.models.base import SlotModel, StepShare
from mvba.models.build import build_model
from mvba.models.decomposition import Decomposition
from mvba.nn.layers import full_precision, resize
from mvba.optim import Optimizer, clip_gradients, schedule
from probing.backbones import Backbone
from probing.device import exact_float32

_MODULE_KEYS = (
    *("seed", "model.", "optimizer.", "experimental."),
    *("data.image_size", "data.frames", "trainer.compile"),
)
_SPLITS_BY_STAGE: dict[str, list[Split]] = {"fit": ["train", "val"], "validate": ["val"]}

# Lightning would tell every user of a data module that our hook is the one that runs.
warnings.filterwarnings("ignore", "You have overridden `transfer_batch_to_device` in `LightningM")


class Built(NamedTuple):
    """Stands in for `settings`: a config that needs no resolving, and its model."""

    config: Config
    model: SlotModel


class MVBAModule(LightningModule):
    """Trains and scores any model of the suite, under any Trainer.

    Everything that varies over a run is a function of the seed and the step: the learning rate,
    the weights of the loss, and all noise. So a resume needs only the weights, the optimiser's
    state and the step.

    Args:
        settings: Config keys, as in `{"model.architecture": Net}`. Without a `seed`, it is that
            of `seed_everything`, or else 0.
        config: The shipped configs or YAML files that the settings are laid over.
    """

    def __init__(
        self, settings: Mapping[str, Any] | Built | None = None, config: Files = "fast"
    ) -> None:
        super().__init__()
        built = settings if isinstance(settings, Built) else _build(settings or {}, config)
        self.config = built.config
        self.model = built.model
        self.features: FeatureStore | None = None
        self.save_hyperparameters({"settings": self._settings()})
        self._total_steps = float(self.config.trainer.max_steps)
        # `self.log` takes half a millisecond for each value, which would hold up a GPU. So
        # `mvba train` turns this off, unless a user's callback may read the losses of every step.
        self.logs_each_step = True
        self._running_means = RunningMeans()
        self._validation_loss = LoopScores(["loss"])
        self._step_of_last_batch: int | None = None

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
        checkpoint = checkpoints.read_checkpoint(path)
        stored = checkpoints.stored_config(checkpoint, path, allow_imports)
        config = resolve(checked(settings or {}), start=stored)
        built = Built(config, build_model(config, checkpoint.get("home")))
        kwargs |= {"settings": built, "weights_only": True, "_instantiator": None}
        return super().load_from_checkpoint(path, map_location, **kwargs)

    def forward(self, images: Tensor, slots: int | None = None) -> Decomposition:
        return self.model.decompose(images, slots)

    def as_backbone(self, layers: Sequence[str] | None = None) -> Backbone:
        """How `probing.BindingMonitor` reads this module."""
        return self.model.as_backbone(layers)

    # Data.

    def setup(self, stage: str) -> None:
        precision = self.trainer.precision
        require(
            precision in ("32-true", "16-mixed", "bf16-mixed"),
            f"precision={precision!r}: the weights must stay float32; use a mixed one, or 32",
        )
        if stage == "fit":
            self.model.check_trainable()
        data = self._scene_data()
        if data is None:
            return
        if stage == "fit" and self.trainer.is_global_zero:
            _warn_of_other_data(self.config, data)
        self.model.chunk_size = data.options.eval_batch_size
        data.transform = None
        if self.model.backbone:
            self.features = FeatureStore(self.model, data, self.trainer.strategy.root_device)
            splits = _SPLITS_BY_STAGE.get(stage, ["test"])
            with progress(self.trainer.is_global_zero) as report:
                self.features.fill(splits, self.global_rank, self.trainer.world_size, report)
            self.trainer.strategy.barrier()
            data.transform = self.features.lookup()

    def teardown(self, stage: str) -> None:
        if data := self._scene_data():
            data.transform = None

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Batch:
        """True masks stay where they are, since only the CPU scores them."""

        def moved(x: Tensor) -> Tensor:
            return x.to(device, non_blocking=device.type == "cuda")

        inputs = pseudo_labels = None
        if isinstance(batch, WithFeatures):
            if batch.inputs is not None and not self.model.takes_attention:
                inputs = moved(batch.inputs).float()
            if batch.pseudo_labels is not None:
                pseudo_labels = moved(batch.pseudo_labels)
            batch = batch.scenes
        if isinstance(batch, SceneBatch):
            images = as_floats(moved(batch.pixels))
            return Batch(images, batch.masks, batch.position, inputs, pseudo_labels)
        batch = as_batch(batch)
        return batch._replace(images=batch.images.to(device, torch.float32))

    def inputs_of(self, batch: Batch) -> Tensor:
        """The model's inputs, from the cache or else computed as the cache's are."""
        if batch.inputs is not None:
            return batch.inputs
        with full_precision(batch.images):
            return self.model.prepare(batch.images)

    # Training.

    def on_train_start(self) -> None:
        trainer = self.trainer
        counts_steps = trainer.max_steps > 0 and trainer.max_epochs == -1
        total = trainer.max_steps if counts_steps else trainer.estimated_stepping_batches
        self._total_steps = total if total > 0 else math.inf
        self._follow_schedule()

    def training_step(self, batch: Any, batch_idx: int = 0) -> dict[str, Any]:
        batch = as_batch(batch)
        if self.model.clip_frames > 1:
            self._require_clips(batch)
        passes = self.trainer.accumulate_grad_batches
        part = self.global_rank * passes + batch_idx % passes
        parts = self.trainer.world_size * passes
        share = StepShare(self.global_step, len(batch.images), part, parts)
        losses = self.compute_losses(self.loss_arguments(batch, share))
        self._log_training(losses)
        self._step_of_last_batch = self.global_step
        return {"loss": losses["loss"]}

    def _require_clips(self, batch: Batch) -> None:
        """Or slots would be carried from one unrelated image to the next."""
        data = self._scene_data()
        frames = data.options.frames if data else batch.frames
        require(
            frames == self.model.clip_frames,
            f"data.frames is {self.model.clip_frames} for the module and {frames} for its data; "
            "give the Trainer a data module that agrees, or batches of B x T x 3 x H x W",
        )

    def loss_arguments(self, batch: Batch, share: StepShare) -> dict[str, Tensor]:
        """Gathers all that the model's loss depends on, and seeds the noise of this pass."""
        self.reseed("pixels", share.step)
        arguments = self.model.step_inputs(share)
        self.reseed("noise", share.step, share.part)
        if batch.inputs is None and self.model.backbone and self.model.has_teacher:
            images = resize(batch.images, [self.model.image_size] * 2)
            with full_precision(images):
                inputs, attention = self.model.backbone.with_attention(images)
            pseudo_labels = pseudo_labels_from(attention, self.model.input_size)
            batch = batch._replace(inputs=inputs, pseudo_labels=pseudo_labels)
        if batch.pseudo_labels is not None:
            arguments["pseudo_labels"] = batch.pseudo_labels
        return {"inputs": self.model.target_of(self.inputs_of(batch)), **arguments}

    def compute_losses(self, arguments: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._training_losses(**arguments)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._follow_schedule()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return Optimizer(self, self.config.optimizer)

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clips by `optimizer.clip`, unless the Trainer has a limit of its own."""
        limit = self.config.optimizer.clip if gradient_clip_val is None else gradient_clip_val
        by_value = gradient_clip_algorithm == "value"
        self._log_training({"grad_norm": clip_gradients(optimizer, 0 if by_value else limit)})
        if by_value:
            self.clip_gradients(optimizer, limit, gradient_clip_algorithm)

    def reseed(self, *key: object) -> None:
        seed = stable_hash(self.config.seed, *key)
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            getattr(torch, self.device.type).manual_seed(seed)

    @cached_property
    def _training_losses(self) -> Callable[..., dict[str, Tensor]]:
        function = self.model.training_losses
        return torch.compile(function) if self.config.trainer.compile else function

    def _follow_schedule(self) -> None:
        """A scheduler, or an optimiser of another kind, means that someone else sets the rate."""
        if self.trainer.lr_scheduler_configs:
            return
        factor = schedule(self.global_step, self._total_steps, self.config.optimizer)
        for optimizer in self.trainer.optimizers:
            if isinstance(optimizer, Optimizer):
                optimizer.scale_rates(factor)

    def _log_training(self, values: Mapping[str, Tensor]) -> None:
        """Logs each value's mean over all ranks, and over the steps since the last logged row."""
        stacked = torch.stack([value.detach().float() for value in values.values()])
        over_ranks = dict(zip(values, self.trainer.strategy.reduce(stacked), strict=True))
        means = self._running_means.add(over_ranks, self.global_step, steps_per_row(self.trainer))
        if not (self.logs_each_step or gets_row(self.trainer, self.global_step + 1)):
            return
        has_bar = self.trainer.progress_bar_callback is not None  # a bar makes the step wait
        for name, mean in means.items():
            self.log(f"train/{name}", mean, prog_bar=has_bar and name == "loss", batch_size=1)

    # Validation, test and prediction.

    def on_validation_epoch_start(self) -> None:
        self._validation_loss.reset()
        if self.model.chooses_masks and self.trainer.validating:
            choose_masks(self, self.model, self.decompose_batch)

    def validation_step(
        self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> dict[str, Tensor | None]:
        """Returns the parts of a `Decomposition` and the model's `inputs`, for callbacks."""
        batch = as_batch(batch)
        batch = batch._replace(inputs=self.inputs_of(batch))
        assert batch.inputs is not None
        out = self.decompose_batch(batch)
        target = self.model.target_of(batch.inputs)
        loss = self.model.validation_loss(out, batch.images, target)
        if loss is not None:
            self._validation_loss.add(self, {"loss": loss}, batch.position, dataloader_idx)
        return {**vars(out), "inputs": target}

    def on_validation_epoch_end(self) -> None:
        self._validation_loss.finish(self)

    def on_test_epoch_start(self) -> None:
        self._validation_loss.reset()

    def test_step(
        self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> dict[str, Tensor | None]:
        return self.validation_step(batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self) -> None:
        self._validation_loss.finish(self)

    def predict_step(
        self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> Decomposition:
        return self.decompose_batch(as_batch(batch))

    def decompose_batch(self, batch: Batch) -> Decomposition:
        """What the model makes of a batch, in float32 under any precision."""
        with exact_float32():
            return self.model.decompose_batch(batch.images, batch.inputs)

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        config = self.config
        if self._total_steps < math.inf:
            trainer = replace(config.trainer, max_steps=int(self._total_steps))
            config = replace(config, trainer=trainer)
        checkpoint["format_version"] = checkpoints.CHECKPOINT_VERSION
        checkpoint["config"] = asdict(config)
        if data := self._scene_data():  # so that `mvba evaluate` scores the Trainer's test set
            root = data.options.root and os.path.abspath(Path(data.options.root).expanduser())
            checkpoint["data"] = asdict(replace(data.options, root=root))
        elif self.trainer.train_dataloader is not None:
            checkpoint["data"] = None
        checkpoint.get("hyper_parameters", {})["settings"] = self._settings()
        checkpoint["masks_from"] = self.model.masks_from
        # The row of a step at which training stops is logged, however few steps it has.
        means = RunningMeans() if self.trainer.should_stop else self._running_means
        checkpoint["running_means"] = means.state_dict()
        checkpoint["is_inside_step"] = self._step_of_last_batch == self.global_step
        origin = checkpoints.origin_of(self.model)
        checkpoint |= origin | {"code": checkpoint.get("code", {}) | origin.get("code", {})}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        origin = checkpoints.origin_of(self.model)
        checkpoints.check_origin(origin, checkpoint, quiet=self.global_rank > 0)
        checkpoints.load_mask_choice(self.model, checkpoint)
        if self._trainer is None or self.trainer.state.fn != "fit":
            return
        self._running_means.load_state_dict(compat.running_means_of(checkpoint))
        if "loops" not in checkpoint:
            passes = self.trainer.accumulate_grad_batches
            checkpoint["loops"] = checkpoints.loop_progress(checkpoint["global_step"], passes)
        if checkpoint.get("is_inside_step"):
            warn(
                "this checkpoint was saved between the accumulated passes of one step, so the "
                "resume is not exact; make val_check_interval a multiple of accumulate_grad_batches"
            )

    def _settings(self) -> dict[str, Any]:
        """Each resolved value that acts on this module."""
        unused = unused_keys(self.config)
        return {
            key: value
            for key, value in settings_of(self.config).items()
            if key.startswith(_MODULE_KEYS) and key not in unused
        }

    def _scene_data(self) -> SceneDataModule | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, SceneDataModule) else None


def _build(settings: Mapping[str, Any], files: Files) -> Built:
    given = checked(settings)
    if "seed" not in given and "seed" not in read_settings(files):
        given["seed"] = int(os.environ.get("PL_GLOBAL_SEED", 0))
    config = resolve(given, files)
    acting = (*_MODULE_KEYS, "data.", "trainer.init_from")
    if unused := [key for key in given if not key.startswith(acting)]:
        warn(f"{', '.join(unused)}: of no effect on MVBAModule; your Trainer decides these")
    model = build_model(config)
    if config.trainer.init_from:
        checkpoints.seed_weights(model, config.trainer.init_from)
    return Built(config, model)


def _warn_of_other_data(config: Config, data: SceneDataModule) -> None:
    """The data module decides what is trained on, whatever the module's own config says."""
    for_module = settings_of(config.data)
    for_data = settings_of(data.options)
    defaults = settings_of(Config().data)
    for key in for_module.keys() - {"root", "workers"}:
        if for_module[key] == for_data[key]:
            continue
        difference = (
            f"data.{key} is {for_module[key]} for the module and {for_data[key]} for its data"
        )
        if key == "image_size":
            warn(f"{difference}: images are resized")
        elif for_module[key] != defaults[key]:
            warn(f"{difference}: the data module's holds")
