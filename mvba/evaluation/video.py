"""`evaluate --video` and `predict --video`. Frames pass through a few at a time."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd
from PIL import Image

from datamodules.clips import Clip, drawn_clips, stored_clips
from datamodules.readers.base import Item
from datamodules.sample import SPLITS
from datamodules.scenes import SceneDataModule
from datamodules.utils.errors import require
from datamodules.utils.files import write_file, write_json
from datamodules.utils.tables import write_table
from mvba.config.options import Settings
from mvba.config.resolving import resolve
from mvba.console import progress, say
from mvba.evaluation.sources import OpenedModel
from mvba.evaluation.tracking import Labels, clip_scores, methods_of, tracked_frames
from mvba.folder import locked
from mvba.models.base import SlotModel
from mvba.report.animation import write_gif
from mvba.report.page import write_page
from mvba.report.pictures import overlay, png, segment_image
from probing.device import pick_device

DRAWN_CLIPS = 100  # unless data.test_scenes is given
_ANIMATION_SIZE = 640, 640
_SHOWN_FRAMES = range(0, 24, 3)
Tracked = Iterator[tuple[Item, dict[str, Labels]]]


def predict_clips(model: SlotModel, clips: list[Clip], out: Path, fit: str, crop: float) -> None:
    """Writes each clip's label maps and animation into a folder that no other result has."""
    for clip in clips:
        names = itertools.chain([clip.name], (f"{clip.name}-{n}" for n in itertools.count(2)))
        folder = next(out / name for name in names if not (out / name).exists())
        frames = tracked_frames(model, clip, fit, crop, methods_of(model)[:1])
        first = list(itertools.islice(frames, 1))  # so that a bad file leaves no folder
        require(first, f"clip {clip.name}: it has no frames")
        folder.mkdir(parents=True)
        write_gif(folder / "overlay.gif", _saved(itertools.chain(first, frames), folder))
        say(f"Tracked {clip.name}: {folder / 'overlay.gif'}")


def _saved(frames: Tracked, folder: Path) -> Iterator[Image.Image]:
    for number, (item, labels) in enumerate(frames):
        (segments,) = labels.values()
        write_file(folder / f"{number:05}_segments.png", png(segment_image(segments)))
        picture = overlay(item.image, segments)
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
    own_method = methods_of(model)[0]
    rows = []
    strips = {}
    with locked(out), progress() as report:
        for done, clip in enumerate(clips, 1):
            scores, strip = _scored(model, clip, fit, crop)
            rows += [{"clip": clip.name, "linked_by": x, **own} for x, own in scores.items()]
            strips[clip.name] = scores[own_method]["video_mbo"], strip
            # The first clips are shown, and the worst.
            worst = sorted(strips, key=lambda name: strips[name][0])[:2]
            strips = {x: strips[x] for x in strips if x in (*list(strips)[:2], *worst)}
            report("clips", done, len(clips))
        table = pd.DataFrame(rows)
        means = table.drop(columns="clip").groupby("linked_by", sort=False).mean().T.dropna()
        means = means.rename(columns={own_method: "model"}).rename_axis(
            index="metric", columns=None
        )
        write_table(out / "per_clip.csv", table)
        write_file(out / "floors.csv", means.to_csv())
        write_json(out / "summary.json", means["model"].to_dict())
        write_page(
            out / "report.html",
            "video",
            description=description,
            carries_slots=model.carries_slots,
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
    options = replace(options, frames=1)  # clips are read whole here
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
    """The scores under each method, and small pictures of a few frames under the model's own."""
    methods = methods_of(model)
    strip = {}

    def frames() -> Tracked:
        for number, (item, labels) in enumerate(tracked_frames(model, clip, fit, crop, methods)):
            if number in _SHOWN_FRAMES:
                strip[number] = overlay(item.image, labels[methods[0]])
                strip[number].thumbnail((128, 128))
            yield item, labels

    return clip_scores(frames()), strip
