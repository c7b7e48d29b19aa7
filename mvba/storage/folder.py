"""The run folder: what is in it, and who may write to it."""

import csv
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from datamodules.utils.errors import InputError, first_line, require, require_known_version
from datamodules.utils.files import read_json, read_text, write_file, write_json
from mvba.config.architectures import model_name
from mvba.config.files import read_configs
from mvba.config.options import Config, settings_of
from mvba.config.reading import build, to_yaml
from mvba.dotted import Settings
from mvba.loggers.wandb_run import random_id
from mvba.migrate.configs import as_stored, kept_settings
from mvba.migrate.results import upgraded_info, upgraded_meta

RUN_VERSION = 3
EVALUATION_VERSION = 3


class FolderBusy(InputError):
    """Another process is writing to the folder."""

    exit_status = 75  # sysexits.h: a failure that is worth another try


@contextmanager
def locked(folder: Path, patience: float = 0.5) -> Iterator[None]:
    """Makes this process the only writer of `folder`. The lock ends with the process.

    If the work fails before it has written anything, the folders that were made for it go again.
    """
    made = [place for place in (folder, *folder.parents) if not place.exists()]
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
    except BaseException:
        if made and [path.name for path in folder.iterdir()] == [".lock"]:
            with suppress(OSError):  # another process may have written there meanwhile
                (folder / ".lock").unlink()
                for place in made:
                    place.rmdir()
        raise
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
    """Says whether a process is writing to this folder."""
    if not (folder / ".lock").exists():
        return False
    try:
        with FileLock(folder / ".lock", timeout=0):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


def read_evaluation_meta(folder: Path) -> dict[str, Any]:
    """Reads an evaluation's meta.json, upgraded to today's format."""
    meta = read_json(folder / "meta.json")
    require_known_version(meta.get("format_version"), EVALUATION_VERSION, folder / "meta.json")
    return upgraded_meta(meta, RunFolder(folder.absolute().parent))


@dataclass(frozen=True)
class RunFolder:
    """Names, reads and writes the files of one run."""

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

    @classmethod
    def around(cls, checkpoint: Path) -> "RunFolder | None":
        """Returns the run in whose `checkpoints` folder this file lies, if there is one."""
        folder = Path(os.path.normpath(checkpoint / os.pardir / os.pardir))
        return cls(folder) if cls(folder).exists() else None

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def manifest(self) -> Path:
        return self.path / "manifest.csv"

    @property
    def evaluation(self) -> Path:
        return self.path / "evaluation"

    def evaluation_on(self, split: str) -> Path:
        """Returns the folder of the last checkpoint's scores on the test or
        the validation split.
        """
        return self.evaluation if split == "test" else self.path / f"evaluation-{split}"

    def checkpoint(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.ckpt"

    def exists(self) -> bool:
        return (self.path / "run.json").is_file() and (self.path / "config.yaml").is_file()

    def require_unused(self) -> None:
        """Raises if a new run would overwrite files.

        A run.json of ours, and its manifest, may be left of a start that was killed.
        """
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
        return upgraded_info(info)

    def config(self) -> Config:
        self.info()
        files = read_configs(self.path / "config.yaml", upgrade=as_stored)
        config: Config = build(*(file.settings for file in files))
        return config

    def settings(self) -> Settings:
        return settings_of(self.config())

    def kept_settings(self) -> Settings:
        """Returns what this run began with, where a default has changed since."""
        return kept_settings(self.settings(), self.info())

    def write(self, config: Config, info: dict[str, Any]) -> None:
        info = {"first_format_version": RUN_VERSION} | info | {"format_version": RUN_VERSION}
        write_json(self.path / "run.json", info)
        write_config(self.path / "config.yaml", config)

    def record(self, facts: dict[str, Any]) -> None:
        write_json(self.path / "run.json", self.info() | facts)

    def logged_rows(self) -> list[dict[str, float]]:
        """Returns the rows of metrics.csv, without their empty cells."""
        if not self.metrics.exists():
            return []
        text = self.metrics.read_text(encoding="utf-8")
        whole_lines = text[: text.rfind("\n") + 1].splitlines()  # a kill may have cut the last
        rows = csv.DictReader(whole_lines)
        try:
            return [{key: float(cell) for key, cell in row.items() if cell} for row in rows]
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.metrics}: cannot read it ({first_line(error)})") from error

    def fork(self, home: Path | None = None) -> None:
        """Gives this folder a W&B run of its own, to which its history so far will go.

        `home` is where the folder is about to be moved.
        """
        info = self.info()
        about = {"forked_from": info["wandb_id"], "folder": str((home or self.path).resolve())}
        self.record(about | {"wandb_id": random_id(), "wandb_sent": 0, "wandb_open": True})

    def take_over(self, source: "RunFolder | None", is_fork: bool) -> None:
        """Copies the run of `source` here, and forks it if asked. The folder must be locked."""
        if source is None:
            if is_fork:
                self.fork()
            return

        draft = RunFolder(self.path / ".incoming.partial")
        try:
            shutil.rmtree(draft.path, ignore_errors=True)
            left_behind = shutil.ignore_patterns(".lock", "wandb", ".*.partial")
            shutil.copytree(source.path, draft.path, ignore=left_behind)
            if is_fork:
                draft.fork(self.path)
            files = [path for path in draft.path.rglob("*") if path.is_file()]
            # It is a run folder once it has a config.yaml, so that comes last.
            for file in sorted(files, key=lambda path: path == draft.path / "config.yaml"):
                target = self.path / file.relative_to(draft.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                os.replace(file, target)
        except OSError as error:
            raise InputError(f"{self.path}: cannot write there ({first_line(error)})") from error
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)

    def original(self) -> Path | None:
        """Returns the folder that this is a copy of, if that still is the same W&B run."""
        info = self.info()
        other = RunFolder(Path(info.get("folder", self.path)))
        is_other = other.exists() and not other.path.samefile(self.path)
        return other.path if is_other and other.info()["wandb_id"] == info["wandb_id"] else None

    def finished(self, split: str | None = None) -> bool:
        """Returns whether the last step has been scored on this split, or on the one that the run
        names.
        """
        if not self.exists():
            return False
        trainer = self.config().trainer
        return self._scored_length(split or trainer.evaluate_on) == trainer.max_steps

    def _scored_length(self, split: str) -> int | None:
        """Returns the `trainer.max_steps` of the run when it ended with the evaluation on this
        split.
        """
        folder = self.evaluation_on(split)
        if not (folder / "meta.json").is_file():
            return None
        meta = read_evaluation_meta(folder)
        end = meta["config"]["trainer"]["max_steps"] if meta.get("stopped_early") else meta["step"]
        return int(end)

    def keep_results_before(self, max_steps: int) -> None:
        """Moves aside each evaluation that a longer run would replace, and keeps its checkpoint."""
        for split in ("test", "val"):
            length = self._scored_length(split)
            if length is None or length >= max_steps:
                continue
            folder = self.evaluation_on(split)
            step = read_evaluation_meta(folder)["step"]
            kept = self.checkpoint(f"step-{step}")
            is_last = length == self.config().trainer.max_steps and self.checkpoint("last").exists()
            if is_last and not kept.exists():
                write_file(kept, self.checkpoint("last").read_bytes())
            folder.rename(unused_path(self.path / f"{folder.name}-step-{length}"))

    def remove_partial_files(self) -> None:
        """Removes what a kill left half written."""
        for folder in (self.path, self.path / "checkpoints", self.evaluation):
            for path in folder.glob(".*.partial"):
                if re.fullmatch(r"\..+\.\d+\.partial", path.name):
                    path.unlink(missing_ok=True)


def write_config(path: Path, config: Config) -> None:
    """Writes a folder's config. If a user has edited the one that it replaces, a copy is kept."""
    text = to_yaml(config)
    if path.exists():
        before = read_text(path, 2**20)
        values = yaml.safe_load(before)
        if values == yaml.safe_load(text):
            return
        if before != yaml.safe_dump(values, sort_keys=False, allow_unicode=True):
            write_file(unused_path(path.with_suffix(".edited.yaml")), before)
    write_file(path, text)


def run_name(config: Config) -> str:
    """Returns the name of a run's folder, unless one is given."""
    return f"{model_name(config.model)}-seed{config.seed}"


def unused_path(path: Path) -> Path:
    """Returns the path itself, or else the first of PATH-2,
    PATH-3 and so on that does not exist.
    """
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(place for place in itertools.chain([path], numbered) if not place.exists())


def runs_below(folder: Path) -> list[RunFolder]:
    """Returns every run folder at or below this one, in the order of their paths."""
    runs = []
    for place, children, _ in os.walk(folder):
        run = RunFolder(Path(place))
        children[:] = [] if run.exists() else sorted(x for x in children if not x.startswith("."))
        if run.exists():
            runs.append(run)
    return runs
