"""Arrays to pictures."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

Arrays = Mapping[str, NDArray[Any]]

PICTURE = "picture "  # before the name of one of the model's own pictures
SLOT_VALUE = "slot "  # before its name, for each shown slot
ALL_VALUES = "all_"  # and for the slots in use in the whole test set

_MOST_SLOTS_SHOWN = 32
_LABEL_COLOURS = "e69f00 56b4e9 009e73 f0e442 0072b2 d55e00 cc79a7 999999 882255 44aa99 aa4499"
_IN_TURN = bytes.fromhex(_LABEL_COLOURS) * 24
_DARK = bytes.fromhex("202028")
_WHITE = bytes.fromhex("ffffff")
_PALETTE = _DARK + _IN_TURN[: 3 * 254] + _WHITE
_SEGMENT_PALETTE = _IN_TURN[: 3 * 255] + _WHITE


def label_image(labels: NDArray[np.integer]) -> Image.Image:
    """Returns a palette image whose pixel values are the labels.

    Ignored pixels are 255, and white.
    """
    values = np.where(labels > 0, (labels.astype(int) - 1) % 254 + 1, labels)
    image = Image.fromarray(values.astype(np.uint8))
    image.putpalette(_PALETTE)
    return image


def segment_image(segments: NDArray[np.integer]) -> Image.Image:
    """Returns a palette image of found segments.

    Segment 0 may be a close-up's subject, so it is not dark.
    """
    image = label_image(segments)
    image.putpalette(_SEGMENT_PALETTE)
    return image


def overlay(image: Image.Image, labels: NDArray[np.integer]) -> Image.Image:
    """Tints each segment, and outlines it in white. No segment is drawn as background."""
    colours = segment_image(labels).convert("RGB")
    tinted = np.array(Image.blend(image, colours, 0.4))
    thickness = max(2, round(min(image.size) / 150))
    is_edge = ndimage.maximum_filter(labels, thickness) != ndimage.minimum_filter(labels, thickness)
    tinted[is_edge] = 255
    return Image.fromarray(tinted)


def picture(array: NDArray[np.uint8]) -> Image.Image:
    """Converts an array, 3 x H x W or H x W, to an image."""
    return Image.fromarray(array.transpose(1, 2, 0) if array.ndim == 3 else array)


def png(image: Image.Image) -> bytes:
    """Encodes a picture as PNG."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def overview(arrays: Arrays, row: int) -> dict[str, Image.Image]:
    """Returns a scene's input, reconstruction, true masks,
    segments and the model's own pictures.
    """
    drawers: dict[str, Any] = {"image": picture, "reconstruction": picture}
    drawers |= {"truth": label_image, "segments": segment_image}
    pictures = {name: draw(arrays[name][row]) for name, draw in drawers.items() if name in arrays}
    if "truth" in arrays and "segments" in arrays:
        pictures["segments"] = label_image(
            like_truth(arrays["segments"][row], arrays["truth"][row])
        )
    for name in (name for name in arrays if name.startswith(PICTURE)):
        pictures[name.removeprefix(PICTURE)] = picture(arrays[name][row])
    return pictures


def like_truth(segments: NDArray[np.integer], truth: NDArray[np.integer]) -> NDArray[np.integer]:
    """Gives each segment the label, and so the colour, of the true object that it matches."""
    as_image = Image.fromarray(segments.astype(np.int32))
    at_true_size = np.asarray(as_image.resize(truth.shape[::-1], Image.Resampling.NEAREST))
    shared = np.zeros((max(0, int(truth.max())) + 1, int(segments.max()) + 1))
    np.add.at(shared, (truth[truth >= 0], at_true_size[truth >= 0]), 1)
    iou = shared / np.maximum(1, shared.sum(1, keepdims=True) + shared.sum(0) - shared)
    labels = len(shared) + np.arange(shared.shape[1])  # for those that match nothing
    for label, segment in zip(*linear_sum_assignment(iou, maximize=True), strict=True):
        if iou[label, segment] > 0:
            labels[segment] = label
    return labels[segments]


def overlays(arrays: Arrays, row: int) -> dict[str, Any]:
    """Returns the found and the true masks, at the image's size, as `wandb.Image` takes them."""
    layers = {}
    height, width = arrays["image"].shape[2:]
    for name, key, word in (("found", "segments", "slot"), ("truth", "truth", "object")):
        if key in arrays:
            labels = np.asarray(label_image(arrays[key][row]).resize((width, height)))
            names = {n: f"{word} {n}" for n in np.unique(labels).tolist()}
            if name == "truth":
                names |= {0: "background", 255: "ignored"}
            layers[name] = {"mask_data": labels, "class_labels": names}
    return layers


def slot_pictures(arrays: Arrays, row: int) -> list[Image.Image]:
    """Returns what each slot decodes, or else what it covers of the image,
    seen through its mask.
    """
    masks = arrays["masks"][row][:_MOST_SLOTS_SHOWN, None] / 255
    colours = arrays["image"][row]
    if "slot_images" in arrays:
        colours = arrays["slot_images"][row][:_MOST_SLOTS_SHOWN]
    return [picture(slot.astype(np.uint8)) for slot in masks * colours + (1 - masks) * 40]


def scene_rows(arrays: Arrays) -> list[list[Image.Image]]:
    """Returns, for each scene, its pictures and then those of its slots."""
    rows = range(len(arrays["image"]))
    return [[*overview(arrays, row).values(), *slot_pictures(arrays, row)] for row in rows]


def contact_sheet(rows: Sequence[Sequence[Image.Image]], size: int = 96) -> Image.Image:
    """Lays rows of pictures out on one sheet."""
    pitch = size + 4
    sheet = Image.new("RGB", (pitch * max(map(len, rows)), pitch * len(rows)), "white")
    for y, row in enumerate(rows):
        for x, image in enumerate(row):
            cell = image.convert("RGB").resize((size, size), Image.Resampling.NEAREST)
            sheet.paste(cell, (x * pitch + 2, y * pitch + 2))
    return sheet


def picture_arrays(images: Any, out: Any, truth: Any = None) -> dict[str, NDArray[Any]]:
    """Turns a `Decomposition` into compact arrays, with pictures and maps in 8 bits."""
    segments = out.masks.argmax(1) if out.labels is None else out.labels
    arrays = {"segments": segments.short().cpu().numpy()}
    pictures = {"image": images, "reconstruction": out.reconstruction, "masks": out.masks}
    pictures |= {"slot_images": out.slot_images, "maps": out.maps}
    pictures |= {PICTURE + name: part for name, part in out.pictures.items()}
    for name, part in pictures.items():
        if part is not None:
            arrays[name] = (part.clamp(0, 1) * 255).round().byte().cpu().numpy()
    for name, values in out.slot_values.items():
        arrays[f"{SLOT_VALUE}{name}"] = values.cpu().numpy()
    if truth is not None:
        arrays["truth"] = truth.cpu().numpy()
    return arrays
