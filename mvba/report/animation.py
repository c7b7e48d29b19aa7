"""Writes a GIF a frame at a time. Pillow's own `save` would hold all frames in memory."""

from collections.abc import Iterable
from pathlib import Path

from PIL import GifImagePlugin, Image

_MILLISECONDS = 80  # for each frame


def write_gif(path: Path, frames: Iterable[Image.Image]) -> None:
    """Every frame takes the size of the first."""
    size = None
    with path.open("wb") as file:
        for frame in frames:
            paletted = frame.resize(size or frame.size).quantize(method=Image.Quantize.FASTOCTREE)
            if size is None:
                size = frame.size
                file.writelines(GifImagePlugin.getheader(paletted, info={"loop": 0})[0])
            settings = {"duration": _MILLISECONDS, "include_color_table": True}
            file.writelines(GifImagePlugin.getdata(paletted, (0, 0), **settings))
        file.write(b";")  # the format's trailer
