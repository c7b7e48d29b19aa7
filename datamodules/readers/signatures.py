"""A few numbers for each image, by which its copies are known.

Any image is matched by a digest of its pixels. A photograph is also matched by a perceptual hash
(the signs of its lowest spatial frequencies), so that it is known after it was resized, mirrored or
saved as JPEG again. A drawing is not, since two different drawings can look almost the same.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.fft import dctn

Signatures = NDArray[np.int64]
"""N x 5: the kind of each image, its digest, its lossless size, and two words of its look."""

_KIND, _DIGEST, _LOSSLESS_SIZE = range(3)
_LOOK = slice(3, 5)
_BLANK, _DRAWING, _PHOTOGRAPH = range(3)

_THUMBNAIL = 48
_GREYS_OF_A_PHOTOGRAPH = 80  # in its thumbnail
_FREQUENCIES = 11  # along each axis, which gives 121 signs
_MOST_UNLIKE_SIGNS = 10  # of a copy; two different photographs have about 60


def _as_words(signs: NDArray[np.bool_]) -> NDArray[np.int64]:
    return np.packbits(np.pad(signs.ravel(), (0, 128 - signs.size))).view("<i8")


# A mirror changes the sign of every odd horizontal frequency.
_MIRRORED = _as_words(np.tile(np.arange(_FREQUENCIES) % 2 == 1, (_FREQUENCIES, 1)))


def pixel_digest(image: Image.Image) -> bytes:
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()


def signature_of(image: Image.Image) -> Signatures:
    """One row, for an RGB image."""
    digest = pixel_digest(image)
    small = image.convert("L").resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BOX)
    greys = len(small.getcolors() or [])
    kind = _DRAWING if greys > 1 else _BLANK
    if greys >= _GREYS_OF_A_PHOTOGRAPH:
        kind = _PHOTOGRAPH
    size = 0 if image.info.get("is_lossy") else image.width << 32 | image.height
    signs = dctn(np.asarray(small, np.float32))[:_FREQUENCIES, :_FREQUENCIES] > 0
    row = [kind, int.from_bytes(digest[:8], signed=True), size, *_as_words(signs)]
    return np.array(row, np.int64)


def joined(parts: Iterable[Signatures | None]) -> Signatures:
    """Each row once."""
    rows = [part.reshape(-1, 5) for part in parts if part is not None]
    return np.unique(np.concatenate([np.zeros((0, 5), np.int64), *rows]), axis=0)


def is_blank(signatures: Signatures) -> NDArray[np.bool_]:
    return np.equal(signatures[:, _KIND], _BLANK)


def has_copy(signatures: Signatures, among: Signatures) -> NDArray[np.bool_]:
    """Two lossless images of one size are copies only if they are equal or mirror each other."""
    found = np.isin(signatures[:, _DIGEST], among[:, _DIGEST])
    photographs = among[among[:, _KIND] == _PHOTOGRAPH]
    looks = np.ascontiguousarray(photographs[:, _LOOK].T).view(np.uint64)

    def unlike_signs(look: NDArray[np.int64]) -> NDArray[np.integer]:
        return np.bitwise_count(looks ^ look.view(np.uint64)[:, None]).sum(0)

    for row in np.flatnonzero(~found & (signatures[:, _KIND] == _PHOTOGRAPH)):
        look = signatures[row, _LOOK]
        size = signatures[row, _LOSSLESS_SIZE]
        may_be_changed = (size == 0) | (photographs[:, _LOSSLESS_SIZE] != size)
        is_alike = may_be_changed & (unlike_signs(look) <= _MOST_UNLIKE_SIGNS)
        is_mirror = unlike_signs(look ^ _MIRRORED) <= np.where(
            may_be_changed, _MOST_UNLIKE_SIGNS, 0
        )
        found[row] = (is_alike | is_mirror).any()
    return found
