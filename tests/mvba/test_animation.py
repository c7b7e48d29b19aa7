"""An overlay plays as long as its video."""

from pathlib import Path

import pytest
from PIL import Image, ImageSequence

from mvba.report.animation import write_gif


@pytest.mark.parametrize("rate", [5, 24, 29.97, 60, 240])
def test_an_animation_lasts_as_long_as_its_frames(rate):
    frames = [Image.new("L", (4, 4), number).convert("RGB") for number in range(120)]
    for frame in frames:
        frame.info["duration"] = 1000 / rate
    write_gif(Path("clip.gif"), frames)
    with Image.open("clip.gif") as gif:
        durations = [frame.info["duration"] for frame in ImageSequence.Iterator(gif)]
    assert sum(durations) == pytest.approx(120_000 / rate, abs=20)
    assert min(durations) >= 20
