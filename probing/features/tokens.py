"""Every layer's patch tokens, kept on disk and read back a chunk of images at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from datamodules.batches import as_floats
from datamodules.synthetic.stimuli import Images
from probing.backbones import Backbone
from probing.features.cache import Features
from probing.features.embedding import chunks, require_finite, store_for
from probing.features.grids import grid_layers, is_grid


class TokenChunks:
    """Of the layers that are a square grid of places, each B x N x C in half precision."""

    def __init__(
        self,
        backbone: Backbone,
        images: Images,
        layers: Sequence[str] | None,
        cache: Path,
        progress: Callable[[int], None],
    ) -> None:
        store = store_for(backbone, "tokens", cache)
        self.rows = list[range]()
        self._files = list[Path]()
        for rows, pixels in chunks(images):
            features = store.get(pixels, partial(_tokens, backbone, pixels))
            self.rows.append(rows)
            self._files.append(store.path(pixels))
            progress(rows.stop)
        names = grid_layers("patches", backbone, features, layers)
        self.shapes = {name: features[name].shape[1:] for name in names}

    def __getitem__(self, chunk: int) -> Features:
        with safetensors.safe_open(self._files[chunk], "pt") as file:
            return {name: file.get_tensor(name) for name in self.shapes}


def _tokens(backbone: Backbone, pixels: Tensor) -> Features:
    features = {
        name: _halved(x.patches).cpu() if is_grid(x) else torch.empty(0)
        for name, x in backbone.run(as_floats(pixels)).items()
    }
    require_finite(features, backbone.name)
    return features


def _halved(values: Tensor) -> Tensor:
    """Converts to half precision.

    What is too large for it is cut, and what was not finite stays so.
    """
    largest = torch.finfo(torch.half).max
    return values.clamp(-largest, largest).where(values.isfinite(), values).half()
