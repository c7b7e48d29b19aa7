"""The inputs of a model on a frozen backbone, computed once for each image and kept on disk."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from datamodules.augment import is_mirrored
from datamodules.batches import Batch as SceneBatch
from datamodules.batches import as_floats
from datamodules.order import Positions, batches_in_order
from datamodules.sample import ENDLESS, Split
from datamodules.scenes import SceneDataModule
from datamodules.utils.files import cache_folder, read_json, write_json
from datamodules.utils.random_streams import stable_hash
from mvba.models.base import SlotModel
from probing.backbones.digests import source_digest
from probing.features.cache import FeatureCache, Features, read_chunk, write_chunk

_BYTES_IN_MEMORY = 2**30
_IMAGES_AT_ONCE = 16


class WithFeatures(NamedTuple):
    """A batch of scenes, with what the cache holds for them. Its floats are in half precision."""

    scenes: SceneBatch
    features: Features | None


@dataclass
class FeatureLookup:
    """Adds cached inputs to a batch. It holds no model, so a loader's worker can run it."""

    cache: FeatureCache
    bytes_left: int  # for keeping features in memory
    # By each scene's position: its file, and if training flips scenes, that of its mirror image.
    training_files: dict[int, list[str]] = field(default_factory=dict)
    _kept: dict[Path, Features] = field(default_factory=dict)

    def __call__(self, scenes: SceneBatch) -> WithFeatures:
        """Adds the cached features to a batch.

        If an image is not in the cache, the model is left to compute the whole batch.
        """
        rows = [self._read(self.cache.path(pixels)) for pixels in scenes.pixels]
        return WithFeatures(scenes, _stacked(rows) if all(rows) else None)

    def by_position(self, positions: Positions) -> WithFeatures | None:
        """Returns a training batch for which no image is decoded. Its images have no pixels."""
        frames = len(positions) // len(positions.keys)
        rows = []
        for number, position in enumerate(positions):
            names = self.training_files.get(position)
            if not names:
                return None
            name = names[0]
            has_mirror_image = len(names) == 2
            if has_mirror_image and is_mirrored(positions.keys[number // frames]):
                name = names[1]
            rows.append(self._read(self.cache.folder / name))
        if not all(rows):
            return None
        no_pixels = torch.empty(len(rows), 0, 0, 3, dtype=torch.uint8)
        return WithFeatures(SceneBatch(torch.tensor(positions), no_pixels, None), _stacked(rows))

    def _read(self, path: Path) -> Features:
        if path in self._kept:
            return self._kept[path]

        features = read_chunk(path) or {}
        if features and self.bytes_left > 0:
            self._kept[path] = features
            self.bytes_left -= sum(values.nbytes for values in features.values())
        return features


class FeatureStore:
    """Caches `model.embed` for the scenes of one data module.

    Features are found by an image's pixels, so no loader can be given another image's. Models whose
    inputs have the same names on the same backbone share them.
    """

    def __init__(self, model: SlotModel, data: SceneDataModule, device: torch.device | str) -> None:
        assert model.backbone is not None
        self.model = model
        self.data = data
        self.device = device
        backbone = model.backbone.backbone
        backbone.module.to(device)
        size = model.image_size
        names = sorted(model.embed(torch.zeros(1, 3, size, size, device=device)))
        # An edit to a model's trainable layers should not cost hours of embedding.
        code = source_digest("mvba/nn/frozen.py", "mvba/losses/*.py")
        self._cache = FeatureCache(cache_folder(), repr([backbone.identity(), code, names, size]))

    def lookup(self, training_files: dict[int, list[str]]) -> FeatureLookup:
        bytes_for_each_worker = _BYTES_IN_MEMORY // max(1, self.data.workers)
        return FeatureLookup(self._cache, bytes_for_each_worker, training_files)

    def features_for(self, pixels: Tensor) -> Features:
        """Returns the inputs of 8-bit images B x H x W x 3, on the CPU."""
        return in_float32(_stacked(self._read_or_embed(pixels)))

    def fill(
        self,
        splits: Iterable[Split],
        rank: int,
        world_size: int,
        report: Callable[[str, int, int], None],
    ) -> None:
        """Embeds what is missing of this rank's share of the scenes that will be read.

        It keeps an index of them, so that a resume does not read every image again.
        """
        for split in splits:
            if len(self.data.scenes(split)) in (0, ENDLESS):
                continue
            index = self._indices(split, world_size)[rank]
            known = _read_index(index)
            share = [x for x in self.data.reached(split) if x % world_size == rank]
            missing = [position for position in share if position not in known]
            if not missing:
                continue

            batches = batches_in_order(len(missing), _IMAGES_AT_ONCE)
            batches = [[missing[number] for number in numbers] for numbers in batches]
            names: dict[int, list[str]] = {}
            for batch in self.data.loader(split, batches, self.data.workers):
                names |= self._embed(batch, self._has_mirror_images(split))
                report(f"Embedding {split}", len(names), len(missing))
            # It is read again, since another run may have added to it meanwhile.
            write_json(index, _read_index(index) | names)

    def _embed(self, batch: SceneBatch, with_mirror_images: bool) -> dict[int, list[str]]:
        """Returns the names of each scene's files."""
        views = [batch.pixels, batch.pixels.flip(2)] if with_mirror_images else [batch.pixels]
        for pixels in views:
            self._read_or_embed(pixels)
        return {
            position: [self._cache.path(pixels[row]).name for pixels in views]
            for row, position in enumerate(batch.position.tolist())
        }

    def files_of(self, split: Split, world_size: int) -> dict[int, list[str]]:
        """Returns each scene's files in the cache, as far as `fill` has run where this rank can see
        it.
        """
        shares = map(_read_index, self._indices(split, world_size))
        return {position: names for share in shares for position, names in share.items()}

    def _has_mirror_images(self, split: Split) -> bool:
        return split == "train" and "flip" in self.data.options.augment

    def _indices(self, split: Split, world_size: int) -> list[Path]:
        """Returns each rank's index file.

        They have other names once an image's file has been written to.
        """
        times = self.data.stored.image_times(split) if self.data.stored else []
        has_mirror_images = self._has_mirror_images(split)
        key = stable_hash(self.data.identity(), times, split, has_mirror_images, world_size)
        return [self._cache.folder / f"{key:x}-{rank}.json" for rank in range(world_size)]

    def _read_or_embed(self, pixels: Tensor) -> list[Features]:
        files = [self._cache.path(image) for image in pixels]
        rows = [read_chunk(file) or {} for file in files]
        if all(rows):
            return rows

        inputs = self.model.embed(as_floats(pixels.to(self.device)))
        fresh = {
            name: (x.half() if x.is_floating_point() else x).cpu() for name, x in inputs.items()
        }
        for index, file in enumerate(files):
            if not rows[index]:
                rows[index] = {name: values[index] for name, values in fresh.items()}
                write_chunk(file, rows[index])
        return rows


def _read_index(path: Path) -> dict[int, list[str]]:
    stored = read_json(path, 2**31) if path.exists() else {}
    return {int(position): names for position, names in stored.items()}


def in_float32(inputs: Features) -> Features:
    """Converts the floating-point features to float32."""
    return {name: x.float() if x.is_floating_point() else x for name, x in inputs.items()}


def _stacked(rows: list[Features]) -> Features:
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
