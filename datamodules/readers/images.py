"""Opens image and mask files of every common kind, and brings them to one size alike."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from datamodules.utils.errors import InputError, first_line

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm")
MAX_PIXELS = 64_000_000
MAX_OBJECTS = 1000
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
_TURNS: dict[int, Callable[[NDArray[Any]], NDArray[Any]]] = {  # by EXIF orientation
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: np.transpose,
    6: lambda x: np.rot90(x, -1),
    7: lambda x: np.rot90(x, 2).T,
    8: np.rot90,
}


def natural_key(name: str) -> list[str]:
    """Sorts image_2 before image_10, the same on every system."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name]


def list_files(root: Path) -> list[str]:
    """Paths below `root`, relative and with '/', less hidden files and archive debris."""
    found, seen = list[str](), set[str]()
    for folder, folders, names in os.walk(root, followlinks=True):
        if os.path.realpath(folder) in seen:  # a link back up the tree
            folders.clear()
            continue
        seen.add(os.path.realpath(folder))
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        found += [prefix + name for name in names if not name.startswith(".")]
    return sorted(found, key=natural_key)


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """The file, not yet decoded. Whatever goes wrong inside is reported under its name."""
    too_large = InputError(f"{path}: larger than the limit of {MAX_PIXELS:,} pixels")
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except UnidentifiedImageError:
        raise InputError(f"{path}: not an image that can be read") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f"{path}: cannot read the image ({first_line(error)})") from error


# Our own, lower limit gives the message.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def to_rgb(image: Image.Image) -> Image.Image:
    """8-bit RGB. 16 bits are scaled, not clipped; transparent pixels become white."""
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image)
        peak = 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= peak:
            raise ValueError(f"its values are outside 0 to {peak}")
        image = Image.fromarray(np.rint(values * np.float32(255 / peak)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_image(path: Path) -> Image.Image:
    """RGB, upright as a viewer shows it."""
    with opened(path) as image:
        return to_rgb(ImageOps.exif_transpose(image))


def read_under_mask(
    path: Path, size: tuple[int, int], masks_on: str, warn: Callable[[str, str], None]
) -> tuple[Image.Image, Callable[[NDArray[Any]], NDArray[Any]]]:
    """The image upright, and what turns its mask to match. `size` is the mask's width and height.

    Labelling tools differ on EXIF rotation. The size shows which was meant, if the turn changes it.
    """
    with opened(path) as file:
        turn, stored_size = file.getexif().get(ExifTags.Base.Orientation, 1), file.size
        image = to_rgb(ImageOps.exif_transpose(file))
    if turn not in _TURNS:
        return image, lambda ids: ids
    if masks_on == "auto" and image.size == stored_size:
        warn(
            "exif",
            f"{path} has an EXIF rotation, and its mask is taken as drawn on the upright image; "
            "if it was drawn on the stored pixels, set data.masks_on to stored",
        )
    if masks_on == "stored" or (masks_on == "auto" and size == stored_size != image.size):
        return image, _TURNS[turn]
    return image, lambda ids: ids


def _box(width: int, height: int, fit: str, crop: float) -> tuple[int, int, int, int]:
    if fit == "stretch":
        return 0, 0, width, height
    side = max(1, int(crop * min(width, height)))
    left, top = (width - side) // 2, (height - side) // 2
    return left, top, left + side, top + side


def fit_image(
    image: Image.Image, side: int, fit: str = "stretch", crop: float = 1.0
) -> NDArray[np.uint8]:
    box = _box(*image.size, fit, crop)
    return np.array(image.resize((side, side), Image.Resampling.BILINEAR, box, reducing_gap=3))


def fit_mask(
    ids: NDArray[np.integer], side: int, fit: str, crop: float, source: object
) -> tuple[NDArray[np.int16], list[int]]:
    """Sampled at the centres of `fit_image`'s pixels, with the objects renumbered from 1; and the
    id that each had.
    """
    left, top, right, bottom = _box(ids.shape[1], ids.shape[0], fit, crop)
    centres = (np.arange(side) + 0.5) / side
    rows, columns = top + centres * (bottom - top), left + centres * (right - left)
    small = ids[rows.astype(int)][:, columns.astype(int)]
    objects = np.unique(small[small > 0])
    if len(objects) > MAX_OBJECTS:
        raise InputError(f"{source}: over the limit of {MAX_OBJECTS} objects; is it a mask?")
    mask = np.where(small > 0, np.searchsorted(objects, small) + 1, small).astype(np.int16)
    return mask, objects.tolist()
