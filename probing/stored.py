"""Writes the tables of a probing run into a folder, and reads them back."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from datamodules.utils.errors import InputError, first_line, require, require_known_version
from datamodules.utils.files import read_json, write_json
from datamodules.utils.tables import as_first_written, write_table
from probing.result import TABLES, Result

PROBE_VERSION = 1
_ALWAYS_WRITTEN = ("layers", "pairs", "angles")
_NAME_COLUMNS = ("backbone", "layer", "part", "read_at", "a", "b", "layer_a", "layer_b")


def save(result: Result, folder: Path, about: Mapping[str, Any]) -> None:
    """Writes a CSV file for each table, and probe.json with the notes and `about`."""
    content = {"format_version": PROBE_VERSION, **about, "notes": result.notes}
    write_json(folder / "probe.json", content)
    for name in {*_ALWAYS_WRITTEN, *result.tables}:
        write_table(folder / f"{name}.csv", getattr(result, name))


def load(folder: str | Path) -> Result:
    """Reads a result that `mvba probe` wrote.

    Args:
        folder: The `--out` of that command.

    Returns:
        The same tables as `probe` returns, which `plot` takes too.
    """
    folder = Path(folder).expanduser()
    file = folder / "probe.json"
    require(file.is_file(), f"{folder}: not a result of `mvba probe` (it has no probe.json)")
    about = read_json(file)
    require_known_version(about.get("format_version"), PROBE_VERSION, file)
    files = {name: folder / f"{name}.csv" for name in TABLES}
    tables = {name: _read(path) for name, path in files.items() if path.is_file()}
    for name in {"pairs", "ladder"} & tables.keys():
        if "stimuli" not in tables[name]:  # 0.4 had just these
            tables[name]["stimuli"] = "filled"
    return Result({x: table for x, table in tables.items() if len(table)}, about.get("notes", []))


def _read(path: Path) -> pd.DataFrame:
    """Reads a table. A name stays text, even if it looks like a number, as the layer "0" does."""
    names = dict.fromkeys(_NAME_COLUMNS, lambda cell: as_first_written(cell) or None)
    try:
        return pd.read_csv(path, converters=names)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot read it ({first_line(error)})") from error
