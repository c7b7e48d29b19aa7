"""Opens image and mask files of every common kind, and brings them to one size alike."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from datamodules.discovery.source import Source
from datamodules.options import DataOptions
from datamodules.utils.errors import InputError, first_line, require

MAX_PIXELS = 64_000_000
MAX_OBJECTS = 1000
NEARLY_BLACK = 32  # an image whose brightest value is below this may have been saved in 12 bits
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF", "JPEG2000", "TGA")
_LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "GIF", "AVIF", "JPEG2000")
_TURNS: dict[int, Callable[[NDArray[Any]], NDArray[Any]]] = {  # by EXIF orientation
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: np.transpose,
    6: lambda x: np.rot90(x, -1),
    7: lambda x: np.rot90(x, 2).T,
    8: np.rot90,
}


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Opens an image without decoding it. Whatever goes wrong inside is reported under its name."""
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
    """Converts to 8-bit RGB.

    16 bits are scaled and not clipped, and transparent pixels become white.
    """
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
    """Reads a picture as RGB, and upright as a viewer shows it."""
    with opened(path) as file:
        return _upright(file)


def read_frames(path: Path) -> Iterator[Image.Image]:
    """Reads each frame of an animation or a stack, as `read_image` reads the first."""
    with opened(path) as file:
        if file.format == "GIF":  # Pillow gives the frames that are left of one, and no error
            is_whole = path.read_bytes().rstrip(b"\0").endswith(b"\0;")
            require(is_whole, f"{path}: it ends early; was it copied or downloaded whole?")
        for number in range(_frame_count(file)):
            file.seek(number)
            yield _upright(file)


def _frame_count(file: Image.Image) -> int:
    return 1 if file.format == "MPO" else getattr(file, "n_frames", 1)  # a JPEG with previews


def _upright(file: Image.Image) -> Image.Image:
    """Converts to upright RGB.

    The result's `info` says how many `frames` the file has, and whether it `is_lossy`.
    """
    frames = _frame_count(file)
    image = to_rgb(ImageOps.exif_transpose(file))
    image.info["frames"] = frames
    image.info["is_lossy"] = file.format in _LOSSY_FORMATS
    return image


def read_under_mask(
    path: Path, size: tuple[int, int], source: Source
) -> tuple[Image.Image, Callable[[NDArray[Any]], NDArray[Any]]]:
    """Returns the image upright, and a function that turns its mask to match.

    `size` is the mask's width and height.

    Labelling tools differ on EXIF rotation. The size shows which was meant, if the turn changes it.
    """
    with opened(path) as file:
        turn = file.getexif().get(ExifTags.Base.Orientation, 1)
        stored_size = file.size
        image = _upright(file)
    if turn not in _TURNS:
        return image, lambda ids: ids
    masks_on = source.options.masks_on
    if masks_on == "auto" and image.size == stored_size:
        source.doubt(
            "masks_on",
            f"{path} has an EXIF rotation, and its mask fits it both ways; set data.masks_on to "
            "upright or stored, as the masks were drawn",
        )
    if masks_on == "stored" or (masks_on == "auto" and size == stored_size != image.size):
        return image, _TURNS[turn]
    return image, lambda ids: ids


def crop_box(width: int, height: int, fit: str, crop: float) -> tuple[int, int, int, int]:
    """Returns the left, top, right and bottom of the part of an image that a model is shown."""
    if fit == "stretch":
        return 0, 0, width, height
    side = max(1, int(crop * min(width, height)))
    left = (width - side) // 2
    top = (height - side) // 2
    return left, top, left + side, top + side


def fit_image(
    image: Image.Image, size: int, framing: DataOptions | None = None
) -> NDArray[np.uint8]:
    """Makes the image square as `framing` says, or else by stretching it."""
    box = crop_box(*image.size, framing.fit, framing.crop) if framing else None
    resampling = Image.Resampling[framing.resize.upper() if framing else "BILINEAR"]
    return np.array(image.resize((size, size), resampling, box, reducing_gap=3))


def fit_labels(labels: NDArray[Any], size: int, fit: str, crop: float) -> NDArray[Any]:
    """Samples a label map at the centres of `fit_image`'s pixels."""
    left, top, right, bottom = crop_box(labels.shape[1], labels.shape[0], fit, crop)
    centres = (np.arange(size) + 0.5) / size
    rows = top + centres * (bottom - top)
    columns = left + centres * (right - left)
    return labels[rows.astype(int)][:, columns.astype(int)]


def fit_mask(
    ids: NDArray[np.integer], size: int, fit: str, crop: float, source: object
) -> tuple[NDArray[np.int16], list[int]]:
    """Fits a true mask, and numbers its objects from 1. Also returns the id that each had."""
    small = fit_labels(ids, size, fit, crop)
    objects = np.unique(small[small > 0])
    if len(objects) > MAX_OBJECTS:
        raise InputError(f"{source}: over the limit of {MAX_OBJECTS} objects; is it a mask?")
    mask = np.where(small > 0, np.searchsorted(objects, small) + 1, small).astype(np.int16)
    return mask, objects.tolist()
