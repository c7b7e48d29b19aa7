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
from probing.features.cache import FeatureCache, cache_folder, read_chunk, write_chunk

_KEPT_BYTES = 2**30


class FeatureStore:
    """Features are found by an image's pixels, so no loader can be given another image's."""

    def __init__(self, frozen: FrozenBackbone, device: torch.device) -> None:
        self.frozen, self.device = frozen, device
        frozen.backbone.module.to(device)
        self._cache = FeatureCache(cache_folder(), f"{frozen.backbone.identity()} patches")
        self._read = lru_cache(_KEPT_BYTES // (2 * frozen.channels * frozen.side**2))(_patches)

    def __call__(self, pixels: Tensor) -> Tensor | None:
        """Of 8-bit images, B x H x W x 3; None unless all are stored."""
        try:
            return torch.stack([self._read(self._cache.path(image)) for image in pixels]).float()
        except FileNotFoundError:
            return None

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
                pixels = data.batch(split, range(count)[first : first + 16]).pixels
                files = list(map(self._cache.path, pixels))
                if missing := [row for row, file in enumerate(files) if read_chunk(file) is None]:
                    fresh = self.frozen(as_floats(pixels.to(self.device))).half().cpu()
                    for row in missing:
                        write_chunk(files[row], {"patches": fresh[row]})
                report(f"Embedding {split}", first + len(pixels), count)


def _patches(path: Path) -> Tensor:
    if (found := read_chunk(path)) is None:
        raise FileNotFoundError(path)
    return found["patches"]
