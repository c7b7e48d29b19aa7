"""Random numbers that are the same on every machine and in every version."""

import hashlib
import random
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def stable_hash(*parts: object) -> int:
    """Returns a 63-bit number that depends on the parts' text alone."""
    text = "/".join(map(str, parts)).encode(errors="surrogatepass")  # a file's name may be no text
    digest = hashlib.blake2b(text, digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


class RandomStream:
    """A stream named by `key`, built on `random.random`: all that Python promises to keep."""

    def __init__(self, *key: object) -> None:
        self._next = random.Random(stable_hash(*key)).random

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * self._next()

    def integer(self, low: int, high: int) -> int:
        """Samples a whole number, with both ends included."""
        return low + int(self._next() * (high - low + 1))

    def choice(self, items: Sequence[T]) -> T:
        return items[int(self._next() * len(items))]

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return sorted(items, key=lambda _: self._next())
