"""Features on disk, one file for each chunk of images, named by all that went into it."""

import hashlib
import json
import zlib
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
from torch import Tensor

from datamodules.utils.errors import require_known_version
from datamodules.utils.files import write_file

CACHE_VERSION = 1
Features = dict[str, Tensor]


class FeatureCache:
    """`identity` stands for the model. Pixels are hashed, so a changed image is embedded anew."""

    def __init__(self, root: Path, identity: str) -> None:
        self.folder = root / hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:32]

    def path(self, pixels: Tensor) -> Path:
        digest = hashlib.sha256(str(tuple(pixels.shape)).encode())
        digest.update(pixels.contiguous().numpy().data)
        return self.folder / f"{digest.hexdigest()[:32]}.safetensors"

    def get(self, pixels: Tensor, compute: Callable[[], Features]) -> Features:
        path = self.path(pixels)
        if (features := read_chunk(path)) is None:
            write_chunk(path, features := compute())
        return features


def write_chunk(path: Path, features: Features) -> None:
    """Writes the features of one chunk of images, with a checksum."""
    features = {name: values.contiguous() for name, values in features.items()}
    about = {"format_version": CACHE_VERSION, "layers": list(features), "crc": _crc(features)}
    write_file(path, safetensors.torch.save(features, {"mvba": json.dumps(about)}))


def read_chunk(path: Path) -> Features | None:
    """Reads cached features, or returns None if the file is missing or damaged."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = json.loads(file.metadata()["mvba"])
            stored = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError):
        return None
    require_known_version(about.get("format_version"), CACHE_VERSION, path)
    features = {name: stored[name] for name in about.get("layers", []) if name in stored}
    return features if _crc(features) == about.get("crc") else None


def _crc(features: Features) -> int:
    return zlib.crc32(b"".join(values.numpy().tobytes() for values in features.values()))
