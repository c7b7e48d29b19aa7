"""Splits a user's own images with a model."""

import io
from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

from datamodules.batches import as_floats
from datamodules.discovery.files import is_image, list_files, unread_pictures
from datamodules.discovery.names import brief
from datamodules.options import DataOptions
from datamodules.readers.images import NEARLY_BLACK, crop_box, fit_image, read_frames, read_image
from datamodules.utils.errors import InputError, require
from datamodules.utils.files import write_file
from datamodules.utils.tables import write_table
from mvba.console import note, warn
from mvba.models.decomposition import Decomposition
from mvba.out_folder import PREDICTION
from mvba.postprocess.enlarging import segments_in
from mvba.postprocess.options import in_words
from mvba.predictor import Predictor
from mvba.report.evaluation import write_prediction_report
from mvba.report.pictures import Arrays, overlay, picture_arrays, png, segment_image
from mvba.storage.folder import locked
from probing.device import exact_float32

_IN_REPORT = 24
_PATIENCE = 600  # seconds to wait for another command that writes to the same folder
_RESULT_ENDINGS = ("_segments.png", "_overlay.png", "_reconstruction.png", "_slots.npz")


def find_images(sources: list[Path], out: Path) -> dict[Path, str]:
    """Returns each image, with its path below the folder that it was found in."""
    images: dict[Path, str] = {}
    for source in sources:
        require(source.exists(), f"{source}: no such image or folder")
        if source.is_file():
            images[source] = source.name
            continue
        files = list_files(source)
        if out.resolve().is_relative_to(source.resolve()):  # earlier results are no input
            inside = {
                name for name in files if (source / name).resolve().is_relative_to(out.resolve())
            }
            files = [x for x in files if not (x in inside and x.endswith(_RESULT_ENDINGS))]
        others = [name for name in files if not is_image(name)]
        require(len(others) < len(files), f"{source}: holds no images")
        images |= {source / name: name for name in files if is_image(name)}
        if unread := [name for name in others if unread_pictures(name)]:
            warn(f"{source}: {brief(unread)} got no result: {unread_pictures(unread[0])}")
        elif others:
            note(f"{source}: {brief(others)} are not images, and got no result")
    return images


def predict(model: Predictor, images: dict[Path, str], out: Path, framing: DataOptions) -> None:
    """Writes each image's segments, overlay and reconstruction at its own size, and its slots.

    The model gets the pixels that `framing` would give it in training. Results that `out`
    already holds for other images are kept.
    """
    frame_counts = {path: read_image(path).info["frames"] for path in images}  # names a bad file
    with locked(out, _PATIENCE):
        listed = _earlier_results(out, images)
        of_others = set(listed)
        with PREDICTION.writing(out, lambda file: file.rpartition("_")[0] in of_others) as draft:
            frames = _named_frames(images, frame_counts, listed)
            _write_results(model, frames, listed, draft, framing)


def _write_results(
    model: Predictor,
    frames: Iterator[tuple[str, Path, Image.Image]],
    listed: dict[str, str],
    out: Path,
    framing: DataOptions,
) -> None:
    shown: dict[str, Arrays] = {}
    dark = []
    for name, path, image in frames:
        pixels = as_floats(torch.from_numpy(fit_image(image, model.image_size, framing))[None])
        if 255 * pixels.max() < NEARLY_BLACK and pixels.any():
            dark.append(str(path))
        with exact_float32():
            result = model.decompose(pixels)
        if not result.masks.isfinite().all():
            raise InputError(f"{path}: the model's output is not finite")
        arrays = picture_arrays(pixels, result)
        box = crop_box(*image.size, framing.fit, framing.crop)
        _write_result(out, name, image, box, result, arrays)
        listed[name] = str(path)
        if len(shown) < _IN_REPORT:
            shown[name] = arrays
    if dark:
        warn(
            f"{brief(dark)} is nearly black; was it saved with too small a range, such as 12 bits?"
        )
    write_table(out / "files.csv", pd.DataFrame({"name": listed.keys(), "image": listed.values()}))
    steps = model.postprocess.steps(is_video=False)
    write_prediction_report(out, shown, len(listed), in_words(steps))


def _earlier_results(out: Path, images: dict[Path, str]) -> dict[str, str]:
    """Returns the image behind each name that `out` holds, except for those that are predicted
    again.
    """
    if not (out / "files.csv").exists():
        return {}
    table = pd.read_csv(out / "files.csv", dtype=str, keep_default_na=False)
    require({"name", "image"} <= set(table), f"--out: {out} holds another files.csv")
    table = table.replace(r"^'(?=[=+\-@])", "", regex=True)  # see `write_table`
    again = {path.resolve() for path in images}
    earlier = dict(zip(table["name"], table["image"], strict=True))
    return {name: image for name, image in earlier.items() if Path(image).resolve() not in again}


def _named_frames(
    images: dict[Path, str], frame_counts: dict[Path, int], listed: dict[str, str]
) -> Iterator[tuple[str, Path, Image.Image]]:
    """Gives each frame of each image a name that no other result has, in any letter case."""
    stems = {path: str(Path(name).with_suffix("")) for path, name in images.items()}
    uses = Counter(name.lower() for name in [*stems.values(), *listed])
    taken = set(uses)

    def unused(name: str, first_number: int) -> str:
        numbered = (f"{name}-{number}" for number in count(first_number))
        return next(other for other in numbered if other.lower() not in taken)

    for number, (path, stem) in enumerate(stems.items(), 1):
        name = unused(stem, number) if uses[stem.lower()] > 1 else stem
        taken.add(name.lower())
        for frame, image in enumerate(read_frames(path)):
            if frame_counts[path] == 1:
                yield name, path, image
                continue
            frame_name = f"{name}_frame{frame:04}"
            if frame_name.lower() in taken:
                frame_name = unused(frame_name, number)
            taken.add(frame_name.lower())
            yield frame_name, path, image


def _write_result(
    out: Path,
    name: str,
    image: Image.Image,
    box: tuple[int, int, int, int],
    result: Decomposition,
    arrays: Arrays,
) -> None:
    """Writes one image's segments and pictures.

    `box` is the part of the image that the model saw.
    """
    left, top, right, bottom = box
    size = (right - left, bottom - top)
    segments = segments_in(result, image, box)
    write_file(out / f"{name}_segments.png", png(segment_image(segments)))
    write_file(out / f"{name}_overlay.png", png(overlay(image, segments)))
    if "reconstruction" in arrays:
        reconstructed = Image.fromarray(arrays["reconstruction"][0].transpose(1, 2, 0))
        canvas = Image.new("RGB", image.size)
        canvas.paste(reconstructed.resize(size, Image.Resampling.BILINEAR), box)
        write_file(out / f"{name}_reconstruction.png", png(canvas))
    parts = {"slots": result.slots, "masks": result.masks, "presence": result.presence}
    kept: dict[str, Any] = {key: part[0].numpy() for key, part in parts.items() if part is not None}
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **kept)
    write_file(out / f"{name}_slots.npz", buffer.getvalue())
