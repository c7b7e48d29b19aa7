"""The records that a run keeps in its manifest.csv, so that no later listing can change them."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from datamodules.manifest import (
    Record,
    as_prefix,
    file_and_part,
    read_manifest,
    relative_to,
    with_paths,
)
from datamodules.options import DataOptions
from datamodules.readers.opening import folder_of_data, open_records, open_stored
from datamodules.readers.stored import StoredData
from datamodules.utils.errors import InputError, require
from mvba.migrate.manifests import data_as_it_was, dataset_as_it_was
from mvba.storage.folder import RunFolder


class RunRecord(NamedTuple):
    """What a run folder says of itself, and each of its checkpoints too."""

    info: dict[str, Any]  # as in run.json
    manifest: bytes | None  # as in manifest.csv; None for data that has no files


class KeptData(NamedTuple):
    """Holds the data that a run recorded, and whether it is unchanged."""

    stored: StoredData | None  # None for synthetic scenes, and if the run's records cannot be found
    is_unchanged: bool  # whether it is what the run began with, but for files that it found damaged


def record_of(run: RunFolder) -> RunRecord:
    """Reads what a run folder records of itself and of its images."""
    info = run.info()
    if "manifest" not in info:
        return RunRecord(info, None)
    require(run.manifest.is_file(), f"{run.manifest}: the run's list of its images is missing")
    return RunRecord(info, run.manifest.read_bytes())


def keep_data(run: RunFolder, stored: StoredData, damaged: Any = None) -> dict[str, Any]:
    """Writes the manifest. Returns what run.json must say of it."""
    stored.write_manifest(run.manifest)
    return {
        "data_root": stored.options.root,
        "folder": as_prefix(stored.root),
        "unlabelled": stored.options.unlabelled or [],
        "description": stored.description,
        "fingerprint": stored.fingerprint(damaged),
        "checksums": stored.image_checksums(),
    }


def kept_data(run: RunRecord, options: DataOptions) -> KeptData:
    """Opens a run's own data, at the places that `options` name. It may have moved there."""
    info = run.info
    fingerprint = info["data_fingerprint"]
    damaged = info.get("damaged")
    if options.is_synthetic or fingerprint is None:
        return KeptData(None, options.is_synthetic and fingerprint is None)
    if options.root is None:  # a Dataset has no files to list
        stored = open_stored(options)
        if stored.fingerprint(damaged) == fingerprint:
            return KeptData(stored, True)
        migrated = dataset_as_it_was(options, fingerprint, damaged)
        return KeptData(migrated or stored, migrated is not None)

    about = info.get("manifest")
    root = Path(options.root)
    folder = Path(about["folder"]) if about and about["data_root"] == options.root else None
    require((folder or root).exists(), f"data.root: {folder or root} does not exist")
    if about is None or run.manifest is None:
        migrated = data_as_it_was(options, fingerprint, damaged)
        return KeptData(_with_findings(migrated, info), migrated is not None)

    records = relative_to(about["folder"], _records_in(run.manifest))
    for old, new in zip(about["unlabelled"], options.unlabelled or [], strict=False):
        records = _moved(records, as_prefix(old), as_prefix(new))
    stored = open_records(folder or folder_of_data(root), options, records, about["description"])
    return KeptData(_with_findings(stored, info), _has_fingerprint(stored, about, damaged))


def require_kept_data(run: RunFolder, options: DataOptions, name: object) -> StoredData | None:
    """Returns the run's own data, or raises if that has changed. `name` is the run's."""
    stored, is_unchanged = kept_data(record_of(run), options)
    if not is_unchanged:
        problem = f"{options.origin} does not hold the scenes that {name} began with"
        raise InputError(f"{problem}: {_what_changed(stored)}")
    return stored


def _what_changed(stored: StoredData | None) -> str:
    if stored is None:
        return "a file was added, removed or replaced"
    if stored.options.root is None:
        return "the Dataset gives other items, or another number of them"
    images = (file_and_part(record.image)[0] for record in stored.records)
    missing = [
        name for name in [*images, *stored.mask_files()] if not (stored.root / name).exists()
    ]
    if missing:
        return f"{len(missing):,} files are missing, such as {missing[0]}"
    return "an image or a mask was replaced"


def _records_in(manifest: bytes) -> list[Record]:
    with TemporaryDirectory() as folder:
        file = Path(folder) / "manifest.csv"
        file.write_bytes(manifest)
        return read_manifest(file, is_checked=False)


def _has_fingerprint(stored: StoredData, about: dict[str, Any], damaged: Any) -> bool:
    try:
        if stored.fingerprint(damaged) != about["fingerprint"]:
            return False
        then = {
            x: value for x, value in about.get("checksums", {}).items() if x not in (damaged or {})
        }
        return not then or then.items() <= stored.image_checksums().items()
    except (OSError, ValueError):  # such as an HDF5 file that is not there
        return False


def _moved(records: list[Record], old: str, new: str) -> list[Record]:
    def moved(path: str) -> str:
        return new + path.removeprefix(old) if path.startswith(old) else path

    return records if old == new else [with_paths(record, moved) for record in records]


def _with_findings(stored: StoredData | None, info: dict[str, Any]) -> StoredData | None:
    """Restores the guesses by which the records were made, so that they are still shown."""
    if stored:
        stored.found.guesses |= info.get("data", {}).get("guesses", {})
    return stored
