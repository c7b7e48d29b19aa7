"""Swaps two objects' slots and keeps their maps, so they trade colours. Writes swapped.png."""

from dataclasses import replace

import torch
from PIL import Image

import mvba
from datamodules import DataOptions, SceneDataModule

if __name__ == "__main__":
    data = SceneDataModule(DataOptions(min_objects=2, max_objects=2, overlap=False))
    images = data.batch("test", range(6)).images
    model = mvba.load("mvba-full")
    out = model.decompose(images)

    assert out.slots is not None  # a baseline has masks alone
    edited = out.slots.clone()
    for row, areas in enumerate(out.masks.sum((2, 3))):
        _background, a, b = areas.topk(3).indices.tolist()
        edited[row, [a, b]] = out.slots[row, [b, a]]
    swapped = model.decode(replace(out, slots=edited)).reconstruction

    assert swapped is not None  # a model of a backbone's features has none
    sheet = torch.cat([torch.cat(list(row), 2) for row in (images, swapped)], 1)
    Image.fromarray((255 * sheet).byte().permute(1, 2, 0).numpy()).save("swapped.png")
