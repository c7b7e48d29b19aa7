"""A frozen backbone's patch features, computed once for each image and kept on disk."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from datamodules.batches import as_floats
from datamodules.sample import ENDLESS, Split
from datamodules.scenes import SceneDataModule
from mvba.model.frozen import FrozenBackbone
from mvba.model.teacher import lessons_from
from probing.features.cache import FeatureCache, Features, cache_folder, read_chunk, write_chunk

_KEPT_BYTES = 2**30


class FeatureStore:
    """Features are found by an image's pixels, so no loader can be given another image's.

    With `is_taught`, the backbone's attention and the teacher's labels are kept beside them.
    """

    def __init__(self, frozen: FrozenBackbone, device: torch.device, is_taught: bool) -> None:
        self.frozen, self.device, self.is_taught = frozen, device, is_taught
        frozen.backbone.module.to(device)
        kind = "patches" + " and lessons" * is_taught
        self._cache = FeatureCache(cache_folder(), f"{frozen.backbone.identity()} {kind}")
        self._read = lru_cache(_KEPT_BYTES // (2 * frozen.channels * frozen.side**2))(_for_training)

    def __call__(self, pixels: Tensor) -> Features:
        """`inputs` and any `lessons` of 8-bit images B x H x W x 3, if all are stored."""
        try:
            rows = [self._read(self._cache.path(image)) for image in pixels]
        except FileNotFoundError:
            return {}
        found = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
        return {"inputs": found.pop("patches").float(), **found}

    def attention(self, pixels: Tensor) -> Tensor:
        return torch.stack([own["attention"] for own in self._stored(pixels)]).float()

    def fill(
        self,
        data: SceneDataModule,
        splits: Iterable[Split],
        place: tuple[int, int],
        report: Callable[[str, int, int], None],
    ) -> None:
        """Embeds what is missing of the share of each finite split that falls to this rank."""
        for split in splits:
            count, (rank, ranks) = len(data.scenes(split)), place
            for first in range(0, count * (count != ENDLESS), 16)[rank::ranks]:
                done = self._stored(data.batch(split, range(count)[first : first + 16]).pixels)
                report(f"Embedding {split}", first + len(done), count)

    def _stored(self, pixels: Tensor) -> list[Features]:
        files = list(map(self._cache.path, pixels))
        found = [read_chunk(file) or {} for file in files]
        if missing := [row for row, own in enumerate(found) if not own]:
            fresh = self._embedded(as_floats(pixels.to(self.device)))
            for row in missing:
                found[row] = {name: values[row].cpu() for name, values in fresh.items()}
                write_chunk(files[row], found[row])
        return found

    def _embedded(self, images: Tensor) -> Features:
        if not self.is_taught:
            return {"patches": self.frozen(images).half()}
        patches, rows = self.frozen.with_attention(images)
        lessons = lessons_from(rows, self.frozen.side)
        return {"patches": patches.half(), "attention": rows.half(), "lessons": lessons}


def _for_training(path: Path) -> Features:
    if (found := read_chunk(path)) is None:
        raise FileNotFoundError(path)
    return {name: values for name, values in found.items() if name != "attention"}
