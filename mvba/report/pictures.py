"""Arrays to pictures."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Arrays = Mapping[str, NDArray[Any]]

_LABEL_COLOURS = "e69f00 56b4e9 009e73 f0e442 0072b2 d55e00 cc79a7 999999 882255 44aa99 aa4499"
_PALETTE = bytes.fromhex("202028" + (_LABEL_COLOURS.replace(" ", "") * 24)[: 6 * 254] + "ffffff")


def label_image(labels: NDArray[np.integer]) -> Image.Image:
    """A palette image whose pixel values are the labels. Ignored pixels are 255, and white."""
    values = np.where(labels > 0, (labels.astype(int) - 1) % 254 + 1, labels)
    image = Image.fromarray(values.astype(np.uint8))
    image.putpalette(_PALETTE)
    return image


def picture(array: NDArray[np.uint8]) -> Image.Image:
    """3 x H x W or H x W."""
    return Image.fromarray(array.transpose(1, 2, 0) if array.ndim == 3 else array)


def png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def overview(arrays: Arrays, row: int) -> dict[str, Image.Image]:
    """A scene's input, reconstruction, true masks and segments, as far as they exist."""
    drawers: dict[str, Any] = {"image": picture, "reconstruction": picture}
    drawers |= {"truth": label_image, "segments": label_image}
    return {name: draw(arrays[name][row]) for name, draw in drawers.items() if name in arrays}


def overlays(arrays: Arrays, row: int) -> dict[str, Any]:
    """The found and the true masks, at the image's size, as `wandb.Image` takes them."""
    found, size = {}, arrays["image"].shape[:1:-1]
    for name, key, word in (("found", "segments", "slot"), ("truth", "truth", "object")):
        if key in arrays:
            labels = np.asarray(label_image(arrays[key][row]).resize(size))
            names = {n: f"{word} {n}" for n in np.unique(labels).tolist()}
            names |= {0: "background", 255: "ignored"} if name == "truth" else {}
            found[name] = {"mask_data": labels, "class_labels": names}
    return found


def slot_pictures(arrays: Arrays, row: int) -> list[Image.Image]:
    """What each slot paints (or covers, for a model of features), through its mask."""
    masks = arrays["masks"][row][:, None] / 255
    paint = arrays["slot_images" if "slot_images" in arrays else "image"][row]
    return [picture(slot.astype(np.uint8)) for slot in masks * paint + (1 - masks) * 40]


def scene_rows(arrays: Arrays) -> list[list[Image.Image]]:
    rows = range(len(arrays["image"]))
    return [[*overview(arrays, row).values(), *slot_pictures(arrays, row)] for row in rows]


def contact_sheet(rows: Sequence[Sequence[Image.Image]], side: int = 96) -> Image.Image:
    pitch = side + 4
    sheet = Image.new("RGB", (pitch * max(map(len, rows)), pitch * len(rows)), "white")
    for y, row in enumerate(rows):
        for x, image in enumerate(row):
            cell = image.convert("RGB").resize((side, side), Image.Resampling.NEAREST)
            sheet.paste(cell, (x * pitch + 2, y * pitch + 2))
    return sheet


def picture_arrays(
    images: Any, out: Mapping[str, Any], truth: Any = None
) -> dict[str, NDArray[Any]]:
    """The tensors of a decomposition as compact arrays: pictures and maps in 8 bits."""
    parts = {name: x.cpu() for name, x in {**out, "image": images}.items() if x is not None}
    found = {"segments": parts["masks"].argmax(1).short().numpy()}
    for name in ("image", "reconstruction", "masks", "slot_images", "where", "attention"):
        if name in parts:
            found[name] = (parts[name].clamp(0, 1) * 255).round().byte().numpy()
    found |= {name: parts[name].numpy() for name in ("alpha_where", "alpha_what") if name in parts}
    return found | ({} if truth is None else {"truth": truth.cpu().numpy()})
