"""Splits a user's own images with a trained model."""

import io
from collections import Counter
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

from datamodules.readers.images import fit_image, is_image, list_files, read_image
from datamodules.utils.errors import InputError, require
from datamodules.utils.files import write_file
from datamodules.utils.tables import write_table
from mvba.models.base import SlotModel
from mvba.models.decomposition import Decomposition
from mvba.report.evaluation import write_prediction_report
from mvba.report.pictures import Arrays, label_image, picture_arrays, png
from probing.device import exact_float32

_IN_REPORT = 24
_SUFFIXES = ("_segments.png", "_overlay.png", "_reconstruction.png", "_slots.npz")


def find_images(sources: list[Path], out: Path) -> dict[str, Path]:
    """Each image under the name that its results get: its path below the folder given."""
    found: dict[Path, str] = {}
    for source in sources:
        require(source.exists(), f"{source}: no such image or folder")
        if source.is_file():
            found[source] = source.name
            continue
        names = [
            name
            for name in filter(is_image, list_files(source))
            if not (
                name.endswith(_SUFFIXES) and (source / name).resolve().is_relative_to(out.resolve())
            )
        ]
        require(names, f"{source}: holds no images")
        found |= {source / name: name for name in names}
    stems = {path: str(Path(name).with_suffix("")) for path, name in found.items()}
    repeats, named = Counter(stem.lower() for stem in stems.values()), dict[str, Path]()
    taken = set(repeats)
    for first, (path, stem) in enumerate(stems.items(), 1):
        if repeats[stem.lower()] > 1:
            stem = next(x for n in count(first) if (x := f"{stem}-{n}").lower() not in taken)
            taken.add(stem.lower())
        named[stem] = path
    return named


def predict(model: SlotModel, images: dict[str, Path], out: Path) -> None:
    """For each image: its segments, overlay and reconstruction at its own size, and its slots."""
    for path in images.values():
        read_image(path)  # so that a bad file is named before anything is written
    shown: dict[str, Arrays] = {}
    for name, path in images.items():
        image = read_image(path)
        pixels = torch.from_numpy(fit_image(image, model.image_size)).permute(2, 0, 1)[None] / 255
        with exact_float32():
            result = model.decompose(pixels)
        if not result.masks.isfinite().all():
            raise InputError(f"{path}: the model's output is not finite")
        arrays = picture_arrays(pixels, vars(result))
        segments = label_image(_segments(result, image))
        write_file(out / f"{name}_segments.png", png(segments))
        write_file(
            out / f"{name}_overlay.png", png(Image.blend(image, segments.convert("RGB"), 0.5))
        )
        if "reconstruction" in arrays:
            rebuilt = Image.fromarray(arrays["reconstruction"][0].transpose(1, 2, 0))
            rebuilt = rebuilt.resize(image.size, Image.Resampling.BILINEAR)
            write_file(out / f"{name}_reconstruction.png", png(rebuilt))
        buffer = io.BytesIO()
        parts = {"slots": result.slots, "masks": result.masks, "presence": result.presence}
        kept: dict[str, Any] = {key: x[0].numpy() for key, x in parts.items() if x is not None}
        np.savez_compressed(buffer, **kept)
        write_file(out / f"{name}_slots.npz", buffer.getvalue())
        if len(shown) < _IN_REPORT:
            shown[name] = arrays
    write_table(
        out / "files.csv", pd.DataFrame({"name": list(images), "image": map(str, images.values())})
    )
    write_prediction_report(out, shown, len(images))


def _segments(result: Decomposition, image: Image.Image) -> np.ndarray:
    """The label of each pixel of the image. Masks are enlarged one at a time, to bound memory."""
    if result.labels is not None:
        labels = Image.fromarray(result.labels[0].int().numpy())
        return np.asarray(labels.resize(image.size, Image.Resampling.NEAREST))
    highest = np.zeros((image.height, image.width), np.float32)
    segments = np.zeros((image.height, image.width), np.int32)
    for label, mask in enumerate(result.masks[0].numpy()):
        enlarged = np.asarray(Image.fromarray(mask).resize(image.size, Image.Resampling.BILINEAR))
        segments[enlarged > highest] = label
        np.maximum(highest, enlarged, out=highest)
    return segments
