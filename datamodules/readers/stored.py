"""An opened data set: its splits as scenes of one size, and its fingerprint."""

import hashlib
from dataclasses import dataclass

import numpy as np

from datamodules.options import DataOptions
from datamodules.readers.images import fit_image, fit_mask
from datamodules.readers.layout import Findings, Item, Layout
from datamodules.sample import IGNORE, Scene, Split


@dataclass
class StoredScenes:
    members: list[tuple[Layout, int]]
    options: DataOptions
    has_masks: bool

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> Scene:
        return self.sized(self.item(index), index)

    def item(self, index: int) -> Item:
        layout, at = self.members[index]
        return layout.read(at)

    def sized(self, item: Item, index: int) -> Scene:
        (image, ids, objects, classes), options = item, self.options
        side, how = options.mask_side, (options.fit, options.crop)
        pixels = fit_image(image, options.image_size, *how)
        if ids is None:  # beside labelled scenes, nothing in it counts
            return Scene(
                pixels, np.full((side, side), IGNORE, np.int16) if self.has_masks else None
            )
        if objects and image.size == (side, side) == pixels.shape[:2] and options.crop == 1:
            return Scene(pixels, ids.astype(np.int16), objects, tuple(classes.values()))
        mask, kept = fit_mask(ids, side, *how, self.name(index))
        is_named = classes.keys() >= set(kept)
        return Scene(pixels, mask, classes=tuple(classes[n] for n in kept) if is_named else ())

    def name(self, index: int) -> str:
        layout, at = self.members[index]
        return layout.names[at]


@dataclass
class StoredData:
    layout: Layout
    splits: dict[Split, StoredScenes]

    @property
    def found(self) -> Findings:
        return self.layout.source.found

    def fingerprint(self) -> str:
        """Changes when a scene or mask is added, removed, replaced or moved to another split."""
        digest = hashlib.sha256()
        for split, scenes in self.splits.items():
            for layout, at in scenes.members:
                line = f"{split}/{layout.names[at]}/{layout.signature(at)}\n"
                digest.update(line.encode(errors="replace"))
        if self.layout.source.options.rules > 1:
            digest.update(str(self.layout.mask_digest()).encode())
        return digest.hexdigest()
