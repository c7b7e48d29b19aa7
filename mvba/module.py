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
import torch._functorch.config
from lightning import LightningModule
from torch import Tensor

from datamodules.batches import Batch as SceneBatch
from datamodules.batches import as_floats
from datamodules.order import EpochBatches, StepBatches
from datamodules.readers.signatures import joined
from datamodules.sample import Split
from datamodules.scenes import SceneDataModule
from datamodules.utils.draws import stable_hash
from datamodules.utils.errors import require
from mvba.callbacks.intervals import gets_row, steps_per_row
from mvba.callbacks.loop_scores import LoopScores
from mvba.callbacks.mask_choice import choose_masks
from mvba.config.effects import acting_settings
from mvba.config.files import Files, read_settings
from mvba.config.options import Config, settings_of
from mvba.config.reading import checked, with_whole_paths
from mvba.config.resolving import resolve
from mvba.metrics.running_means import RunningMeans
from mvba.migrate.results import upgrade_checkpoint
from mvba.models.base import Inputs, SlotModel, rows_of
from mvba.models.build import build_model
from mvba.models.decomposition import Decomposition
from mvba.models.feature_store import FeatureStore, WithInputs, in_float32
from mvba.models.own_optimizer import counted_in_batches, own_optimizer
from mvba.nn.layers import full_precision
from mvba.nn.weights import seed_all, seeded
from mvba.optim import Optimizer, clip_gradients, schedule
from mvba.postprocess.refined import BeforeAndAfter
from mvba.report.console import progress, warn
from mvba.training import checkpoint as checkpoints
from mvba.training.batch import Batch, as_batch, with_padding_marked
from mvba.training.fine_tuning import resolve_new_run
from probing.backbones import Backbone
from probing.device import exact_float32

Loss = Callable[[Inputs, Tensor, Tensor], dict[str, Tensor]]

_MODULE_KEYS = (
    *("seed", "model.", "optimizer.", "postprocess"),
    *("data.image_size", "data.frames", "trainer.compile", "trainer.val_loss"),
)
_SPLITS_BY_STAGE: dict[str, list[Split]] = {"fit": ["train", "val"], "validate": ["val"]}

# Lightning would tell every user of a data module that our hook is the one that runs.
warnings.filterwarnings("ignore", "You have overridden `transfer_batch_to_device` in `LightningM")


class Built(NamedTuple):
    """Stands in for `settings`: a config that needs no resolving, and its model."""

    config: Config
    model: SlotModel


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
        settings: Config keys, as in `{"model.architecture": Net}`. Without a `seed`, it is that
            of `seed_everything`, or else 0.
        config: The shipped configs or YAML files that the settings are laid over.
    """

    def __init__(
        self, settings: Mapping[str, Any] | Built | None = None, config: Files = ()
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
        self.logs_test_loss = True  # an evaluation has no use for it
        self._running_means = RunningMeans()
        self._validation_loss = LoopScores()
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
        if stage == "fit" and data.stored:
            trained_on = [self.model.training_images, data.training_images()]
            self.model.training_images = joined(trained_on)
        if stage == "test":
            data.leave_out_leaks(self.model.training_images)
        self.model.chunk_size = data.options.eval_batch_size
        data.transform = None
        data.in_place_of_reading = None
        if self.model.backbone:
            self.features = FeatureStore(self.model, data, self.trainer.strategy.root_device)
            splits = _SPLITS_BY_STAGE.get(stage, ["test"])
            if "crop" in data.options.augment:  # then a training scene is a new image each time
                splits = [split for split in splits if split != "train"]
            with progress(self.trainer.is_global_zero) as report:
                self.features.fill(splits, self.global_rank, self.trainer.world_size, report)
            self.trainer.strategy.barrier()
            lookup = self.features.lookup()
            data.transform = lookup
            if "train" in splits and not data.fits("train") and data.options.root:
                lookup.training_files = self.features.files_of("train", self.trainer.world_size)
                data.in_place_of_reading = lookup.by_position

    def teardown(self, stage: str) -> None:
        if data := self._scene_data():
            data.transform = None
            data.in_place_of_reading = None

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Batch:
        """True masks stay where they are, since only the CPU scores them."""

        def moved(x: Tensor) -> Tensor:
            return x.to(device, non_blocking=device.type == "cuda")

        inputs = None
        if isinstance(batch, WithInputs):
            batch, cached = batch
            inputs = cached and in_float32({name: moved(x) for name, x in cached.items()})

        if isinstance(batch, SceneBatch):
            return Batch(as_floats(moved(batch.pixels)), batch.masks, batch.position, inputs)

        batch = as_batch(batch)
        return batch._replace(images=batch.images.to(device, torch.float32))

    def inputs_of(self, batch: Batch) -> Inputs:
        """The model's inputs, from the cache or else computed as the cache's are."""
        if batch.inputs is not None:
            return batch.inputs
        with full_precision(batch.images):
            return self.model.inputs_from(batch.images)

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
        share = StepShare(self.global_step, part, parts)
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
        # The draws are made for the whole step, so that a scene's do not depend on its device.
        self.reseed("pixels", share.step)
        count = len(batch.images)
        draws = torch.rand(share.parts * count, self.model.draws_per_image, device=self.device)
        self.reseed("noise", share.step, share.part)
        return {
            **self.inputs_of(batch),
            "step": torch.full((), share.step, device=self.device),
            "draws": draws.split(count)[share.part],
        }

    def compute_losses(self, arguments: dict[str, Tensor]) -> dict[str, Tensor]:
        return losses_of(self._loss, arguments)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._follow_schedule()

    def configure_optimizers(self) -> Any:
        own = own_optimizer(self.model) if self.config.optimizer.name == "auto" else None
        if own is None:
            return Optimizer(self, self.config.optimizer)

        schedulers = own.schedulers
        data = self._scene_data() if self._trainer else None
        if data and isinstance(order := data.order, StepBatches):
            passes = self.trainer.accumulate_grad_batches
            steps_per_epoch = len(EpochBatches(order.order)) // passes
            interval = int(self.trainer.val_check_interval or 1)
            schedulers = [
                counted_in_batches(x, passes, steps_per_epoch, interval) for x in schedulers
            ]
        return [own.optimizer], schedulers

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
        seed_all(stable_hash(self.config.seed, *key), self.device)

    @cached_property
    def _loss(self) -> Loss:
        if not self.config.trainer.compile:
            return self.model.loss
        # Lightning runs the backward pass outside autocast, and torch.compile assumes the opposite.
        outside_autocast = torch._functorch.config.patch(backward_pass_autocast="off")
        return outside_autocast(torch.compile(self.model.loss))  # type: ignore[no-any-return]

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
        detached = {name: value.detach().float() for name, value in values.items()}
        means = self._running_means.add(detached, self.global_step, steps_per_row(self.trainer))
        if gets_row(
            self.trainer, self.global_step + 1
        ):  # only then do the ranks wait for each other
            means = self._over_ranks(means)
        elif not self.logs_each_step:
            return
        has_bar = self.trainer.progress_bar_callback is not None  # a bar makes the step wait
        for name, mean in means.items():
            self.log(f"train/{name}", mean, prog_bar=has_bar and name == "loss", batch_size=1)

    def _over_ranks(self, values: Mapping[str, Tensor | float]) -> dict[str, Tensor]:
        if not values:
            return {}
        stacked = torch.stack([torch.as_tensor(x, device=self.device) for x in values.values()])
        return dict(zip(values, self.trainer.strategy.reduce(stacked), strict=True))

    # Validation, test and prediction.

    def on_validation_epoch_start(self) -> None:
        self._validation_loss.reset()
        if self.model.chooses_masks and self.trainer.validating:
            choose_masks(self, self.model, self.decompose_batch)

    def validation_step(
        self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> dict[str, Any]:
        """Returns the parts of a `Decomposition`, for callbacks.

        `inputs` is what the model rebuilds. `raw` is the result without post-processing, if any
        was applied.
        """
        batch = as_batch(batch)
        inputs = self.inputs_of(batch)
        batch = batch._replace(inputs=inputs)
        raw, out = self.before_and_after(batch)
        if self.model.has_loss and (self.logs_test_loss or not self.trainer.testing):
            position = with_padding_marked(batch, self.trainer, batch_idx, dataloader_idx).position
            self._validation_loss.add(self._losses_of(batch, out), position, dataloader_idx)
        return {**vars(out), "inputs": inputs["image"], "raw": None if raw is out else raw}

    def _losses_of(self, batch: Batch, out: Decomposition) -> dict[str, Tensor]:
        """The loss of each validation or test scene.

        It is taken as at the run's last step. A term that grows with the step would otherwise make
        an early checkpoint look best.
        """
        inputs = self.inputs_of(batch)
        is_rebuilt = out.reconstruction is not None or out.features is not None
        if self.config.trainer.val_loss == "error" and is_rebuilt:
            target = (
                inputs["image"] if self.model.backbone else self.model.standardise(batch.images)
            )
            return {"loss": (self.model.rebuilt_inputs(out) - target).square().mean((1, 2, 3))}

        frames = self.model.clip_frames
        data = self._scene_data()
        if frames > 1:
            self._require_clips(batch)
        if frames > 1 and data:  # a scene is only the first frame of its clip
            pixels = data.first_frames("test" if self.trainer.testing else "val", batch.position)
            inputs = self.inputs_of(Batch(as_floats(pixels.to(self.device)), None, batch.position))

        count = len(inputs["image"])
        batch_size = (data.options if data else self.config.data).batch_size
        size = frames * max(1, batch_size // frames)
        losses = []
        with self.model.inference(), exact_float32(), seeded(0, "validation", self.device):
            # Every scene gets the same draws, so that its loss does not depend on its batch.
            draws = torch.rand(self.model.draws_per_image).to(self.device)
            step = torch.full((), self._last_step, device=self.device)
            for first in range(0, count, size):
                some_inputs = rows_of(inputs, slice(first, first + size))
                rows = len(some_inputs["image"])
                loss = self.model.loss(some_inputs, step, draws.expand(rows, -1))["loss"]
                losses.append(loss.expand(rows))

        rows_per_scene = count // len(batch.images)  # above 1 where a scene stands for a clip
        return {"loss": torch.cat(losses)[::rows_per_scene]}

    @property
    def _last_step(self) -> int:
        has_end = self._total_steps < math.inf
        return int(self._total_steps) if has_end else self.config.trainer.max_steps

    def on_validation_epoch_end(self) -> None:
        self._validation_loss.finish(self)

    def on_test_epoch_start(self) -> None:
        self._validation_loss.reset()

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> dict[str, Any]:
        return self.validation_step(batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self) -> None:
        self._validation_loss.finish(self)

    def predict_step(
        self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> Decomposition:
        return self.decompose_batch(as_batch(batch))

    def decompose_batch(self, batch: Batch) -> Decomposition:
        return self.before_and_after(batch, with_raw=False).refined

    def before_and_after(self, batch: Batch, with_raw: bool = True) -> BeforeAndAfter:
        """What the model makes of a batch, in float32 under any precision."""
        with exact_float32():
            return self.model.before_and_after(batch.images, batch.inputs, with_raw)

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = replace(self.config.trainer, max_steps=self._last_step)
        config = replace(self.config, trainer=trainer)
        checkpoint["format_version"] = checkpoints.CHECKPOINT_VERSION
        checkpoint["config"] = asdict(config)
        if data := self._scene_data():  # so that `mvba evaluate` scores the Trainer's test set
            checkpoint["data"] = asdict(with_whole_paths(data.options))
        elif self.trainer.train_dataloader is not None:
            checkpoint["data"] = None
        checkpoint.get("hyper_parameters", {})["settings"] = self._settings()
        if self.model.training_images is not None:
            checkpoint["training_images"] = torch.from_numpy(self.model.training_images)
        checkpoint["masks_from"] = self.model.masks_from
        # The row of a step at which training stops is logged, however few steps it has.
        means = RunningMeans() if self.trainer.should_stop else self._running_means
        sums = {name: float(total) for name, total in self._over_ranks(means.sums).items()}
        checkpoint["running_means"] = means.state_dict() | {"sums": sums}
        checkpoint["is_inside_step"] = self._step_of_last_batch == self.global_step
        origin = checkpoints.origin_of(self.model)
        checkpoint |= origin | {"code": checkpoint.get("code", {}) | origin.get("code", {})}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade_checkpoint(checkpoint)
        checkpoints.load_training_images(self.model, checkpoint)
        origin = checkpoints.origin_of(self.model)
        checkpoints.check_origin(origin, checkpoint, quiet=self.global_rank > 0)
        checkpoints.load_mask_choice(self.model, checkpoint)
        if self._trainer is None or self.trainer.state.fn != "fit":
            return
        self._running_means.load_state_dict(checkpoint["running_means"])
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
        settings = acting_settings(self.config)
        return {key: value for key, value in settings.items() if key.startswith(_MODULE_KEYS)}

    def _scene_data(self) -> SceneDataModule | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, SceneDataModule) else None


def losses_of(loss: Loss, arguments: dict[str, Tensor]) -> dict[str, Tensor]:
    """Calls a model's loss with what `loss_arguments` gathered."""
    inputs = dict(arguments)
    step = inputs.pop("step")
    draws = inputs.pop("draws")
    return loss(inputs, step, draws)


def _build(settings: Mapping[str, Any], files: Files) -> Built:
    given = checked(settings)
    if "seed" not in given and "seed" not in read_settings(files):
        given["seed"] = int(os.environ.get("PL_GLOBAL_SEED", 0))
    config = resolve_new_run(given, files)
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
