"""Measures both errors of the search for leaks: copies that it misses, and other images it drops.

Each kind of image has 200 training images. The test split has 200 other images, and a changed copy
of each training image. PHOTOS is a folder with over 400 photographs.
"""

import argparse
import contextlib
import itertools
import string
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageOps

from datamodules import DataOptions, SceneDataModule
from datamodules.synthetic.generated import GeneratedScenes

COUNT = 200
Change = Callable[[Image.Image], Image.Image]
CHANGES: dict[str, tuple[Change, str]] = {
    "mirrored": (ImageOps.mirror, "png"),
    "half the size": (lambda image: image.resize((image.width // 2, image.height // 2)), "png"),
    "JPEG": (lambda image: image, "jpg"),  # of quality 75
}


def photographs(folder: Path) -> Iterator[Image.Image]:
    return (Image.open(path).convert("RGB") for path in sorted(folder.rglob("*.jpg")))


def synthetic_scenes() -> Iterator[Image.Image]:
    scenes = GeneratedScenes(DataOptions(train_scenes=None), "train")
    return (Image.fromarray(scenes[index].image) for index in itertools.count())


def scans() -> Iterator[Image.Image]:
    """Yields pages of one form. Only the entries in its four fields differ."""
    random = np.random.default_rng(0)
    while True:
        page = Image.new("RGB", (240, 320), (250, 248, 240))
        pen = ImageDraw.Draw(page)
        for top in range(40, 280, 60):
            pen.rectangle((20, top, 220, top + 40), outline="grey")
            entry = "".join(random.choice(list(string.ascii_lowercase), 16))
            pen.text((30, top + 12), entry, fill="black", font_size=14)
        yield page


def fixed_camera(backdrop: Image.Image) -> Iterator[Image.Image]:
    """Yields one photograph with sensor noise, and an object that covers 0.5% of it."""
    random = np.random.default_rng(0)
    pixels = np.asarray(backdrop.resize((224, 224)), float)
    while True:
        frame = pixels + random.normal(0, 2, pixels.shape)
        top, left = random.integers(0, 208, 2)
        frame[top : top + 16, left : left + 16] = random.integers(0, 256, 3)
        yield Image.fromarray(frame.clip(0, 255).astype(np.uint8))


def left_out(folder: Path, rows: list[tuple[str, str]]) -> set[str]:
    """Returns the test files that the suite leaves out. A row is a file and its split."""
    pd.DataFrame(rows, columns=["image", "split"]).to_csv(folder / "list.csv", index=False)
    data = SceneDataModule(DataOptions(root=str(folder / "list.csv"), group_by="image"))
    before = set(data.names("test"))
    with contextlib.redirect_stdout(sys.stderr):
        data.leave_out_leaks()
    return before - set(data.names("test"))


def errors(images: Iterator[Image.Image], count: int = COUNT) -> dict[str, int]:
    """Counts the other images that are dropped, and the copies of each kind that are missed."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = []

        def add(image: Image.Image, file: str, split: str) -> None:
            image.save(folder / file, compress_level=1)
            rows.append((file, split))

        add(next(images), "validation.png", "val")  # or some training images would be held out
        for number in range(count):
            add(trained := next(images), f"trained{number}.png", "train")
            # As a JPEG, another image cannot be cleared by its digest alone.
            add(next(images), f"other{number}.jpg", "test")
            for kind, (change, suffix) in CHANGES.items():
                add(change(trained), f"{kind}{number}.{suffix}", "test")
        dropped = left_out(folder, rows)

    def counted(kind: str) -> int:
        return sum(file.startswith(kind) for file in dropped)

    missed = {f"missed, {kind}": count - counted(kind) for kind in CHANGES}
    return {"other images dropped": counted("other"), **missed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, metavar="PHOTOS")
    folder = parser.parse_args().photos
    kinds = {
        "photographs": photographs(folder),
        "synthetic scenes": synthetic_scenes(),
        "scans of one form": scans(),
        "a fixed camera": fixed_camera(next(photographs(folder))),
    }
    table = pd.DataFrame({kind: errors(images) for kind, images in kinds.items()}).T
    print(table.rename_axis("images").to_csv(), end="")


if __name__ == "__main__":
    main()
