"""What is kept of each image so that its copies can be found, and the test of a copy by pixels.

A signature has digests of the image and of its mirror images, and a thumbnail. Equal digests prove
a copy. Thumbnails propose the images that a resized or recompressed copy may be of.
"""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from scipy import ndimage
from scipy.spatial import KDTree

Signatures = NDArray[np.int64]
"""A row for each image, with the columns below."""

IS_BLANK, DIGEST, LOSSLESS_SIZE, HAS_THUMBNAIL = range(4)
_MIRROR_DIGESTS = slice(4, 6)
_THUMBNAIL = slice(6, None)  # its bytes, eight in a column
_SIDE = 12
WIDTH = 6 + _SIDE * _SIDE * 3 // 8

_COMPONENTS = 12  # the principal components of the thumbnails, in which they are searched
_SEARCHED = 48  # the thumbnails that this search returns, for each way of mirroring
_NEIGHBOURS = 4  # those of them that differ least, which are proposed
_PROPOSED_GAP = 40  # the most by which two thumbnails may differ, in grey levels, to be proposed
_PROPOSED_RMS = 12
_PROVEN_GAP = 4  # the same to count as a copy, if there are no more pixels to compare

# Two images are compared as means over cells, since JPEG and resizing change single pixels.
_BRIGHTNESS_CELL = 4  # pixels
_COLOUR_CELL = 8  # JPEG keeps colour at half the resolution
_NOISE = 6  # grey levels by which a cell's mean may differ
_SHARE_OF_CONTRAST = 0.15  # it may differ further by this share of the contrast around it

_MIRRORS = (lambda image: image, ImageOps.mirror, ImageOps.flip)
_MIRROR_AXES = ((), (2,), (1,))  # the same, for thumbnails N x H x W x 3


class Candidate(NamedTuple):
    """An image that may be a copy of a known one."""

    row: int
    known_row: int
    mirror: int  # 0 for none, 1 for left and right, 2 for top and bottom
    thumbnails_agree: bool


def pixel_digest(image: Image.Image) -> bytes:
    """Returns a hash of an image's size and pixels."""
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()


def signature_of(image: Image.Image) -> Signatures:
    """Returns one row, for an RGB image."""
    digest, *of_mirrors = (
        int.from_bytes(pixel_digest(x(image))[:8], signed=True) for x in _MIRRORS
    )
    thumbnail = np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))
    is_blank = not np.ptp(thumbnail, axis=(0, 1)).any()
    size = 0 if image.info.get("is_lossy") else image.width << 32 | image.height
    first_columns = [is_blank, digest, size, True, *of_mirrors]
    return np.array([*first_columns, *thumbnail.ravel().view("<i8")], np.int64)


def joined(parts: Iterable[Signatures | None]) -> Signatures:
    """Has each image once, with its thumbnail if any part has that."""
    given = [part.reshape(-1, WIDTH) for part in parts if part is not None]
    rows = np.concatenate([np.zeros((0, WIDTH), np.int64), *given])
    rows = rows[np.argsort(-rows[:, HAS_THUMBNAIL], kind="stable")]
    return rows[np.unique(rows[:, DIGEST], return_index=True)[1]]


def is_exact_copy(signatures: Signatures, known: Signatures) -> NDArray[np.bool_]:
    """Returns whether each image, or a mirror image of it, equals a known one pixel for pixel."""
    digests = np.column_stack([signatures[:, DIGEST], signatures[:, _MIRROR_DIGESTS]])
    return np.asarray(np.isin(digests, known[:, DIGEST]).any(1))


def candidates(signatures: Signatures, known: Signatures) -> Iterator[Candidate]:
    """Proposes, for each image, the few known ones whose thumbnails are nearest to its own.

    Two lossless images of one size are never proposed, since a copy would be exact.
    """
    known_rows = np.flatnonzero(known[:, HAS_THUMBNAIL])
    if not (len(signatures) and len(known_rows)):
        return
    theirs = _thumbnails(known[known_rows])
    sample = theirs[:: len(theirs) // 1000 + 1].reshape(-1, _SIDE * _SIDE * 3).astype(np.float32)
    axes = np.linalg.eigh(np.cov(np.vstack([sample, sample]).T))[1][:, -_COMPONENTS:]

    def projected(thumbnails: NDArray[np.uint8]) -> NDArray[np.floating]:
        return np.asarray(thumbnails.reshape(len(thumbnails), -1) @ axes.astype(np.float32))

    tree = KDTree(projected(theirs))
    radius = _PROPOSED_RMS * len(axes) ** 0.5
    for mirror, mirror_axes in enumerate(_MIRROR_AXES):
        ours = np.flip(_thumbnails(signatures), mirror_axes)
        near = tree.query(projected(ours), _SEARCHED, eps=2, distance_upper_bound=radius)[1]
        for row, found in enumerate(near):
            others = found[found < len(theirs)]
            if size := signatures[row, LOSSLESS_SIZE]:
                others = others[known[known_rows[others], LOSSLESS_SIZE] != size]
            if not len(others):
                continue
            gaps = np.abs(theirs[others] - ours[row].astype(np.int16)).max((1, 2, 3))
            for place in np.argsort(gaps, kind="stable")[:_NEIGHBOURS]:
                if gaps[place] <= _PROPOSED_GAP:
                    agree = bool(gaps[place] <= _PROVEN_GAP)
                    yield Candidate(row, int(known_rows[others[place]]), mirror, agree)


def _thumbnails(signatures: Signatures) -> NDArray[np.uint8]:
    words = np.ascontiguousarray(signatures[:, _THUMBNAIL], "<i8")
    return words.view(np.uint8).reshape(-1, _SIDE, _SIDE, 3)


def shows_the_same(image: Image.Image, other: Image.Image, mirror: int = 0) -> bool:
    """Returns whether two images agree everywhere, up to the noise of resizing and compression."""
    pair = _MIRRORS[mirror](image), other
    for mode, cell in (("L", _BRIGHTNESS_CELL), ("RGB", _COLOUR_CELL)):
        grid = [max(1, min(sides) // cell) for sides in zip(image.size, other.size, strict=True)]
        first, second = (
            np.atleast_3d(
                np.asarray(x.convert(mode).resize(grid, Image.Resampling.BILINEAR), np.int16)
            )
            for x in pair
        )
        # An object that only one image has must not excuse itself by its own edges.
        contrast = np.minimum(_contrast(first), _contrast(second))
        if (np.abs(first - second) > _NOISE + _SHARE_OF_CONTRAST * contrast).any():
            return False
    return True


def _contrast(cells: NDArray[np.int16]) -> NDArray[np.int16]:
    """Returns the range of values around each cell, in the channel where that is widest."""
    around = (3, 3, 1)
    spread = ndimage.maximum_filter(cells, around) - ndimage.minimum_filter(cells, around)
    return np.asarray(spread.max(2, keepdims=True))
