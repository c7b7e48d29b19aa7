"""The LightningModule around the model."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from lightning import LightningModule
from torch import Tensor

from datamodules.batches import Batch, as_floats
from datamodules.sample import Split
from datamodules.scenes import SceneDataModule
from datamodules.support.draws import stable_hash
from datamodules.support.errors import require
from mvba import checkpoint as stored
from mvba.config.effects import idle_keys
from mvba.config.options import Config, settings_of
from mvba.config.reading import checked
from mvba.config.resolving import Files, config_layers, resolve
from mvba.console import progress, warn
from mvba.counters import start_at
from mvba.examples import Examples, as_examples
from mvba.features import FeatureStore
from mvba.metrics.segmentation import at_size, segmentation_scores
from mvba.metrics.tally import Tally
from mvba.model.frozen import FrozenBackbone
from mvba.model.network import MVBA
from mvba.model.objective import objective
from mvba.model.outputs import Decomposition
from mvba.optimizer import Optimizer, clip_gradients, schedule
from probing.backbones import Backbone
from probing.device import exact_float32

_OWN_KEYS = ("seed", "model.", "optimizer.", "experimental.", "data.image_size", "trainer.compile")
_SPLITS: dict[str, list[Split]] = {"fit": ["train", "val"], "validate": ["val"]}

# Lightning would tell every user of a data module that our hook is the one that runs.
warnings.filterwarnings("ignore", "You have overridden `transfer_batch_to_device` in `LightningM")


class Built(NamedTuple):
    """In place of `settings`: a config that needs no resolving, and its model."""

    config: Config
    model: MVBA


class MVBAModule(LightningModule):
    """An MVBA model under any Trainer.

    Everything that varies over a run is a function of (seed, step): the learning rate, the costs'
    ramp and all noise. So weights, optimiser state and the step are all that a resume needs.

    Args:
        settings: Config keys, as in `{"model.variant": "baseline"}`. Without a `seed`, it is that
            of `seed_everything`, or else 0.
        config: The shipped configs or YAML files that the settings are laid over.
    """

    logs_each_step = True  # `mvba train` logs means over steps instead
    grad_norm: Tensor | None = None  # of the last step, before clipping

    def __init__(
        self, settings: Mapping[str, Any] | Built | None = None, config: Files = "fast"
    ) -> None:
        super().__init__()
        self.config, self.model = (
            settings if isinstance(settings, Built) else _build(settings, config)
        )
        self.save_hyperparameters({"settings": self._settings()})
        self._loss, self._total_steps = Tally(["loss"]), float(self.config.trainer.max_steps)
        self._merits = Tally(["decoder", "attention"], nan_skips=True)
        self._features: FeatureStore | None = None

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
        """Opens what `mvba.load` does, with `settings` laid over the stored ones.

        A stage of your own needs `allow_imports=True`, since that runs the file that it names.
        """
        path = stored.checkpoint_file(checkpoint_path)
        checkpoint = stored.read_checkpoint(path)
        config = stored.stored_config(checkpoint, path, allow_imports)
        config = resolve(checked(settings or {}), start=config)
        built = Built(config, stored.build_model(config, checkpoint.get("home")))
        kwargs |= {"settings": built, "weights_only": True, "_instantiator": None}
        return super().load_from_checkpoint(path, map_location, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        """Lightning notes each hook's name here, 40 times a step: spare it nn.Module's checks."""
        if (value is None or type(value) is str) and name in vars(self):
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def forward(self, images: Tensor, slots: int | None = None) -> Decomposition:
        return self.model.decompose(images, slots)

    def as_backbone(self) -> Backbone:
        """How `probing.BindingMonitor` reads this module."""
        return self.model.as_backbone()

    def training_step(self, batch: Any, batch_idx: int = 0) -> dict[str, Any]:
        examples, recipe, step = as_examples(batch), self.config.experimental, self.global_step
        passes, size = self.trainer.accumulate_grad_batches, len(examples.images)
        part, jitter = self.global_rank * passes + batch_idx % passes, None
        if recipe.pixels:
            # Drawn for the global batch, so that a scene's pixels do not depend on its device.
            self._reseed("pixels", step)
            whole = size * passes * self.trainer.world_size
            jitter = torch.rand(whole, recipe.pixels, device=self.device).split(size)[part]
        self._reseed("noise", step, part)
        ramp = torch.full((), min(1.0, step / recipe.cost_ramp), device=self.device)
        inputs, lessons = examples.inputs, examples.lessons
        if inputs is None:
            with torch.autocast(self.device.type, enabled=False):  # as stored features are made
                inputs, lessons = self.model.with_lessons(examples.images)
        figures = self.step_on(inputs, jitter, ramp, lessons)
        detached = {name: x.detach() if x.requires_grad else x for name, x in figures.items()}
        for name, value in detached.items() if self.logs_each_step else ():
            self.log(f"train/{name}", value, prog_bar=name == "loss", batch_size=size)
        return {"loss": figures["loss"], "figures": detached}

    def step_on(
        self, inputs: Tensor, jitter: Tensor | None, ramp: Tensor, lessons: Tensor | None
    ) -> dict[str, Tensor]:
        return self._objective(self.model, inputs, jitter, ramp, lessons)

    def validation_step(
        self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> dict[str, Tensor | None]:
        """The parts of a `Decomposition`, and the model's `inputs`, for the callbacks to score.

        The loss is the squared error alone, in the units of the inputs.
        """
        examples = as_examples(batch)
        inputs, out = self._decoded(examples)
        if self.config.model.masks == "auto" and examples.masks is not None:
            truth, merits = examples.masks.cpu(), {}
            for source in self._merits.keys:
                found = at_size(self.model.with_masks(out, examples.images, source).masks, truth)
                scores = segmentation_scores(found, truth)
                merits[source] = scores["fg_ari"] + scores["mbo"]
            self._merits.add(self, merits, examples.position, dataloader_idx)
        out = self.model.with_masks(out, examples.images)
        if out.reconstruction is None:
            error = out.features - inputs  # type: ignore[operator]
        else:
            error = (out.reconstruction - examples.images) / self.model.std
        loss = {"loss": error.square().mean((1, 2, 3))}
        self._loss.add(self, loss, examples.position, dataloader_idx)
        return {**vars(out), "inputs": inputs}

    def test_step(
        self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> dict[str, Tensor | None]:
        return self.validation_step(batch, batch_idx, dataloader_idx)

    def predict_step(
        self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> Decomposition:
        return self.decompose_examples(as_examples(batch))[1]

    def decompose_examples(self, examples: Examples) -> tuple[Tensor, Decomposition]:
        """The model's inputs and what it makes of them, in float32 under any precision."""
        inputs, out = self._decoded(examples)
        return inputs, self.model.with_masks(out, examples.images)

    def _decoded(self, examples: Examples) -> tuple[Tensor, Decomposition]:
        size = examples.images.shape[2], examples.images.shape[3]
        with torch.no_grad(), exact_float32():
            inputs = self.inputs_of(examples)
            return inputs, self.model.decompose_prepared(inputs, lambda ready: ready, size)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return Optimizer(self, self.config.optimizer)

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """By `optimizer.clip`, unless the Trainer has a limit of its own."""
        limit = self.config.optimizer.clip if gradient_clip_val is None else gradient_clip_val
        by_value = gradient_clip_algorithm == "value"
        self.grad_norm = clip_gradients(optimizer, 0 if by_value else limit)
        if by_value:
            self.clip_gradients(optimizer, limit, gradient_clip_algorithm)
        if self.logs_each_step:
            self.log("train/grad_norm", self.grad_norm, batch_size=1)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Examples:
        """True masks stay where they are: only the CPU scores them."""
        if not isinstance(batch, Batch):
            examples = as_examples(batch)
            return examples._replace(images=examples.images.to(device, torch.float32))
        found = self._features(batch.pixels) if self._features else {}
        images = as_floats(batch.pixels.to(device, non_blocking=device.type == "cuda"))
        return Examples(
            images, batch.masks, batch.position, **{key: x.to(device) for key, x in found.items()}
        )

    def setup(self, stage: str) -> None:
        precision, data = self.trainer.precision, self._data()
        require(
            precision in ("32-true", "16-mixed", "bf16-mixed"),
            f"precision={precision!r}: the weights must stay float32; use a mixed one, or 32",
        )
        if data and stage == "fit" and self.trainer.is_global_zero:
            _compare_data(self.config, data)
        if data and isinstance(self.model.backbone, FrozenBackbone):
            data.keeps_on_device = False  # features are found by the pixels' hash
            device = self.trainer.strategy.root_device
            self._features = FeatureStore(self.model.backbone, device, self.model.is_taught)
            place = self.global_rank, self.trainer.world_size
            with progress(self.trainer.is_global_zero) as report:
                self._features.fill(data, _SPLITS.get(stage, ["test"]), place, report)
            self.trainer.strategy.barrier()

    def on_train_start(self) -> None:
        trainer = self.trainer
        by_steps = trainer.max_steps > 0 and trainer.max_epochs == -1
        total = trainer.max_steps if by_steps else trainer.estimated_stepping_batches
        self._total_steps = total if total > 0 else float("inf")
        self._set_rates()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._set_rates()

    def on_validation_epoch_start(self) -> None:
        self._loss.reset()

    def on_validation_epoch_end(self) -> None:
        self._loss.close(self)
        self._merits.close(self, log=False)
        if self.trainer.validating and self._merits.table.size:
            self.model.masks_from = self._merits.table.mean().idxmax()

    on_test_epoch_start, on_test_epoch_end = on_validation_epoch_start, on_validation_epoch_end

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        config = self.config
        if self._total_steps < float("inf"):
            config = replace(
                config, trainer=replace(config.trainer, max_steps=int(self._total_steps))
            )
        checkpoint |= {"format_version": stored.CHECKPOINT_VERSION, "config": asdict(config)}
        if data := self._data():  # so that `mvba evaluate` scores the Trainer's test set
            root = data.options.root and os.path.abspath(Path(data.options.root).expanduser())
            checkpoint["data"] = asdict(replace(data.options, root=root))
        elif self._trainer and self.trainer.train_dataloader is not None:
            checkpoint["data"] = None
        checkpoint.get("hyper_parameters", {})["settings"] = self._settings()
        checkpoint["masks_from"] = self.model.masks_from
        origin = stored.origin_of(self.model)
        checkpoint |= origin | {"code": checkpoint.get("code", {}) | origin.get("code", {})}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        is_fitting = self._trainer is not None and self.trainer.state.fn == "fit"
        stored.check_origin(stored.origin_of(self.model), checkpoint, quiet=self.global_rank > 0)
        stored.load_choices(self.model, checkpoint)
        if is_fitting and "loops" not in checkpoint:
            start_at(self.trainer, checkpoint["global_step"])

    @cached_property
    def _objective(self) -> Any:
        return torch.compile(objective) if self.config.trainer.compile else objective

    def _settings(self) -> dict[str, Any]:
        """Each resolved value that acts on this module."""
        idle, values = idle_keys(self.config), settings_of(self.config)
        return {k: v for k, v in values.items() if k.startswith(_OWN_KEYS) and k not in idle}

    def _data(self) -> SceneDataModule | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, SceneDataModule) else None

    def inputs_of(self, examples: Examples) -> Tensor:
        if examples.inputs is not None:
            return examples.inputs
        with torch.autocast(self.device.type, enabled=False):  # as stored features are made
            return self.model.prepare(examples.images)

    def attention_of(self, batch: Batch) -> Tensor:
        """The backbone's, B x N x N, as the teacher gets it."""
        assert self._features is not None
        return self._features.attention(batch.pixels)

    def _set_rates(self) -> None:
        factor = schedule(self.global_step, self._total_steps, self.config.optimizer)
        for optimizer in self.trainer.optimizers:
            if isinstance(optimizer, Optimizer):  # a subclass may bring its own
                optimizer.scale_rates(factor)

    def _reseed(self, *key: object) -> None:
        seed = stable_hash(self.config.seed, *key)
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            getattr(torch, self.device.type).manual_seed(seed)


def _build(settings: Mapping[str, Any] | None, files: Files) -> Built:
    given = checked(settings or {})
    if not any("seed" in layer for layer in [given, *dict(config_layers(files)).values()]):
        given["seed"] = int(os.environ.get("PL_GLOBAL_SEED", 0))
    config = resolve(given, files)
    if idle := [k for k in given if not k.startswith((*_OWN_KEYS, "data.", "trainer.init_from"))]:
        warn(f"{', '.join(idle)}: of no effect on MVBAModule; your Trainer decides these")
    model = stored.build_model(config)
    if config.trainer.init_from:
        stored.seed_weights(model, config.trainer.init_from)
    return Built(config, model)


def _compare_data(config: Config, data: SceneDataModule) -> None:
    """The data module decides what is trained on, whatever the module's own config says."""
    own, usual, theirs = map(settings_of, (config.data, Config().data, data.options))
    for key in own.keys() - {"root", "workers"}:
        if own[key] != theirs[key] and (own[key] != usual[key] or key == "image_size"):
            result = "images are resized" if key == "image_size" else "the data module's holds"
            warn(
                f"data.{key} is {own[key]} for the module and {theirs[key]} for its data: {result}"
            )
