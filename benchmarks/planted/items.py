"""Stand-ins for the published tests, in which text, colour or distance give a part away."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.planted.seeing import NAMES, PALETTE
from datamodules.synthetic.stimuli import Look, on_grid, render
from datamodules.utils.random_streams import RandomStream

_SIDE = 224
_BAR = 56  # wide, with its gap
_GAP = 4


def write_foils(folder: Path, seed: int, images: int = 64) -> Path:
    """Writes scenes with captions and foils.

    A true caption begins with the circle, and its foil with the square. An image has two.
    """
    rows = []
    for number in range(images):
        rng = RandomStream("planted foils", seed, number)
        first, second = rng.shuffled(NAMES)[:2]
        objects = on_grid(rng, [Look(first, "circle"), Look(second, "square")], 64, across=2)
        Image.fromarray(render(objects, 64)).save(folder / f"{number}.png")
        for word in ("and", "beside"):
            caption = f"a {first} circle {word} a {second} square"
            foil = f"a {first} square {word} a {second} circle"
            rows.append({"image": f"{number}.png", "caption": caption, "foil": foil})
    pd.DataFrame(rows).to_csv(folder / "foils.csv", index=False)
    return folder / "foils.csv"


def write_dots(folder: Path, seed: int, images: int = 32) -> Path:
    """Writes two-dot trials on upright bars of two colours.

    The second dot lies further down its bar, or on the next.
    """
    rng = np.random.default_rng(seed)
    rows = []
    for number in range(images):
        image = np.zeros((_SIDE, _SIDE, 3), np.uint8)
        colours = rng.permutation(PALETTE)[:2]
        for left in range(0, _SIDE, _BAR):
            image[:, left : left + _BAR - _GAP] = rng.choice(colours)
        Image.fromarray(image).save(folder / f"{number}.png")

        for is_same in (True, True, False, False):
            x = int(_BAR * rng.integers(3) + _BAR // 2)
            y = int(rng.integers(_SIDE // 2))
            second = [x, y + int(rng.integers(30, 80))] if is_same else [x + _BAR, y]
            row = {"image": f"{number}.png", "first_dot_xy": [x, y], "second_dot_xy": second}
            rows.append(row | {"same": is_same, "rt": rng.uniform(500, 900)})
    pd.DataFrame(rows).to_csv(folder / "dots.csv", index=False)
    return folder / "dots.csv"
