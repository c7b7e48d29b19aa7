"""Seconds to open a data set of 10,000 and of 120,000 images, as a manifest and in each layout."""

import argparse
import io
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from PIL import Image

from datamodules.options import DataOptions
from datamodules.readers import open_data
from datamodules.scenes import SceneDataModule

_FILES = {  # of image n; an empty text is a picture
    "folder": {"images/{n}.png": "", "masks/{n}.png": ""},
    "voc": {"JPEGImages/{n}.png": "", "SegmentationObject/{n}.png": ""},
    "clevrtex": {"{k}/CLEVRTEX_full_{n:06}.png": "", "{k}/CLEVRTEX_full_{n:06}_flat.png": ""},
    "movi": {"{k}/{n}_image.png": "", "{k}/{n}_mask_01.png": ""},
    "yolo": {"images/{n}.png": "", "labels/{n}.txt": "0 0 0 1 0 1 1"},
    "coco": {"v{n}/rgb.png": ""},
    "panoptic": {"images/{n}.png": "", "panoptic/{n}.png": ""},
    "clevr": {"images/{n}.png": ""},
    "hdf5": {},
}


def _listings(layout: str, numbers: range) -> Iterator[tuple[str, Any]]:
    form = "v{}/rgb.png" if layout == "coco" else "{}.png"
    runs = {"size": [2, 2], "counts": [1, 3]}
    images = [{"id": n, "file_name": form.format(n), "width": 2, "height": 2} for n in numbers]
    if layout == "coco":
        entries = [{"image_id": n, "segmentation": runs} for n in numbers]
        yield "instances.json", {"images": images, "annotations": entries}
    if layout == "panoptic":
        entries = [{"image_id": n, "file_name": f"{n}.png", "segments_info": []} for n in numbers]
        yield "panoptic.json", {"images": images, "annotations": entries, "categories": []}
    if layout == "clevr":
        entries = [{"image_filename": f"{n}.png", "objects": [{"mask": runs}]} for n in numbers]
        yield "scenes.json", {"scenes": entries}


def seconds_to_open(layout: str, count: int) -> float:
    Image.fromarray(np.eye(2, dtype=np.uint8)).save(picture := io.BytesIO(), "PNG")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for form, text in _FILES[layout].items():
            for path in (root / form.format(n=n, k=n // 100) for n in range(count)):
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(text.encode() or picture.getvalue())
        for name, content in _listings(layout, range(count)):
            (root / name).write_text(json.dumps(content))
        if layout == "hdf5":
            with h5py.File(root / "scenes.h5", "w") as file:
                file["image"], file["mask"] = np.zeros((2, count, 2, 2), np.uint8)
        began = time.perf_counter()
        assert open_data(root, DataOptions()).found.guesses["layout"] == layout
        return time.perf_counter() - began


def seconds_to_open_manifest(count: int, has_splits: bool) -> float:
    """Times the opening of a manifest.

    Its files are empty, so that decoding any of them would fail.
    """
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for name in ("images", "masks"):
            (root / name).mkdir()
            for number in range(count):
                (root / name / f"{number}.png").touch()
        splits = ["train"] * 8 + ["val", "test"] if has_splits else [""] * 10
        rows = [f"images/{n}.png,masks/{n}.png,{splits[n % 10]}" for n in range(count)]
        (root / "manifest.csv").write_text("\n".join(["image,mask,split", *rows]))
        began = time.perf_counter()
        SceneDataModule(DataOptions(root=str(root / "manifest.csv")))
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 120_000])
    parser.add_argument("--layouts", nargs="*", choices=_FILES, default=list(_FILES))
    given = parser.parse_args()
    counts = given.counts
    for name, has_splits in {"manifest": True, "manifest without splits": False}.items():
        print(name, *(f"{seconds_to_open_manifest(x, has_splits):.1f}" for x in counts), flush=True)
    for layout in given.layouts:
        print(layout, *(f"{seconds_to_open(layout, count):.1f}" for count in counts), flush=True)


if __name__ == "__main__":
    main()
