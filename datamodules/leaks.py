"""Keeps training images, their copies and the frames of training videos out of the test split."""

import hashlib
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from datamodules.manifest import file_and_part
from datamodules.readers.signatures import Signatures, has_copy, is_blank, joined, signature_of
from datamodules.readers.stored import StoredData
from datamodules.sample import Split
from datamodules.utils.cores import usable_cores
from datamodules.utils.errors import InputError
from datamodules.utils.files import cache_folder, write_file

COPY = "copies of training images"
FRAME = "frames of training videos"
_SIGNATURE_VERSION = 1


class LeakFinder:
    """Knows the signatures of a data set's images. Each image is decoded for that at most once."""

    def __init__(self, data: StoredData) -> None:
        self.data = data
        self.training_images: Signatures | None = None  # a checkpoint may know them already
        self._by_row: dict[int, Signatures] = {}

    def notice(self, row: int, image: Image.Image) -> None:
        """Takes an image that was decoded anyway."""
        self._by_row[row] = signature_of(image)

    def of_training(self) -> Signatures:
        if self.training_images is None:
            self.training_images = joined([self._signatures("train")])
        return self.training_images

    def leaks(self, seen: Signatures) -> dict[int, str]:
        """The reason to leave out each such row of the test split, given the images `seen`."""
        records = self.data.records
        tests = self.data.rows_of("test")
        if not (tests and len(seen)):
            return {}

        signatures = self._signatures("test")
        is_copy = has_copy(signatures, seen)
        reasons = {row: COPY for row, copy in zip(tests, is_copy, strict=True) if copy}
        # One frame gives its whole video away, unless it is blank.
        telling = [row for row, x in zip(tests, is_copy & ~is_blank(signatures), strict=True) if x]
        trained = [records[row] for row in (*self.data.rows_of("train"), *telling)]
        videos = {record.video for record in trained} - {""}
        groups = {record.group for record in trained} - {""}
        for row in tests:
            record = records[row]
            if record.video in videos or record.group in groups:
                reasons.setdefault(row, FRAME if record.video else COPY)
        return dict(sorted(reasons.items()))

    def _signatures(self, split: Split) -> Signatures:
        """In the order of its rows. A cache that cannot be read or written only costs time."""
        rows = self.data.rows_of(split)
        file = self._cache_file(rows)
        if file:
            with suppress(OSError, ValueError, EOFError):
                return np.asarray(np.load(file), np.int64).reshape(len(rows), 5)

        def sign(row: int) -> Signatures:
            if row not in self._by_row:
                self.notice(row, self.data.reader_of(row).image(self.data.records[row]))
            return self._by_row[row]

        pool = ThreadPoolExecutor(threads_for(self.data))
        try:
            signatures = np.array(list(pool.map(sign, rows)), np.int64).reshape(-1, 5)
        finally:
            pool.shutdown(cancel_futures=True)
        if file:
            np.save(content := io.BytesIO(), signatures)
            with suppress(InputError):
                write_file(file, content.getvalue())
        return signatures

    def _cache_file(self, rows: list[int]) -> Path | None:
        """It is named by the path, size and time of each file. A Dataset has no files to go by."""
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
    """How many threads decode images. A user's Dataset is read by one."""
    is_users = any(reader.is_random for reader in data.readers.values())
    return 1 if is_users else min(8, usable_cores())
