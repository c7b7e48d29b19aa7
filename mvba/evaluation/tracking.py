"""`mvba.track`, and `mvba predict --video`."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from datamodules.clips import Clip
from datamodules.options import IMAGE_SIZES, DataOptions
from datamodules.readers.base import Item
from datamodules.utils.errors import require
from datamodules.utils.files import write_file
from mvba.console import say
from mvba.evaluation.sources import ModelSource, open_model
from mvba.images import checked_images
from mvba.models.base import SlotModel
from mvba.models.decomposition import Decomposition, concatenated
from mvba.module import MVBAModule
from mvba.postprocess.tracked import Labels, Tracked, Way, methods_of, tracked_frames
from mvba.predictor import Predictor
from mvba.report.animation import write_gif
from mvba.report.pictures import overlay, png, segment_image

_ANIMATION_SIDE = 640


def track(model: ModelSource, frames: Any, method: str | None = None) -> Decomposition:
    """Splits the frames of a video into objects, so that slot k stays one object throughout.

    Args:
        model: Whatever `evaluate` takes.
        frames: T x 3 x H x W in [0, 1].
        method: Under `carried`, the model follows the objects itself. Under `memory`, and the
            baselines `overlap` and `colour`, each frame's segments are linked to those before. The
            default is `carried` if the model can do that, and else `memory`.
    """
    frames = checked_images(frames)
    # A module of the user's does not say what size it takes, so it gets that of the frames,
    # within the limits of `data.image_size`.
    is_custom = isinstance(model, nn.Module) and not isinstance(
        model, SlotModel | Predictor | MVBAModule
    )
    side = int(np.clip(max(frames.shape[2:]), *IMAGE_SIZES))
    settings = {"data.image_size": side} if is_custom else {}
    opened = open_model(model, settings).model
    methods = methods_of(opened)
    way = Way(method or methods[0])
    require(
        way.method in methods, f"method: {opened.title} has {', '.join(methods)}, not {method!r}"
    )
    return concatenated(Tracked(opened, [way])(frames)[way])


def predict_clips(model: Predictor, clips: list[Clip], out: Path, framing: DataOptions) -> None:
    """Writes each clip's label maps and animation into a folder that no other result has.

    The folder gets its name only when the clip has been tracked to its end.
    """
    for clip in clips:
        frames = tracked_frames(model, clip, framing, [Way(methods_of(model)[0])])
        first = list(itertools.islice(frames, 1))  # so that a bad file leaves no folder
        require(first, f"clip {clip.name}: it has no frames")
        out.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(".partial", ".", out) as hidden:
            draft = Path(hidden, "clip")
            draft.mkdir()
            write_gif(draft / "overlay.gif", _saved(itertools.chain(first, frames), clip, draft))
            names = itertools.chain([clip.name], (f"{clip.name}-{n}" for n in itertools.count(2)))
            folder = draft.rename(next(out / name for name in names if not (out / name).exists()))
        say(f"Tracked {clip.name}: {folder / 'overlay.gif'}")


def _saved(
    frames: Iterator[tuple[Item, dict[Way, Labels]]], clip: Clip, folder: Path
) -> Iterator[Image.Image]:
    """Saves each label map under its frame's name or number, and yields the frame's overlay."""
    for number, (item, labels) in enumerate(frames):
        (segments,) = labels.values()
        name = clip.frame_names[number] if clip.frame_names else f"{number:05}"
        write_file(folder / f"{name}_segments.png", png(segment_image(segments)))
        picture = overlay(item.image, segments)
        shown_width = picture.width * item.image.info.get("pixel_aspect", 1)
        scale = min(1, _ANIMATION_SIDE / max(shown_width, picture.height))
        picture = picture.resize([math.ceil(scale * x) for x in (shown_width, picture.height)])
        picture.info["duration"] = item.image.info.get("duration")
        yield picture
