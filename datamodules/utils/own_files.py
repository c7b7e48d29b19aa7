"""Finds the user's own source files among all that this process has imported."""

import os
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from datamodules.utils.plugins import ComponentSpec, file_of

_SUITE = Path(__file__).resolve().parents[2]
_NOT_THE_USERS = (
    *(f"{_SUITE / name}{os.sep}" for name in ("mvba", "datamodules", "probing")),
    f"{Path(sysconfig.get_path('stdlib')).resolve()}{os.sep}",
)


def imported_files(specs: Iterable[ComponentSpec]) -> dict[str, Path]:
    """Returns the user's further files that these classes may depend on, by their modules' names.

    Those are all imported files outside Python, its installed packages and this suite, but for the
    classes' own files and the script that was started.
    """
    of_classes = {file.resolve() for spec in specs if (file := file_of(spec.kind))}
    if not of_classes:
        return {}
    files = {}
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__dict__", {}).get("__spec__")  # a script's file has none
        origin = getattr(spec, "origin", None) or ""
        if name.endswith("main__") or not origin.endswith(".py") or is_installed(origin):
            continue
        file = Path(origin).resolve()
        if file.is_file() and file not in of_classes and not str(file).startswith(_NOT_THE_USERS):
            files[name] = file
    return files


def is_installed(file: str | Path) -> bool:
    """Says whether a source file belongs to an installed package."""
    return "site-packages" in str(file) or "dist-packages" in str(file)
