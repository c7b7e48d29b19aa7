"""Mask images: what they hold, and which of it is background, one guess for a whole set."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ImageOps

from datamodules.discovery.source import Source
from datamodules.readers.images import opened
from datamodules.sample import IGNORE
from datamodules.utils.errors import InputError

T = TypeVar("T")
_SAMPLED = 64
_BLACK = "#000000"
_VOC_VOID = "#e0e0c0"


def spread_over(items: Sequence[T]) -> list[T]:
    """Takes the few items from which a whole set's encoding is guessed."""
    return list(items[:: math.ceil(len(items) / _SAMPLED) or 1])


def border(values: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([values[0], values[-1], values[1:-1, 0], values[1:-1, -1]])


@dataclass
class RawMask:
    values: NDArray[np.integer]  # H x W: numbers, palette entries, or colours as 0xRRGGBB
    is_colour: bool = False
    palette: dict[int, int] = field(default_factory=dict)  # of the entries in use

    @classmethod
    def of_pixels(cls, pixels: NDArray[Any]) -> "RawMask":
        """From H x W x 3. Grey that was saved as RGB is grey."""
        rgb = pixels.astype(np.int32)
        if not np.ptp(rgb, axis=2).any():
            return cls(rgb[..., 0])
        return cls(rgb[..., 0] << 16 | rgb[..., 1] << 8 | rgb[..., 2], is_colour=True)

    def meant_by(self, text: str) -> list[int]:
        """The values that a number or '#rrggbb' stands for in this mask."""
        if not text.startswith("#"):
            return [int(text) * (0x010101 if self.is_colour and int(text) < 256 else 1)]
        colour = int(text[1:], 16)
        if self.palette:  # entries beyond a short palette are all black
            return [entry for entry, own in self.palette.items() if own == colour][:1]
        if self.is_colour:
            return [colour]
        grey, is_coloured = divmod(colour, 0x010101)
        return [] if is_coloured else [grey]

    def where(self, texts: Sequence[str]) -> NDArray[np.bool_]:
        return np.isin(self.values, [value for text in texts for value in self.meant_by(text)])

    def usual_border(self) -> str | None:
        """What covers most of the border, as an option would name it."""
        values, counts = np.unique(border(self.values), return_counts=True)
        value = int(values[counts.argmax()])
        if 2 * counts.max() <= counts.sum():
            return None
        has_colour = self.is_colour or self.palette
        return f"#{self.palette.get(value, value):06x}" if has_colour else str(value)


def read_raw_mask(path: Path) -> RawMask:
    with opened(path) as file:
        if file.format == "JPEG" or (file.format == "WEBP" and _is_lossy(path)):
            kind = "JPEG" if file.format == "JPEG" else "lossy WebP"
            raise InputError(f"{path}: {kind} blurs the labels of a mask; save it as PNG")
        image = ImageOps.exif_transpose(file)
        if image.mode in ("RGBA", "LA"):  # what is transparent is no object, whatever lies below
            pixels = np.asarray(image.convert("RGBA"))
            colours = pixels[..., :3]
            is_clear = pixels[..., 3:] == 0
            if is_clear.any() and not np.ptp(colours, axis=(0, 1)).any():
                return RawMask(pixels[..., 3].astype(np.int32))
            return RawMask.of_pixels(np.where(is_clear & ~is_clear.all(), 0, colours))
        if len(image.getbands()) > 1:
            return RawMask.of_pixels(np.asarray(image.convert("RGB")))
        values = np.asarray(image)
        if (values != values.astype(np.int32)).any():
            raise ValueError("it holds fractions, not object ids")
        if image.mode != "P":
            return RawMask(values.astype(np.int32))
        table = bytes(image.getpalette() or []).ljust(768, b"\0")
        used = np.flatnonzero(np.bincount(values.ravel())).tolist()
        palette = {entry: int.from_bytes(table[3 * entry : 3 * entry + 3]) for entry in used}
        return RawMask(values.astype(np.int32), palette=palette)


def _is_lossy(path: Path) -> bool:
    """Pillow does not tell. A WebP's pixels are in a chunk called VP8L, or else 'VP8 '."""
    content = path.read_bytes()
    index = 12
    while index < len(content) and content[index : index + 4] not in (b"VP8L", b"VP8 "):
        size = int.from_bytes(content[index + 4 : index + 8], "little")
        index += 8 + size + size % 2
    return content[index : index + 4] == b"VP8 "


@dataclass
class MaskCode:
    background: Sequence[str]
    ignore: Sequence[str]

    def ids(self, mask: RawMask) -> NDArray[np.integer]:
        """An object's id is its value + 1, since 0 may be an object."""
        ids = np.where(mask.where(self.ignore) | (mask.values < 0), IGNORE, mask.values + 1)
        return np.where(mask.where(self.background), 0, ids)


def mask_code(source: Source, masks: Sequence[RawMask], are_classes: bool = False) -> MaskCode:
    """What the options say, and else what this sample of the set's masks suggests."""
    background = source.options.background
    ignore = source.options.ignore
    if background is None:
        background = _guess_background(source, masks)
        source.guess("background", ", ".join(background).replace(_BLACK, "0 or black"))
    elif background and not any(mask.where(background).any() for mask in masks):
        source.warn("background", f"data.background: {background[0]} is in none of the masks seen")
    if ignore is None:
        ignore = [
            text for text in _guess_void(source, masks, are_classes) if text not in background
        ]
        seen = [text for text in ignore if any(mask.where([text]).any() for mask in masks)]
        source.guess("ignore", ", ".join(seen) or "none was seen")
    return MaskCode(background, ignore)


def _guess_background(source: Source, masks: Sequence[RawMask]) -> list[str]:
    usual, count = Counter(mask.usual_border() for mask in masks).most_common(1)[0]
    if count < 0.8 * len(masks):
        usual = None
    if usual is not None and usual.startswith("-") and source.has_newest_rules:
        source.warn(
            "background",
            f"{usual} covers the masks' borders, so it is taken as the background, and 0 as an "
            "object; data.background overrides that",
        )
        return [usual]
    if 2 * sum(bool(mask.where([_BLACK]).any()) for mask in masks) >= len(masks):
        return [_BLACK]
    if usual is None:
        return ["0"]
    if not all(0 in mask.meant_by(usual) for mask in masks):
        source.warn(
            "background",
            f"the masks have no 0 or black, so {usual}, which covers their borders, is taken as "
            "the background; data.background overrides that",
        )
    return [usual]


def _guess_void(source: Source, masks: Sequence[RawMask], are_classes: bool) -> list[str]:
    """The value 255 marks pixels to leave out, as in VOC, if the other values are small ids.

    It counts as an object in a black-and-white mask, and in one whose values are evenly spread,
    such as 0, 85, 170 and 255.
    """
    numbered = [mask for mask in masks if not mask.is_colour]
    if 2 * len(numbered) < len(masks):
        return [_VOC_VOID]
    seen = {value for mask in numbered for value in np.unique(mask.values).tolist()} - {0}
    others = seen - {255}
    if 65535 in seen and min(seen) < 8:
        return ["65535"]
    if not others or max(others) > 255 or (254 in others and 255 in seen):
        return [_VOC_VOID]
    if min(others) < 8 or are_classes or any(mask.palette for mask in numbered):
        return ["255", _VOC_VOID]
    if 255 in seen:
        source.warn(
            "ignore",
            f"the masks' values start at {min(others)}, so 255 is taken as an object; if it marks "
            "pixels to leave out, set data.ignore to 255",
        )
    return [_VOC_VOID]
