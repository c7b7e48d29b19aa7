"""Opens image and mask files of every common kind, and brings them to one size alike."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from datamodules.sample import IGNORE
from datamodules.support.errors import InputError, first_line

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm")
MAX_PIXELS = 64_000_000
MAX_OBJECTS = 1000
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
_VOC_VOID = (224, 224, 192)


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


def read_mask(path: Path) -> NDArray[np.int32]:
    """One id for each pixel: 0 (or black) is background, 255 in an indexed mask is IGNORE."""
    with opened(path) as file:
        if file.format == "JPEG":
            raise InputError(f"{path}: JPEG blurs the labels of a mask; save it as PNG")
        image = ImageOps.exif_transpose(file)
        if image.mode == "LA":
            image = image.convert("L")
        if len(image.getbands()) > 1:
            rgb = np.asarray(image.convert("RGB")).astype(np.int32)
            if np.ptp(rgb, axis=2).any():
                ids = rgb[..., 0] << 16 | rgb[..., 1] << 8 | rgb[..., 2]
                return np.where((rgb == _VOC_VOID).all(2), IGNORE, ids)
            image = image.convert("L")
        ids = np.asarray(image).astype(np.int32)
        # A grey mask of only 0 and 255 is one white object, not a void with no object.
        if image.mode == "P" or (image.mode == "L" and ((ids > 0) & (ids < 255)).any()):
            ids[ids == 255] = IGNORE
        return ids


def _box(width: int, height: int, fit: str) -> tuple[int, int, int, int]:
    if fit == "stretch":
        return 0, 0, width, height
    side = min(width, height)
    left, top = (width - side) // 2, (height - side) // 2
    return left, top, left + side, top + side


def fit_image(image: Image.Image, side: int, fit: str = "stretch") -> NDArray[np.uint8]:
    box = _box(*image.size, fit)
    return np.array(image.resize((side, side), Image.Resampling.BILINEAR, box, reducing_gap=3))


def fit_mask(ids: NDArray[np.integer], side: int, fit: str, source: object) -> NDArray[np.int16]:
    """Sampled at the centres of `fit_image`'s pixels, with the objects renumbered from 1."""
    left, top, right, bottom = _box(ids.shape[1], ids.shape[0], fit)
    centres = (np.arange(side) + 0.5) / side
    rows, columns = top + centres * (bottom - top), left + centres * (right - left)
    small = ids[rows.astype(int)][:, columns.astype(int)]
    objects = np.unique(small[small > 0])
    if len(objects) > MAX_OBJECTS:
        raise InputError(f"{source}: over the limit of {MAX_OBJECTS} objects; is it a mask?")
    return np.where(small > 0, np.searchsorted(objects, small) + 1, small).astype(np.int16)
