"""Mask images: what they hold, and which of it is background, one guess for a whole set."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ImageOps

from datamodules.discovery.source import Source
from datamodules.manifest import Record
from datamodules.readers.base import with_values
from datamodules.readers.images import opened
from datamodules.sample import IGNORE
from datamodules.utils.errors import InputError, require

T = TypeVar("T")
_SAMPLED = 64
_BLACK = "#000000"
_VOC_VOID = "#e0e0c0"
_MOTS_VOID = 10000


def spread_over(items: Sequence[T]) -> list[T]:
    """Takes the few items from which a whole set's encoding is guessed."""
    return list(items[:: math.ceil(len(items) / _SAMPLED) or 1])


def border(values: NDArray[Any]) -> NDArray[Any]:
    """Returns the values along the four edges of a mask."""
    return np.concatenate([values[0], values[-1], values[1:-1, 0], values[1:-1, -1]])


@dataclass
class RawMask:
    """Holds a mask's values as its file has them, before any is taken for background."""

    values: NDArray[np.integer]  # H x W: numbers, palette entries, or colours as 0xRRGGBB
    is_colour: bool = False
    palette: dict[int, int] = field(default_factory=dict)  # of the entries in use

    @classmethod
    def of_pixels(cls, pixels: NDArray[Any]) -> "RawMask":
        """Makes a mask from pixels H x W x 3. Grey that was saved as RGB is grey."""
        rgb = pixels.astype(np.int32)
        if not np.ptp(rgb, axis=2).any():
            return cls(rgb[..., 0])
        return cls(rgb[..., 0] << 16 | rgb[..., 1] << 8 | rgb[..., 2], is_colour=True)

    def meant_by(self, text: str) -> list[int]:
        """Returns the values that a number or '#rrggbb' stands for in this mask."""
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
        """Returns what covers most of the border, as an option would name it."""
        values, counts = np.unique(border(self.values), return_counts=True)
        value = int(values[counts.argmax()])
        if 2 * counts.max() <= counts.sum():
            return None
        has_colour = self.is_colour or self.palette
        return f"#{self.palette.get(value, value):06x}" if has_colour else str(value)


def read_raw_mask(path: Path) -> RawMask:
    """Reads a mask file. It refuses lossy formats, which blur labels."""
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
    """Returns whether a WebP file is lossy, which Pillow does not tell.

    Its pixels are then in a chunk called 'VP8 ', and not VP8L.
    """
    content = path.read_bytes()
    index = 12
    while index < len(content) and content[index : index + 4] not in (b"VP8L", b"VP8 "):
        size = int.from_bytes(content[index + 4 : index + 8], "little")
        index += 8 + size + size % 2
    return content[index : index + 4] == b"VP8 "


def is_blurred(ids: NDArray[np.integer]) -> bool:
    """Returns whether a mask was resized with interpolation.

    Blurring leaves values at the edges, which nowhere fill a square of 2 x 2 pixels.
    """
    corner = ids[:-1, :-1]
    is_solid = (corner == ids[1:, :-1]) & (corner == ids[:-1, 1:]) & (corner == ids[1:, 1:])
    thin_values = np.setdiff1d(ids[ids > 0], corner[is_solid])
    return len(thin_values) > 4 and max(_ramp_share(ids), _ramp_share(ids.T)) > 0.2


def _ramp_share(ids: NDArray[np.integer]) -> float:
    """Returns the share of the steps along rows that lead at once to a third value."""
    a = ids[:, :-2]
    b = ids[:, 1:-1]
    c = ids[:, 2:]
    steps = (a != b) & (a >= 0) & (b >= 0)
    return float((steps & (b != c) & (a != c) & (c >= 0)).sum() / max(20, steps.sum()))


def is_soft(values: NDArray[np.integer]) -> bool:
    """Returns whether a map has many values that change by small steps, as probabilities do."""
    steps = np.concatenate([np.diff(values, axis=axis).ravel() for axis in (0, 1)])
    steps = np.abs(steps[steps != 0])
    return len(np.unique(values)) > 32 and float(np.mean(steps <= 3)) > 0.9


def object_ids(mask: RawMask, record: Record) -> NDArray[np.integer]:
    """Converts a mask's values to ids.

    An object's id is its value + 1, since 0 may be an object.
    """
    ids = np.where(mask.where(record.ignore or ()) | (mask.values < 0), IGNORE, mask.values + 1)
    return np.where(mask.where(record.background or ()), 0, ids)


def with_mask_values(
    source: Source, records: list[Record], read: Callable[[Record], RawMask]
) -> list[Record]:
    """Fills in `background` and `ignore`. What nobody states is guessed from a sample of masks."""
    masked = [record for record in records if record.masks]
    are_classes = any(record.has_class_mask for record in masked)

    @cache
    def sample() -> list[RawMask]:
        return list(map(read, spread_over(masked)))

    def is_seen(texts: Sequence[str]) -> bool:
        return any(mask.where(texts).any() for mask in sample())

    def guess_background() -> list[str]:
        background = _guess_background(source, sample())
        source.guess("background", ", ".join(background).replace(_BLACK, "0 or black"))
        return background

    def guess_ignore() -> list[str]:
        ignore = guess_void(source, sample(), are_classes)
        source.guess("ignore", ", ".join(x for x in ignore if is_seen([x])) or "none was seen")
        return ignore

    stated = source.options.background
    if stated and any(record.background is None for record in masked):
        require(
            is_seen(stated) or "background" in source.settled,
            f"data.background: {stated[0]} is in none of the {len(sample())} masks that were "
            "looked at; set it to none if they have no background",
        )
    records = with_values(source, records, "background", guess_background)
    return with_values(source, records, "ignore", guess_ignore)


def _guess_background(source: Source, masks: Sequence[RawMask]) -> list[str]:
    usual, count = Counter(mask.usual_border() for mask in masks).most_common(1)[0]
    if count < 0.8 * len(masks):
        usual = None
    if usual is not None and usual.startswith("-"):
        if sum(mask.where(["0"]).sum() > mask.where([usual]).sum() for mask in masks):
            source.doubt(
                "background",
                f"{usual} covers the borders of the masks below {source.root}, but 0 covers more "
                "of some; set data.background to the one that is the background",
            )
        return [usual]
    if 2 * sum(bool(mask.where([_BLACK]).any()) for mask in masks) >= len(masks):
        return [_BLACK]
    return [usual or "0"]


def guess_void(source: Source, masks: Sequence[RawMask], are_classes: bool) -> list[str]:
    """Guesses the ignored values.

    255 marks pixels to leave out, as in VOC, if the other values are small ids.

    It counts as an object in a black-and-white mask, and in one whose values are evenly spread,
    such as 0, 85, 170 and 255. Beside ids of 1000 x class + instance, MOTS leaves out 10000.
    """
    numbered = [mask for mask in masks if not mask.is_colour]
    if 2 * len(numbered) < len(masks):
        return [_VOC_VOID]
    values_by_mask = [set(np.unique(mask.values).tolist()) - {0} for mask in numbered]
    seen = set().union(*values_by_mask)
    others = seen - {255}
    if 65535 in seen and min(seen) < 8:
        return ["65535"]
    if seen and min(seen) >= 1000 and max(seen) <= _MOTS_VOID:
        return [str(_MOTS_VOID)]
    if not others or max(others) > 255 or (254 in others and 255 in seen):
        return [_VOC_VOID]
    if min(others) < 8 or are_classes or any(mask.palette for mask in numbered):
        return ["255", _VOC_VOID]
    if 255 in seen and not (_is_evenly_spread(seen) or all(map(_is_evenly_spread, values_by_mask))):
        source.doubt(
            "ignore",
            f"the values of the masks below {source.root} start at {min(others)}, so 255 may be an "
            "object or mark pixels to leave out; set data.ignore to none or to 255",
        )
    return [_VOC_VOID]


def _is_evenly_spread(values: set[int]) -> bool:
    """Returns whether the greys lie at equal steps, which may start at 0."""
    steps = np.diff(sorted(values if len(values) > 2 else {0, *values}))
    return len(steps) < 2 or bool(np.ptp(steps) <= 1)
