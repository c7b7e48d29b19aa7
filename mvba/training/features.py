"""A frozen backbone's patch features as the model's input and target, as in DINOSAUR."""

import math
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules.errors import InputError, require
from datamodules.module import SceneDataModule
from datamodules.scene import Split
from mvba.console import Counter
from probing.backbones import open_backbone
from probing.cache import FeatureCache, cache_folder, read_chunk, write_chunk

_KEPT_BYTES = 2**30


class FrozenBackbone:
    """Images in [0, 1] -> the last layer's patches, B x C x h x w, each scaled to unit variance.

    It is no nn.Module, so checkpoints hold only its name and a digest of its weights.
    """

    def __init__(self, name: str, image_size: int, digest: str | None = None) -> None:
        self.backbone = open_backbone(name)
        self.digest = self.backbone.weights_digest()
        require(
            digest in (None, self.digest),
            f"model.backbone: {name} no longer has the weights that this model was trained on",
        )
        _, self.channels, self.side, _ = self(torch.zeros(1, 3, image_size, image_size)).shape
        require(
            self.side >= 4,
            f"data.image_size: {name} gives only {self.side} x {self.side} patches at "
            f"{image_size} pixels; use larger images",
        )

    def __call__(self, images: Tensor) -> Tensor:
        self.backbone.module.to(images.device)
        patches = list(self.backbone.run(images).values())[-1].patches.float()
        patches = F.layer_norm(patches, patches.shape[2:])
        # Rounded as the cache stores them, so that cached and fresh features are the same.
        return patches.half().float().mT.unflatten(2, (math.isqrt(patches.shape[1]), -1))


def cache_features(
    frozen: FrozenBackbone, data: SceneDataModule, device: str
) -> dict[Split, Callable[[Tensor], Tensor]]:
    """Embeds each finite split once, a file for each image. Returns readers by position."""
    frozen.backbone.module.to(device)
    cache = FeatureCache(cache_folder(), f"{frozen.backbone.identity()} patches")
    splits: list[Split] = ["val", "test"]
    if data.stored or data.options.train_scenes is not None:
        splits.insert(0, "train")
    progress = Counter()
    return {split: _cache_split(frozen, cache, data, split, device, progress) for split in splits}


def _cache_split(
    frozen: FrozenBackbone,
    cache: FeatureCache,
    data: SceneDataModule,
    split: Split,
    device: str,
    progress: Counter,
) -> Callable[[Tensor], Tensor]:
    paths: list[Path] = []
    count = len(data.scenes(split))
    for first in range(0, count, 16):
        batch = data.batch(split, range(count)[first : first + 16])
        files = [cache.path(pixels) for pixels in batch.pixels]
        if missing := [row for row, file in enumerate(files) if read_chunk(file) is None]:
            fresh = frozen(batch.images.to(device)).half().cpu()
            for row in missing:
                write_chunk(files[row], {"patches": fresh[row]})
        paths += files
        progress(f"Embedding {split}", len(paths), count)

    @lru_cache(maxsize=_KEPT_BYTES // (2 * frozen.channels * frozen.side**2))
    def read(position: int) -> Tensor:
        if (found := read_chunk(paths[position])) is None:
            raise InputError(f"{paths[position]}: this cached feature file is gone; resume the run")
        return found["patches"]

    return lambda positions: torch.stack([read(at) for at in positions.tolist()]).float()
