"""Runs images through a backbone, a chunk at a time, so that only the features stay in memory."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from datamodules.batches import as_floats
from datamodules.synthetic.stimuli import Images
from datamodules.utils.errors import require
from probing.backbones import Backbone
from probing.features.cache import FeatureCache, Features

_CHUNK_PIXELS = 48 * 112 * 112
Embedder = Callable[[Tensor], Features]
"""From 8-bit images, B x H x W x 3."""


def store_for(backbone: Backbone, kind: str, cache: Path) -> FeatureCache:
    """Returns a backbone's cache. `kind` is a readout, or whatever else is kept of each image."""
    return FeatureCache(cache, f"{backbone.identity()} {kind}")


def require_finite(features: Features, model: str) -> None:
    """Raises if any layer has NaN or infinity."""
    for name, values in features.items():
        require(values.isfinite().all(), f"{model}: layer {name} gives NaN or infinity")


def chunks(images: Images) -> Iterator[tuple[range, Tensor]]:
    """Yields the images in chunks: their numbers, and their pixels B x H x W x 3."""
    size = max(1, _CHUNK_PIXELS // images[0][..., 0].size)
    for first in range(0, len(images), size):
        rows = range(len(images))[first : first + size]
        yield rows, torch.from_numpy(np.stack([images[i] for i in rows]))


def embedder(
    backbone: Backbone, readout: str, layers: Sequence[str] | None, cache: Path | None
) -> Embedder:
    """Returns a function from pixels to each layer's vectors.

    All layers are cached, whichever are asked for.
    """
    store = store_for(backbone, readout, cache) if cache else None

    def embed(pixels: Tensor) -> Features:
        def compute() -> Features:
            return backbone.embed(as_floats(pixels), readout)

        features = store.get(pixels, compute) if store else compute()
        backbone.require_layers(layers, features)
        features = {
            name: values for name, values in features.items() if not layers or name in layers
        }
        require_finite(features, backbone.name)
        return features

    return embed


def embed_all(images: Images, embed: Embedder, progress: Callable[[int], None]) -> Features:
    """Returns each layer's vectors for all the images, N x C."""
    features = Features()
    for rows, pixels in chunks(images):
        for name, values in embed(pixels).items():
            if name not in features:
                features[name] = torch.empty(len(images), values.shape[1])
            features[name][rows.start : rows.stop] = values
        progress(rows.stop)
    return features
