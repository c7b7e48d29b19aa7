"""MOVi as frames: VIDEO/FRAME_image.png, and FRAME_mask_N.png for each entity, background first."""

import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from datamodules.discovery import names as naming
from datamodules.discovery.pairing import without_unmasked
from datamodules.discovery.source import Source
from datamodules.readers.base import Item, Reader
from datamodules.readers.images import read_image
from datamodules.readers.layers import LayerCode, layer_code
from datamodules.readers.masks import read_raw_mask, spread_over
from datamodules.utils.errors import InputError, require

_LAYER = re.compile(r"(.*\d)_mask_?(\d{1,3})\.\w+", re.IGNORECASE)


def _frame(name: str) -> str:
    """The masks may lie in a tree of their own."""
    *folders, file = name.lower().split("/")
    kept = [folder for folder in folders if folder not in naming.ROLE_WORDS]
    return "/".join([*kept, re.sub(r"_(image|img|rgb)$", "", file)])


class Movi(Reader):
    description = "frames with a mask file for each object"
    takes = "images background ignore"
    ids_last = True

    @classmethod
    def recognises(cls, source: Source) -> bool:
        layers = [match[1] for match in map(_LAYER.fullmatch, source.images) if match]
        if source.options.masks is not None or not layers:
            return False
        return bool(set(map(_frame, layers)) & {_frame(naming.stem(n)) for n in source.images})

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._layers: dict[str, dict[int, str]] = defaultdict(dict)
        for match in filter(None, map(_LAYER.fullmatch, source.images)):
            self._layers[_frame(match[1])][int(match[2])] = match[0]
        images = source.chosen("images", source.images) or source.images
        self.names = [name for name in images if not _LAYER.fullmatch(name)]
        frames = {_frame(naming.stem(name)): name for name in self.names}
        masked = {name for frame, name in frames.items() if frame in self._layers}
        self.names = without_unmasked(source, self.names, masked)
        for frame in self._layers.keys() - frames.keys() if source.options.images is None else ():
            orphan = self.root / min(self._layers[frame].values())
            raise InputError(f"{orphan}: this mask has no image")
        folders = list(map(naming.folder_of, self.names))
        if not any(naming.is_plain(folder.rpartition("/")[2]) or not folder for folder in folders):
            self.videos = folders
        source.guess("images", naming.places(self.names))
        sample = spread_over([name for name in self.names if name in masked])
        self._code: LayerCode = layer_code(source, list(map(self._stack, sample)))

    def annotations(self) -> Iterable[str]:
        return [name for layers in self._layers.values() for name in layers.values()]

    def _stack(self, name: str) -> np.ndarray:
        files = self._layers[_frame(naming.stem(name))]
        layers = {}
        for number, file in files.items():
            values = read_raw_mask(self.root / file).values
            require(
                len(np.unique(values)) <= 2, f"{self.root / file}: not black and white; blurred?"
            )
            layers[number] = values > 0
        require(
            len({x.shape for x in layers.values()}) == 1,
            f"{self.root / name}: its masks differ in size",
        )
        empty = np.zeros_like(next(iter(layers.values())))
        return np.stack([layers.get(number, empty) for number in range(max(layers) + 1)])

    def read(self, index: int) -> Item:
        name = self.names[index]
        image = read_image(self.root / name)
        if _frame(naming.stem(name)) not in self._layers:
            return Item(image)
        ids = self._code.ids(self._stack(name))
        require(
            ids.shape == image.size[::-1],
            f"{self.root / name}: its masks have another size",
        )
        return Item(image, ids)
