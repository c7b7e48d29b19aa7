"""Tells whether a user's code has changed since a run used it. No code is imported or run."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from datamodules.utils.own_files import imported_files, is_installed
from datamodules.utils.plugins import ComponentSpec, file_digest, file_of


def describe_sources(specs: Sequence[ComponentSpec], home: Path) -> list[dict[str, str]]:
    """Returns what run.json keeps of each file of the user's that these classes may depend on."""
    files = {spec.title: file_of(spec.kind) for spec in specs} | imported_files(specs)
    return [
        {
            "title": title,
            "file": os.path.relpath(file, home) if file.is_relative_to(home) else str(file),
            "digest": file_digest(file),
        }
        for title, file in files.items()
        if file and not is_installed(file)
    ]


def edited_code(info: Mapping[str, Any]) -> dict[str, str]:
    """Takes a run.json. Returns the digest of each file that has changed, by its title."""
    edited = {}
    for source in info.get("sources", []):
        places = [home / source["file"] for home in (Path.cwd(), Path(info.get("home", ".")))]
        file = next(filter(Path.is_file, places), None)
        if file and file_digest(file) != source["digest"]:
            edited[source["title"]] = file_digest(file)
    return edited
