"""`evaluate --video` and `predict --video`. Frames pass through a few at a time."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from PIL import Image

from datamodules.batches import as_floats
from datamodules.clips import Clip, drawn_clips, stored_clips
from datamodules.readers.base import Item
from datamodules.readers.images import crop_box, fit_image
from datamodules.sample import IGNORE, SPLITS
from datamodules.scenes import SceneDataModule
from datamodules.utils.errors import require
from datamodules.utils.files import write_file, write_json
from datamodules.utils.tables import write_table
from mvba.config.options import Settings
from mvba.config.resolving import resolve
from mvba.console import progress, say
from mvba.evaluation.prediction import segments_at
from mvba.evaluation.sources import OpenedModel
from mvba.evaluation.tracking import linked
from mvba.folder import locked
from mvba.metrics.video import ClipScores
from mvba.models.base import SlotModel
from mvba.postprocess.linking import LINKERS
from mvba.report.animation import write_gif
from mvba.report.page import write_page
from mvba.report.pictures import label_image, overlay, png
from probing.device import exact_float32, pick_device

DRAWN_CLIPS = 100  # unless data.test_scenes is given
_FRAMES_AT_ONCE = 8
_ANIMATION_SIZE = 640, 640
_SHOWN_FRAMES = range(0, 24, 3)
Labels = NDArray[np.integer]


def tracked_frames(
    model: SlotModel, clip: Clip, fit: str, crop: float, methods: list[str]
) -> Iterator[tuple[Item, dict[str, Labels]]]:
    """Each frame, with its labels under each linker at its own size. Unseen parts are IGNORE."""
    linkers = {method: LINKERS[method]() for method in methods}
    remaining = clip.frames()
    while items := list(itertools.islice(remaining, _FRAMES_AT_ONCE)):
        pixels = np.stack([fit_image(item.image, model.image_size, fit, crop) for item in items])
        images = as_floats(torch.from_numpy(pixels))
        with exact_float32():
            out = model.decompose(images)
        require(out.masks.isfinite().all(), f"clip {clip.name}: the model's output is not finite")
        frames = {method: linked(out, images, linker) for method, linker in linkers.items()}
        for item in items:
            left, top, right, bottom = crop_box(*item.image.size, fit, crop)
            labels = {method: np.full(item.image.size[::-1], IGNORE) for method in methods}
            for method, own in frames.items():
                size = right - left, bottom - top
                labels[method][top:bottom, left:right] = segments_at(next(own), size)
            yield item, labels


def predict_clips(model: SlotModel, clips: list[Clip], out: Path, fit: str, crop: float) -> None:
    """Writes each clip's label maps and animation into a folder that no other result has."""
    for clip in clips:
        names = itertools.chain([clip.name], (f"{clip.name}-{n}" for n in itertools.count(2)))
        folder = next(out / name for name in names if not (out / name).exists())
        frames = tracked_frames(model, clip, fit, crop, ["memory"])
        first = list(itertools.islice(frames, 1))  # so that a bad file leaves no folder
        require(first, f"clip {clip.name}: it has no frames")
        folder.mkdir(parents=True)
        write_gif(folder / "overlay.gif", _saved(itertools.chain(first, frames), folder))
        say(f"Tracked {clip.name}: {folder / 'overlay.gif'}")


def _saved(frames: Iterator[tuple[Item, dict[str, Labels]]], folder: Path) -> Iterator[Image.Image]:
    for number, (item, labels) in enumerate(frames):
        write_file(folder / f"{number:05}_segments.png", png(label_image(labels["memory"])))
        picture = overlay(item.image, labels["memory"])
        picture.thumbnail(_ANIMATION_SIZE)
        yield picture


def evaluate_clips(
    opened: OpenedModel, given: Settings, out: Path, device: str, slots: int | None
) -> dict[str, float]:
    """Scores whole frames at their own size, unless data.fit or data.crop is `given`."""
    require(not (out / "meta.json").exists(), f"--out: {out} holds an evaluation of images")
    clips, description = _clips(opened, given)
    say(description)
    model = opened.model.with_slots(slots) if slots else opened.model
    model.to(pick_device(device, "--device"))
    fit = given.get("data.fit", "stretch")
    crop = given.get("data.crop", 1.0)
    rows = []
    strips = {}
    with locked(out), progress() as report:
        for done, clip in enumerate(clips, 1):
            scores, strip = _scored(model, clip, fit, crop)
            rows += [{"clip": clip.name, "linked_by": x, **own} for x, own in scores.items()]
            strips[clip.name] = scores["memory"]["video_mbo"], strip
            # The first clips are shown, and the worst.
            worst = sorted(strips, key=lambda name: strips[name][0])[:2]
            strips = {x: strips[x] for x in strips if x in (*list(strips)[:2], *worst)}
            report("clips", done, len(clips))
        table = pd.DataFrame(rows)
        means = table.drop(columns="clip").groupby("linked_by", sort=False).mean().T.dropna()
        means = means.rename(columns={"memory": "model"}).rename_axis(index="metric", columns=None)
        write_table(out / "per_clip.csv", table)
        write_file(out / "floors.csv", means.to_csv())
        write_json(out / "summary.json", means["model"].to_dict())
        write_page(
            out / "report.html",
            "video",
            description=description,
            summary=means.reset_index(),
            clips=table,
            strips={f"{name}: video mBO {mbo:.2f}": x for name, (mbo, x) in strips.items()},
        )
    say(means.to_string(float_format="{:.4f}".format, index_names=False))
    say(f"Report: {out / 'report.html'}")
    return dict(means["model"].to_dict())


def _clips(opened: OpenedModel, given: Settings) -> tuple[list[Clip], str]:
    """All videos of a stored set, unless it names its splits or the model was trained on it."""
    options = resolve(opened.data_settings, start=opened.config).data
    stored = SceneDataModule(options).stored
    if stored is None:
        count = given.get("data.test_scenes", DRAWN_CLIPS)
        return drawn_clips(options, "test", count), f"Data: {count} drawn clips."
    was_trained_on = opened.run is not None and opened.run.holds(stored)
    is_whole = not (was_trained_on or stored.found.has_named_splits)
    clips = stored_clips(stored, list(SPLITS) if is_whole else ["test"])
    part = "all" if is_whole else "the test split's"
    return clips, f"Data: {part} {len(clips)} clips of {options.root}."


def _scored(
    model: SlotModel, clip: Clip, fit: str, crop: float
) -> tuple[dict[str, dict[str, float]], dict[int, Image.Image]]:
    """The scores under each linker, and small pictures of a few frames."""
    scores = {method: ClipScores() for method in LINKERS}
    strip = {}
    for number, (item, labels) in enumerate(tracked_frames(model, clip, fit, crop, list(LINKERS))):
        if number in _SHOWN_FRAMES:
            strip[number] = overlay(item.image, labels["memory"])
            strip[number].thumbnail((128, 128))
        if item.ids is None:  # a frame without a mask is tracked through, and not scored
            continue
        for method, segments in labels.items():
            scores[method].add(segments.clip(0), np.where(segments < 0, IGNORE, item.ids))
    return {method: own.compute() for method, own in scores.items()}, strip
