"""Unit vectors of images and of texts, from a model that has a tower for each."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from datamodules.readers.signatures import pixel_digest
from probing.backbones.base import DualEncoder
from probing.backbones.digests import digest
from probing.device import evaluating, exact_float32
from probing.features.cache import Features
from probing.features.embedding import require_finite
from probing.tasks.base import Subject

T = TypeVar("T")
_IMAGES_AT_ONCE = 12
_TEXTS_AT_ONCE = 48


def image_vectors(
    encoder: DualEncoder, pictures: Iterable[Image.Image], count: int, subject: Subject
) -> Tensor:
    """Returns a unit vector for each of `count` pictures."""
    chunks = _in_chunks(pictures, _IMAGES_AT_ONCE)
    return _vectors(encoder, "encode_image", encoder.image, pixel_digest, chunks, count, subject)


def text_vectors(encoder: DualEncoder, texts: Sequence[str], subject: Subject) -> Tensor:
    """Returns a unit vector for each text."""
    chunks = _in_chunks(texts, _TEXTS_AT_ONCE)
    return _vectors(encoder, "encode_text", encoder.text, _text_key, chunks, len(texts), subject)


def _text_key(text: str) -> bytes:
    return ascii(text).encode()


def _in_chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


def _vectors(
    encoder: DualEncoder,
    tower: str,
    encode: Callable[[list[T]], Tensor],
    key_of: Callable[[T], bytes],
    chunks: Iterable[list[T]],
    count: int,
    subject: Subject,
) -> Tensor:
    def encoded(chunk: list[T]) -> Features:
        with torch.no_grad(), evaluating(encoder.module), exact_float32():
            return {tower: encode(chunk).float().cpu()}

    weights = subject.cache and digest(list(encoder.module.named_parameters()))
    store = subject.store(f"{tower} {weights} {encoder.settings}", encoder.side)
    report = subject.counter(count, tower.replace("encode_", "embedding each "))
    parts = []
    for chunk in chunks:
        key = torch.tensor(list(b"".join(map(key_of, chunk))), dtype=torch.uint8)
        parts.append(store(key, partial(encoded, chunk))[tower])
        report(sum(map(len, parts)))
    vectors = torch.cat(parts)
    require_finite({tower: vectors}, subject.backbone.name)
    return F.normalize(vectors.double(), dim=1)
