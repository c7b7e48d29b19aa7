"""Any loader's batch, in the one form that the module and the callbacks work on."""

from typing import Any, NamedTuple

import torch
from lightning import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torch.utils.data import DistributedSampler

from datamodules.batches import FILLER, as_floats
from datamodules.batches import Batch as SceneBatch
from datamodules.sample import image_and_mask
from datamodules.scenes import SceneDataModule
from datamodules.utils.errors import require
from mvba.images import checked_images
from mvba.models.base import Features, Inputs
from mvba.storage.feature_store import WithFeatures, in_float32


class ImageBatch(NamedTuple):
    """Holds a batch as the module and the callbacks read it."""

    images: Tensor  # B x 3 x H x W in [0, 1]
    masks: Tensor | None  # B x H x W, the true ones. Training never looks at them.
    position: Tensor  # B: each scene's index in its split; all 0 from a loader of the user's
    features: Features | None = None  # the images' embedding, for a model on a backbone
    frames: int = 1  # of each clip, if a loader of the user's gave B x T x 3 x H x W

    @property
    def inputs(self) -> Inputs:
        """What the model is given."""
        return self.features or self.images


def as_batch(batch: Any) -> ImageBatch:
    """Takes a batch of scenes, images alone, (images, masks), or a mapping of `image` and `mask`.

    Class labels in the place of masks, as torchvision's data sets give them, are left out.
    Clips, B x T x 3 x H x W, become BT images.
    """
    if isinstance(batch, ImageBatch):
        return batch
    if isinstance(batch, SceneBatch):
        return ImageBatch(batch.images, batch.masks, batch.position)
    images, masks = image_and_mask(batch)
    require(
        isinstance(images, Tensor),
        "a batch must be images, (images, masks), or a mapping with `image` and `mask`",
    )
    if images.ndim == 5:
        masks = masks.flatten(0, 1) if isinstance(masks, Tensor) and masks.ndim >= 4 else None
        return as_batch((images.flatten(0, 1), masks))._replace(frames=images.shape[1])
    images = checked_images(images)
    position = torch.zeros(len(images), dtype=torch.long)
    if not isinstance(masks, Tensor) or masks.ndim < 3:
        return ImageBatch(images, None, position)
    masks = masks.squeeze(1)
    expected = (len(images), *images.shape[2:])
    require(
        masks.shape == expected and not masks.is_floating_point(),
        f"masks must be whole numbers of shape {expected}, not {masks.dtype} {tuple(masks.shape)}",
    )
    return ImageBatch(images, masks, position)


def on_device(batch: Any, device: torch.device) -> ImageBatch:
    """Moves any loader's batch. True masks stay where they are, since only the CPU scores them."""

    def moved(x: Tensor) -> Tensor:
        return x.to(device, non_blocking=device.type == "cuda")

    features = None
    if isinstance(batch, WithFeatures):
        batch, cached = batch
        features = cached and in_float32({name: moved(x) for name, x in cached.items()})
    if isinstance(batch, SceneBatch):
        return ImageBatch(as_floats(moved(batch.pixels)), batch.masks, batch.position, features)

    converted = as_batch(batch)
    return converted._replace(images=converted.images.to(device, torch.float32))


def scene_data(trainer: Trainer) -> SceneDataModule | None:
    """Returns the Trainer's data module, if it is ours."""
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, SceneDataModule) else None


def require_clips(clip_frames: int, batch: ImageBatch, trainer: Trainer) -> None:
    """Raises if a video model is given loose images. It would carry slots from one to the next."""
    data = scene_data(trainer)
    frames = data.options.frames if data else batch.frames
    require(
        clip_frames in (1, frames),
        f"data.frames is {clip_frames} for the module and {frames} for its data; "
        "give the Trainer a data module that agrees, or batches of B x T x 3 x H x W",
    )


def with_padding_marked(
    batch: ImageBatch, trainer: Trainer, batch_idx: int, loader_idx: int
) -> ImageBatch:
    """Marks as fillers the repeated images with which Lightning pads a user's loader under DDP."""
    if trainer.world_size == 1:
        return batch
    loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    batches = getattr(CombinedLoader(loaders).flattened[loader_idx], "batch_sampler", None)
    sampler = getattr(batches, "sampler", None)
    if not isinstance(sampler, DistributedSampler):
        return batch

    unpadded = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    left_of_those = max(0, unpadded - batch_idx * batches.batch_size)  # type: ignore[union-attr]
    position = batch.position.clone()
    position[left_of_those * batch.frames :] = FILLER
    return batch._replace(position=position)
