"""The run folder: what is in it, and who may write to it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from datamodules.utils.errors import InputError, first_line, require, require_known_version
from datamodules.utils.files import read_json, write_file, write_json
from mvba.config.files import read_configs
from mvba.config.options import Config, Settings, settings_of
from mvba.config.reading import build, to_yaml
from mvba.loggers.wandb_run import random_id
from mvba.migrate.configs import as_stored, first_version, kept_settings

RUN_VERSION = 2
EVALUATION_VERSION = 2


class FolderBusy(InputError):
    """Another process is writing to the folder."""

    exit_status = 75  # sysexits.h: a failure that is worth another try


@contextmanager
def locked(folder: Path, patience: float = 0.5) -> Iterator[None]:
    """Makes this process the only writer of `folder`. The lock ends with the process."""
    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=patience)
    except Timeout:
        raise FolderBusy(f"{folder}: {lock_holder(folder)}") from None
    except OSError as error:
        raise InputError(f"{folder}: cannot write there ({first_line(error)})") from error
    try:
        yield
    finally:
        lock.release()


def lock_holder(folder: Path) -> str:
    """Says who holds the lock. Without flock it is a marker file, which outlives its job."""
    try:
        process, host, *_ = (folder / ".lock").read_text(errors="replace").split()
    except (OSError, ValueError):
        return "another process is writing to this folder"
    return (
        f"another process ({process} on {host}) holds this folder; if it has ended, delete "
        f"{folder / '.lock'}"
    )


def is_locked(folder: Path) -> bool:
    if not (folder / ".lock").exists():
        return False
    try:
        with FileLock(folder / ".lock", timeout=0):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


def read_evaluation_meta(folder: Path) -> dict[str, Any]:
    meta = read_json(folder / "meta.json")
    require_known_version(meta.get("format_version"), EVALUATION_VERSION, folder / "meta.json")
    return meta


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def fresh(cls, name: str) -> "RunFolder":
        """Creates runs/NAME, or runs/NAME-2 and so on. Creating the folder claims it."""
        number = 1
        while True:
            path = Path("runs") / (name if number == 1 else f"{name}-{number}")
            try:
                path.parent.mkdir(exist_ok=True)
                number += 1
                if not path.exists():
                    path.mkdir()
                    return cls(path)
            except OSError as error:
                if not path.exists():
                    raise InputError(f"{path}: cannot create it ({first_line(error)})") from error

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def manifest(self) -> Path:
        return self.path / "manifest.csv"

    @property
    def evaluation(self) -> Path:
        return self.path / "evaluation"

    def checkpoint(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.ckpt"

    def exists(self) -> bool:
        return (self.path / "run.json").is_file() and (self.path / "config.yaml").is_file()

    def require_unused(self) -> None:
        """A run.json of ours, and its manifest, may be left of a start that was killed."""
        names = ["config.yaml", "metrics.csv", "checkpoints", "evaluation"]
        if not self._is_begun():
            names += ["run.json", "manifest.csv"]
        for name in names:
            require(
                not (self.path / name).exists(),
                f"--out: {self.path} is not a run folder, and its {name} would be overwritten",
            )

    def _is_begun(self) -> bool:
        try:
            return "wandb_id" in read_json(self.path / "run.json")
        except InputError:
            return False

    def info(self) -> dict[str, Any]:
        require(self.path.is_dir(), f"{self.path}: no such run folder")
        require(self.exists(), f"{self.path}: not a run folder (no run.json and config.yaml)")
        info = read_json(self.path / "run.json")
        require_known_version(info.get("format_version"), RUN_VERSION, self.path / "run.json")
        return info

    def config(self) -> Config:
        self.info()
        files = read_configs(self.path / "config.yaml", upgrade=as_stored)
        config: Config = build(*(file.settings for file in files))
        return config

    def kept_settings(self) -> Settings:
        """What this run began with, where a default has changed since."""
        return kept_settings(settings_of(self.config()), self.info())

    def write(self, config: Config, info: dict[str, Any]) -> None:
        versions = {"first_format_version": first_version(info) or RUN_VERSION}
        write_json(self.path / "run.json", info | versions | {"format_version": RUN_VERSION})
        write_file(self.path / "config.yaml", to_yaml(config))

    def record(self, facts: dict[str, Any]) -> None:
        write_json(self.path / "run.json", self.info() | facts)

    def fork(self) -> None:
        """Gives this folder a W&B run of its own, to which its history so far will go."""
        info = self.info()
        about = {"forked_from": info["wandb_id"], "folder": str(self.path.resolve())}
        self.record(about | {"wandb_id": random_id(), "wandb_sent": 0})

    def original(self) -> Path | None:
        """The folder that this is a copy of, if that still is the same W&B run."""
        info = self.info()
        other = RunFolder(Path(info.get("folder", self.path)))
        is_other = other.exists() and not other.path.samefile(self.path)
        return other.path if is_other and other.info()["wandb_id"] == info["wandb_id"] else None

    def finished(self) -> bool:
        """A run is finished once the evaluation of its last step is written."""
        if not (self.exists() and (self.evaluation / "meta.json").is_file()):
            return False
        meta = read_evaluation_meta(self.evaluation)
        end = meta["config"]["trainer"]["max_steps"] if meta.get("stopped_early") else meta["step"]
        return bool(end == self.config().trainer.max_steps)

    def remove_partial_files(self) -> None:
        """Removes what a kill left half written."""
        for folder in (self.path, self.path / "checkpoints", self.evaluation):
            for path in folder.glob(".*.partial"):
                if re.fullmatch(r"\..+\.\d+\.partial", path.name):
                    path.unlink(missing_ok=True)
