"""Keeps all layers' tokens in temporary files, so that just one layer is in memory at a time."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules.batches import as_floats
from datamodules.synthetic.stimuli import Images
from datamodules.utils.errors import require
from probing.backbones.readouts import Activation, read
from probing.features.embedding import chunks, require_finite
from probing.features.grids import is_grid

MOST_CELLS = 14  # a finer map is averaged down to this many cells a side


class LayerFiles:
    """Each layer's pooled vector and its tokens, for some images.

    Args:
        model: The model's name, for messages.
        run: Takes images in [0, 1], and returns the layers to keep.
        images: Those to run it on.
        folder: An empty folder for the files.
        progress: It is told how many images are done.
    """

    def __init__(
        self,
        model: str,
        run: Callable[[Tensor], Mapping[str, Activation]],
        images: Images,
        folder: Path,
        progress: Callable[[int], None],
    ) -> None:
        self._folder = folder
        self._shapes: dict[str, torch.Size] = {}
        for rows, pixels in chunks(images):
            for name, layer in run(as_floats(pixels)).items():
                pooled, tokens = read(layer, "cls"), _coarse(layer)
                require_finite({name: pooled + tokens.sum(1)}, model)
                require(
                    self._shapes.setdefault(name, tokens.shape[1:]) == tokens.shape[1:],
                    f"bits: the number of tokens in layer {name} of {model} differs among images",
                )
                for file, values in zip(self._files(name), (pooled, tokens), strict=True):
                    with file.open("ab") as stream:
                        values.float().contiguous().cpu().numpy().tofile(stream)
            progress(rows.stop)

    @property
    def names(self) -> list[str]:
        """The layers, in order of depth."""
        return list(self._shapes)

    def read(self, name: str) -> tuple[Tensor, Tensor]:
        """Returns a layer's [CLS] token or else its mean, N x C, and its tokens, N x T x C."""
        pooled, tokens = (torch.from_numpy(np.fromfile(x, np.float32)) for x in self._files(name))
        count, width = self._shapes[name]
        return pooled.view(-1, width), tokens.view(-1, count, width)

    def _files(self, name: str) -> list[Path]:
        return [self._folder / f"{self.names.index(name)}.{part}" for part in ("pooled", "tokens")]


def _coarse(layer: Activation) -> Tensor:
    side = math.isqrt(layer.patches.shape[1])
    if not is_grid(layer) or side <= MOST_CELLS:
        return layer.patches
    cells = layer.patches.mT.unflatten(2, (side, side))
    return F.adaptive_avg_pool2d(cells, MOST_CELLS).flatten(2).mT
