"""Lets a user's project have a `datamodules/` or `probing/` of its own.

Python gives each name to one package. Whichever that is, a module that it lacks is then looked
for in the other, so that our imports and the user's both work.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

ROOT = Path(__file__).parents[1]
_NAMES = ("datamodules", "probing")


class _OtherFolder:
    """Python asks it last, and so only for a module that was not found."""

    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        package = name.rpartition(".")[0]
        if package not in _NAMES:
            return None
        return PathFinder.find_spec(name, [str(top / package) for top in (ROOT, Path.cwd())])


def share_names() -> None:
    """Lets imports of our modules succeed where a user's package has our package's name."""
    sys.meta_path.append(_OtherFolder)  # type: ignore[arg-type]


def claim_names() -> None:
    """Imports our packages first, so that a command never runs a package only because it is in the
    working folder.
    """
    sys.path.insert(0, str(ROOT))
    try:
        for name in _NAMES:
            importlib.import_module(name)
    finally:
        sys.path.remove(str(ROOT))
