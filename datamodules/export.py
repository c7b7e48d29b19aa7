"""Writes scenes and pairs as PNG and CSV, in forms that `data.root` and `--pairs` read back."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from datamodules.pairs import VARIANTS, PairDataModule
from datamodules.sample import SPLITS
from datamodules.scenes import SceneDataModule
from datamodules.synthetic.stimuli import Canvas
from datamodules.utils.tables import write_table


def _save(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def export_scenes(data: SceneDataModule, out: Path) -> None:
    """Writes SPLIT/images, SPLIT/masks (255 is ignored) and objects.csv."""
    rows = []
    for split in SPLITS:
        scenes = data.scenes(split)
        for index in range(len(scenes)):
            scene = scenes[index]
            name = f"{split}/images/{index:06}.png"
            _save(Image.fromarray(scene.image), out / name)
            if scene.mask is not None:
                _save(_mask_image(scene.mask), out / name.replace("images", "masks"))
            rows += [
                (name, label, item.shape, "#" + bytes(item.colour).hex(), item.x, item.y, item.size)
                for label, item in enumerate(scene.objects, 1)
            ]
    columns = ["file", "object", "shape", "colour", "x", "y", "size"]
    write_table(out / "objects.csv", pd.DataFrame(rows, columns=columns))


def _mask_image(mask: np.ndarray) -> Image.Image:
    if mask.max() > 254:
        return Image.fromarray(mask.clip(min=0).astype(np.uint16))
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette([value * step % 256 for value in range(256) for step in (97, 157, 211)])
    return image


def export_pairs(data: SceneDataModule, out: Path) -> None:
    """Writes the images, objects.csv and a CSV of pairs for each variant."""
    options = data.options
    canvas = Canvas(options.image_size, options.colours, options.shapes, options.seed)
    pairs = PairDataModule(canvas=canvas)
    names = np.array([f"images/{index:06}.png" for index in range(len(pairs.images))])
    for variant in VARIANTS:
        by_split = {split: pairs.pairs(variant, split) for split in ("train", "test")}
        parts = [
            pd.DataFrame({"a": names[p.a], "b": names[p.b], "same": p.same, "split": split})
            for split, p in by_split.items()
        ]
        write_table(out / f"{variant}.csv", pd.concat(parts))
    rows = []
    for index, objects in enumerate(pairs.images.objects):
        _save(Image.fromarray(pairs.images[index]), out / names[index])
        rows += [
            (names[index], *item.look[:2], item.x, item.y, item.box, item.area) for item in objects
        ]
    columns = ["file", "colour", "shape", "x", "y", "box", "area"]
    write_table(out / "objects.csv", pd.DataFrame(rows, columns=columns))
