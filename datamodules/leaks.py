"""Keeps training images, their copies and the frames of training videos out of the test split."""

import hashlib
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datamodules.manifest import file_and_part
from datamodules.readers.signatures import (
    DIGEST,
    HAS_THUMBNAIL,
    IS_BLANK,
    WIDTH,
    Signatures,
    candidates,
    is_exact_copy,
    joined,
    shows_the_same,
    signature_of,
)
from datamodules.readers.stored import StoredData
from datamodules.sample import Split
from datamodules.utils.cores import usable_cores
from datamodules.utils.errors import InputError
from datamodules.utils.files import cache_folder, write_file

COPY = "copies of training images"
FRAME = "frames of training videos"
OF_ANOTHER_ARM = "left out of another arm's test set"
_SIGNATURE_VERSION = 2


class LeakFinder:
    """Knows the signatures of a data set's images. Each image is decoded for that at most once."""

    def __init__(self, data: StoredData) -> None:
        self.data = data
        self._training_images: Signatures | None = None
        self._by_row: dict[int, Signatures] = {}

    def notice(self, row: int, image: Image.Image) -> None:
        """Takes an image that was decoded anyway."""
        self._by_row[row] = signature_of(image)

    def recall(self, training_images: Signatures) -> None:
        """Takes the signatures that a checkpoint of this very data has, to save reading it all."""
        if training_images[:, HAS_THUMBNAIL].all():
            self._training_images = training_images

    def of_training(self) -> Signatures:
        if self._training_images is None:
            self._training_images = joined([self._signatures("train")])
        return self._training_images

    def training_image(self, digest: int) -> Image.Image | None:
        """Returns the training image with this digest, if this data has it."""
        row = self._training_rows.get(digest)
        return None if row is None else self._image(row)

    @cached_property
    def _training_rows(self) -> dict[int, int]:
        digests = self._signatures("train")[:, DIGEST].tolist()
        return dict(zip(digests, self.data.rows_of("train"), strict=True))

    def _image(self, row: int) -> Image.Image:
        return self.data.reader_of(row).image(self.data.records[row])

    def _are_copies(
        self,
        rows: list[int],
        signatures: Signatures,
        seen: Signatures,
        others: Sequence["LeakFinder"],
    ) -> NDArray[np.bool_]:
        """Compares each proposed pair by its pixels, or by its thumbnails if the files are gone."""
        is_copy = is_exact_copy(signatures, seen)
        last_row, image = -1, Image.Image()
        for candidate in sorted(candidates(signatures, seen)):
            if is_copy[candidate.row]:
                continue
            digest = int(seen[candidate.known_row, DIGEST])
            found = (finder.training_image(digest) for finder in (self, *others))
            original = next((x for x in found if x is not None), None)
            if original is None:
                is_copy[candidate.row] = candidate.thumbnails_agree
                continue
            if candidate.row != last_row:
                last_row, image = candidate.row, self._image(rows[candidate.row])
            is_copy[candidate.row] = shows_the_same(image, original, candidate.mirror)
        return is_copy

    def leaks(self, seen: Signatures, others: Sequence["LeakFinder"] = ()) -> dict[int, str]:
        """Returns the reason to leave out each such row of the test split.

        Args:
            seen: The images that were trained on.
            others: Further data sets in which those images may be looked up.
        """
        records = self.data.records
        tests = self.data.rows_of("test")
        if not (tests and len(seen)):
            return {}

        signatures = self._signatures("test")
        is_copy = self._are_copies(tests, signatures, seen, others)
        reasons = {row: COPY for row, copy in zip(tests, is_copy, strict=True) if copy}
        # One frame gives its whole video away, unless it is blank.
        copied_frames = [
            row for row, x in zip(tests, is_copy & (signatures[:, IS_BLANK] == 0), strict=True) if x
        ]
        trained = [records[row] for row in (*self.data.rows_of("train"), *copied_frames)]
        videos = {record.video for record in trained} - {""}
        groups = {record.group for record in trained} - {""}
        for row in tests:
            record = records[row]
            if record.video in videos or record.group in groups:
                reasons.setdefault(row, FRAME if record.video else COPY)
        return dict(sorted(reasons.items()))

    def _signatures(self, split: Split) -> Signatures:
        """Returns the signatures of a split's images, in the order of its rows.

        A cache that cannot be read or written only costs time.
        """
        rows = self.data.rows_of(split)
        file = self._cache_file(rows)
        if file:
            with suppress(OSError, ValueError, EOFError):
                return np.asarray(np.load(file), np.int64).reshape(len(rows), WIDTH)

        def sign(row: int) -> Signatures:
            if row not in self._by_row:
                self.notice(row, self._image(row))
            return self._by_row[row]

        pool = ThreadPoolExecutor(threads_for(self.data))
        try:
            signatures = np.array(list(pool.map(sign, rows)), np.int64).reshape(-1, WIDTH)
        finally:
            pool.shutdown(cancel_futures=True)
        if file:
            np.save(content := io.BytesIO(), signatures)
            with suppress(InputError):
                write_file(file, content.getvalue())
        return signatures

    def _cache_file(self, rows: list[int]) -> Path | None:
        """Returns the cache's file, named by the path, size and time of each image.

        A Dataset has no files to go by.
        """
        digest = hashlib.sha256(f"{_SIGNATURE_VERSION} {self.data.root.absolute()}".encode())
        for row in rows:
            name = self.data.records[row].image
            try:
                status = (self.data.root / file_and_part(name)[0]).stat()
            except OSError:
                return None
            digest.update(ascii([name, status.st_size, status.st_ctime_ns]).encode())
        return cache_folder() / "signatures" / f"{digest.hexdigest()[:32]}.npy" if rows else None


def threads_for(data: StoredData) -> int:
    """Returns how many threads decode images. A user's Dataset is read by one."""
    is_users = any(reader.is_random for reader in data.readers.values())
    return 1 if is_users else min(8, usable_cores())
