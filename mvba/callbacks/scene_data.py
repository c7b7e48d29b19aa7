"""Fits a `SceneDataModule` and the model that is trained or tested on it to each other."""

from typing import Any

from lightning import Callback, Trainer

from datamodules.sample import Split
from datamodules.scenes import SceneDataModule
from mvba.batch import scene_data
from mvba.config.options import Config, settings_of
from mvba.console import progress, warn
from mvba.storage.feature_store import FeatureStore

_SPLITS_BY_STAGE: dict[str, list[Split]] = {"fit": ["train", "val"], "validate": ["val"]}


class TrainingImages(Callback):
    """Records which images the model is trained on, and keeps them out of its test."""

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        data = scene_data(trainer)
        if data and stage == "fit" and trainer.is_global_zero:
            _warn_of_other_data(pl_module.config, data)
        if data and stage == "fit" and data.stored:
            pl_module.predictor.add_training_images(data.training_images())
        if data and stage == "test":
            data.leave_out_leaks(pl_module.predictor.training_images)


class FeatureCaching(Callback):
    """Embeds each scene once with the model's frozen backbone, and has the loaders read that."""

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        data = scene_data(trainer)
        if data is None:
            return
        data.read_through(None)
        store = FeatureStore(pl_module.model, data, trainer.strategy.root_device)
        splits = _SPLITS_BY_STAGE.get(stage, ["test"])
        if "crop" in data.options.augment:  # then a training scene is a new image each time
            splits = [split for split in splits if split != "train"]
        with progress(trainer.is_global_zero) as report:
            store.fill(splits, trainer.global_rank, trainer.world_size, report)
        trainer.strategy.barrier()

        skips_images = "train" in splits and not data.fits("train") and data.options.root
        lookup = store.lookup(store.files_of("train", trainer.world_size) if skips_images else {})
        data.read_through(lookup, lookup.by_position if skips_images else None)

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if data := scene_data(trainer):
            data.read_through(None)


def _warn_of_other_data(config: Config, data: SceneDataModule) -> None:
    """Warns where the module's config differs from the data module, which decides what is trained
    on.
    """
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
