"""Reads of a limited size, and writes that a kill or a full disk cannot leave half done."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from datamodules.utils.errors import InputError, first_line, require

_ENCODINGS = ["utf-8", "cp1252"]  # in this order, unless the file has a BOM


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a sibling of `path` to write to.

    It takes the place of `path` only when it is complete.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise InputError(f"{path}: cannot write it ({first_line(error)})") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_file(path: Path, content: str | bytes) -> None:
    """Writes a file whole, or leaves the earlier one as it was."""
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, content: object) -> None:
    """Writes null for a number that is not finite, since JSON has no such numbers."""
    plain = json.loads(json.dumps(content), parse_constant=lambda _: None)
    write_file(path, json.dumps(plain, indent=2) + "\n")


def read_json(path: Path, limit: int = 64 * 2**20) -> dict[str, Any]:
    """Reads a JSON object from a file of at most `limit` bytes."""
    content = read_json_value(path, limit)
    require(isinstance(content, dict), f"{path}: cannot read it (it does not hold a JSON object)")
    return dict(content)


def read_json_value(path: Path, limit: int) -> Any:
    """Reads any JSON value from a file of at most `limit` bytes."""
    try:
        if path.stat().st_size > limit:
            raise ValueError(f"it is larger than the limit of {limit / 2**20:.0f} MiB")
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: cannot read it ({first_line(error)})") from error


def read_text(path: Path, limit: int) -> str:
    """Reads text as editors and spreadsheets save it: UTF-8, UTF-16 with a BOM, or Windows-1252."""
    try:
        require(
            path.stat().st_size <= limit,
            f"{path}: larger than the limit of {limit / 2**20:.0f} MiB",
        )
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({first_line(error)})") from error
    if not content:  # the library would log that it could not decode it
        return ""
    reading = UnicodeDammit(content, user_encodings=_ENCODINGS)
    require(
        reading.original_encoding in (None, *_ENCODINGS, "utf-16le", "utf-16be"),
        f"{path}: not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8",
    )
    return reading.unicode_markup or ""


def cache_folder(option: str | Path = "auto") -> Path:
    """Returns the folder of caches: the one given, $MVBA_CACHE, or ~/.cache/mvba."""
    if option != "auto":
        return Path(option).expanduser()
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mvba"
    return Path(os.environ.get("MVBA_CACHE") or shared).expanduser()
