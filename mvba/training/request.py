"""Works out the config and the run folder that a training command asks for. It writes nothing."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from datamodules.utils.errors import InputError, require
from mvba.config.files import Files, read_settings
from mvba.config.imports import require_trusted
from mvba.config.options import Config
from mvba.config.resolving import resolve
from mvba.console import warn
from mvba.dotted import Settings
from mvba.loggers.wandb_artifacts import Address, NoArtifact
from mvba.storage.fine_tuning import model_settings, resolve_new_run
from mvba.storage.folder import RunFolder
from mvba.training.resume_source import Resume, from_wandb, open_resume


class Request(NamedTuple):
    """Holds what a training command asks for."""

    config: Config
    resume: Resume
    may_extend: bool = False  # whether `trainer.max_steps` may be above the stored run's
    given: Collection[str] = ()  # the keys that a new run got as options, and not from files


@contextmanager
def requested(
    given: Settings,
    files: Files,
    out: Path | None,
    resume: str | Path | None,
    fork: bool,
    allow_imports: bool,
) -> Iterator[Request]:
    """Yields the request. What it has unpacked is removed afterwards."""
    require(resume or not fork, "--fork needs --resume")
    with TemporaryDirectory() as scratch:
        if resume:
            source = open_resume(resume, out, fork, Path(scratch))
            yield _resumed(source, given, files, allow_imports)
        else:
            yield _begun(given, files, out, allow_imports, Path(scratch))


def folder_of_wandb_id() -> RunFolder | None:
    """Returns the folder of the run that WANDB_RUN_ID names, as a sweep's agent sets it for each
    trial.

    A trial that is queued again has the same id, and so finds its checkpoint.
    """
    run_id = os.environ.get("WANDB_RUN_ID")
    return RunFolder(Path("runs") / re.sub(r"[^\w-]", "_", run_id)) if run_id else None


def _resumed(source: Resume, given: Settings, files: Files, allow_imports: bool) -> Request:
    assert source.stored is not None
    config = resolve(given, files, start=source.stored.config())
    if source.foreign_name and not allow_imports:
        require_trusted(config, source.foreign_name, [read_settings(files), given])
    return Request(config, source, may_extend=True)


def _begun(
    given: Settings, files: Files, out: Path | None, allow_imports: bool, scratch: Path
) -> Request:
    """Returns the request of a command that names a whole experiment.

    It goes on if it was given before.
    """
    folder = RunFolder(out) if out else folder_of_wandb_id()
    if folder and folder.exists():
        kept = folder.kept_settings()
        if (stored := folder.config()).trainer.init_from:  # its source may be gone by now
            kept |= model_settings(stored)
        return Request(resolve(given, files, kept=kept), Resume(folder))

    config = resolve_new_run(given, files, allow_imports)
    address = _address_of_trial()
    if folder and address and config.wandb.artifacts:
        try:
            # The config is the command's own, so no class is imported that it does not name.
            return Request(config, from_wandb(address, folder.path, False, scratch))
        except NoArtifact:
            pass  # this is the trial's first start
        except InputError as error:
            warn(f"{error}; starting at step 0")
    return Request(config, Resume(folder), given=given.keys())


def _address_of_trial() -> Address | None:
    """Returns where a sweep's trial has its checkpoint, if it began on another machine."""
    names = ("WANDB_ENTITY", "WANDB_PROJECT", "WANDB_RUN_ID")
    if not all(os.environ.get(name) for name in (*names, "WANDB_SWEEP_ID")):
        return None
    return Address(*(os.environ[name] for name in names))
