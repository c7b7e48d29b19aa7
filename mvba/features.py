"""A frozen backbone's patch features, computed once for each image and kept on disk."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from datamodules.batches import Batch as SceneBatch
from datamodules.batches import as_floats
from datamodules.order import batches_in_order
from datamodules.sample import ENDLESS, Split
from datamodules.scenes import SceneDataModule
from datamodules.utils.draws import stable_hash
from datamodules.utils.files import write_file
from mvba.losses.teacher import pseudo_labels_from
from mvba.models.base import SlotModel
from mvba.nn.frozen import as_channels, joined
from mvba.nn.layers import resize
from probing.features.cache import FeatureCache, Features, cache_folder, read_chunk, write_chunk

_BYTES_IN_MEMORY = 2**30
_IMAGES_AT_ONCE = 16
_PSEUDO_LABELS = "lessons"  # their name in the cache's files


class WithFeatures(NamedTuple):
    """A batch of scenes, with what the cache holds for them."""

    scenes: SceneBatch
    inputs: Tensor | None  # B x C x h x w, in half precision
    pseudo_labels: Tensor | None


@dataclass
class FeatureLookup:
    """Adds cached features to a batch. It holds no model, so a loader's worker can run it."""

    cache: FeatureCache
    bytes_left: int  # for keeping features in memory
    joins_attention: bool = False
    _kept: dict[Path, Features] = field(default_factory=dict)

    def __call__(self, scenes: SceneBatch) -> WithFeatures:
        """If an image is not in the cache, the model is left to compute the whole batch."""
        rows = [self._read(self.cache.path(pixels)) for pixels in scenes.pixels]
        if not all(rows):
            return WithFeatures(scenes, None, None)
        stacked = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
        return WithFeatures(scenes, stacked["patches"], stacked.get(_PSEUDO_LABELS))

    def _read(self, path: Path) -> Features:
        if path in self._kept:
            return self._kept[path]
        features = read_chunk(path) or {}
        attention = features.pop("attention", None)
        if attention is not None and self.joins_attention:
            features["patches"] = joined(features["patches"][None], attention[None])[0]
        if features and self.bytes_left > 0:
            self._kept[path] = features
            self.bytes_left -= features["patches"].nbytes
        return features


class FeatureStore:
    """The cache of one model's backbone, for the scenes of one data module.

    Features are found by an image's pixels, so no loader can be given another image's. For a model
    with a teacher, the backbone's attention and the pseudo-labels are kept beside them.
    """

    def __init__(self, model: SlotModel, data: SceneDataModule, device: torch.device | str) -> None:
        assert model.backbone is not None
        self.frozen = model.backbone
        self.image_size = model.image_size
        self.joins_attention = model.is_guided
        self.keeps_attention = model.has_teacher or model.takes_attention or model.is_guided
        self.data = data
        self.device = device
        self.frozen.backbone.module.to(device)
        identity = f"{self.frozen.backbone.identity()} patches"
        if self.keeps_attention:
            identity += f" and {_PSEUDO_LABELS}"
        if model.image_size != data.options.image_size:
            identity += f" resized to {model.image_size}"
        self._cache = FeatureCache(cache_folder(), identity)

    def lookup(self) -> FeatureLookup:
        share = _BYTES_IN_MEMORY // max(1, self.data.workers)
        return FeatureLookup(self._cache, share, self.joins_attention)

    def inputs_for(self, model: SlotModel, pixels: Tensor) -> Tensor:
        """What a baseline on this backbone takes for 8-bit images B x H x W x 3, on the CPU."""
        rows = self._read_or_embed(pixels)
        if not model.takes_attention:
            return torch.stack([row["patches"] for row in rows]).float()
        return as_channels(torch.stack([row["attention"] for row in rows]).float())

    def fill(
        self,
        splits: Iterable[Split],
        rank: int,
        world_size: int,
        report: Callable[[str, int, int], None],
    ) -> None:
        """Embeds what is missing of this rank's share of each finite split.

        A share that is done leaves a marker, so that a resume does not read every image again.
        """
        for split in splits:
            count = len(self.data.scenes(split))
            share = stable_hash(self.data.identity(), split, rank, world_size)
            marker = self._cache.folder / f"{share:x}.complete"
            if count in (0, ENDLESS) or marker.exists():
                continue
            batches = batches_in_order(count, _IMAGES_AT_ONCE)[rank::world_size]
            for batch in self.data.loader(split, batches, self.data.workers):
                self._read_or_embed(batch.pixels)
                report(f"Embedding {split}", int(batch.position[-1]) + 1, count)
            write_file(marker, "")

    def _read_or_embed(self, pixels: Tensor) -> list[Features]:
        files = [self._cache.path(image) for image in pixels]
        rows = [read_chunk(file) or {} for file in files]
        if all(rows):
            return rows
        fresh = self._embed(as_floats(pixels.to(self.device)))
        for index, file in enumerate(files):
            if not rows[index]:
                rows[index] = {name: values[index] for name, values in fresh.items()}
                write_chunk(file, rows[index])
        return rows

    def _embed(self, images: Tensor) -> Features:
        images = resize(images, (self.image_size, self.image_size))
        if not self.keeps_attention:
            return {"patches": self.frozen(images).half().cpu()}
        patches, attention = self.frozen.with_attention(images)
        attention = attention.cpu()
        return {
            "patches": patches.half().cpu(),
            "attention": attention.half(),
            _PSEUDO_LABELS: pseudo_labels_from(attention, self.frozen.grid_size),
        }
