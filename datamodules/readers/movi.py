"""MOVi as frames: VIDEO/FRAME_image.png, and FRAME_mask_N.png for each entity, background first."""

import re
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.discovery import names as naming
from datamodules.discovery.pairing import without_unmasked
from datamodules.discovery.source import Source
from datamodules.manifest import BLANK, Record
from datamodules.readers.base import Item, Reader
from datamodules.readers.layers import layer_ids, with_layer_numbers
from datamodules.readers.masks import read_raw_mask
from datamodules.utils.errors import InputError, require

_LAYER = re.compile(r"(.*\d)_mask_?(\d{1,3})\.\w+", re.IGNORECASE)


def _frame(name: str) -> str:
    """Returns a key that a frame shares with its mask, which may lie in a tree of its own."""
    *folders, file = name.lower().split("/")
    kept = [folder for folder in folders if folder not in naming.ROLE_WORDS]
    return "/".join([*kept, re.sub(r"_(image|img|rgb)$", "", file)])


class Movi(Reader):
    """Reads video frames that have a mask file for each object."""

    description = "frames with a mask file for each object"
    takes = "images background ignore"
    ids_last = True

    @classmethod
    def recognises(cls, source: Source) -> bool:
        layers = [match[1] for match in map(_LAYER.fullmatch, source.images) if match]
        if source.options.masks is not None or not layers:
            return False
        return bool(set(map(_frame, layers)) & {_frame(naming.stem(n)) for n in source.images})

    def records(self) -> list[Record]:
        source = self.source
        layers: dict[str, dict[int, str]] = defaultdict(dict)
        for match in filter(None, map(_LAYER.fullmatch, source.images)):
            layers[_frame(match[1])][int(match[2])] = match[0]
        images = source.chosen("images", source.images) or source.images
        frames = {name: _frame(naming.stem(name)) for name in images if not _LAYER.fullmatch(name)}
        masked = {name for name, frame in frames.items() if frame in layers}
        names = without_unmasked(source, list(frames), masked)
        orphans = layers.keys() - set(frames.values())
        if orphans and source.options.images is None:
            orphan = self.root / min(layers[min(orphans)].values())
            raise InputError(f"{orphan}: this mask has no image")

        folders = {naming.folder_of(name).rpartition("/")[2] for name in names}
        are_videos = all(folder and not naming.is_plain(folder) for folder in folders)
        source.guess("images", naming.places(names))
        records = []
        for name in names:
            files = layers.get(frames[name], {})
            masks = tuple(files.get(number, BLANK) for number in range(max(files, default=-1) + 1))
            records.append(Record(name, masks, video=naming.folder_of(name) if are_videos else ""))
        return records

    def completed(self, records: list[Record]) -> list[Record]:
        return with_layer_numbers(self.source, records, self._stack)

    def _stack(self, record: Record) -> NDArray[Any]:
        layers = {}
        for file in self.mask_files(record):
            values = read_raw_mask(self.root / file).values
            require(
                len(np.unique(values)) <= 2, f"{self.root / file}: not black and white; blurred?"
            )
            layers[file] = values > 0
        shapes = {layer.shape for layer in layers.values()} or {self.image(record).size[::-1]}
        require(len(shapes) == 1, f"{self.root / record.image}: its masks differ in size")
        blank = np.zeros(shapes.pop(), bool)
        return np.stack([layers.get(file, blank) for file in record.masks])

    def read(self, record: Record) -> Item:
        image = self.image(record)
        ids = layer_ids(self._stack(record), record)
        require(
            ids.shape == image.size[::-1],
            f"{self.root / record.image}: its masks have another size",
        )
        return Item(image, ids)
