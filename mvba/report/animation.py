"""Writes a GIF a frame at a time. Pillow's own `save` would hold all frames in memory."""

from collections.abc import Iterable
from pathlib import Path

from PIL import GifImagePlugin, Image

_USUAL_MILLISECONDS = 80
_LEAST_MILLISECONDS = 20  # browsers slow down a shorter frame


def write_gif(path: Path, frames: Iterable[Image.Image]) -> None:
    """Writes an animated GIF.

    Every frame takes the size of the first, and lasts the `duration` in its `info`.

    A GIF counts hundredths of a second, so what is lost to rounding goes to the next frame.
    """
    size = None
    unshown_milliseconds = 0.0
    with path.open("wb") as file:
        for frame in frames:
            unshown_milliseconds += frame.info.get("duration") or _USUAL_MILLISECONDS
            if size is not None and round(unshown_milliseconds, -1) < _LEAST_MILLISECONDS:
                continue
            duration = max(_LEAST_MILLISECONDS, int(round(unshown_milliseconds, -1)))
            unshown_milliseconds -= duration

            paletted = frame.resize(size or frame.size).quantize(method=Image.Quantize.FASTOCTREE)
            if size is None:
                size = frame.size
                file.writelines(GifImagePlugin.getheader(paletted, info={"loop": 0})[0])
            settings = {"duration": duration, "include_color_table": True}
            file.writelines(GifImagePlugin.getdata(paletted, (0, 0), **settings))
        file.write(b";")  # the format's trailer
