"""`mvba train` as a function. Free of torch until there is work, so that mistakes show at once."""

import shlex
import shutil
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datamodules.support.errors import InputError, require
from mvba.config.options import Config, Settings
from mvba.config.reading import checked
from mvba.config.resolving import Files, resolve
from mvba.console import say
from mvba.run.folder import RunFolder, is_locked, locked
from mvba.run.launcher import launch
from mvba.run.mirror import Mirror, stored_rows
from mvba.run.plan import has_work
from mvba.signals import Stopped, handling_stops, stop_now


def train(
    settings: Mapping[str, Any] | None = None,
    config: Files = (),
    out: str | Path | None = None,
    *,
    resume: str | Path | None = None,
    fork: bool = False,
) -> Path:
    """Train, evaluate and write a run folder, as `mvba train` does. Returns the folder.

        mvba.train({"trainer.max_steps": 300}, config="textured", out="runs/demo")

    The same call again goes on from the last checkpoint. Bad input raises `InputError`. A signal
    saves the run, and then raises KeyboardInterrupt or SystemExit.
    """
    paths = [None if path is None else Path(path).expanduser() for path in (out, resume)]
    if fork:
        paths = [None, fork_run(paths[1], paths[0])]
    try:
        return start(*request(checked(settings or {}), config, *paths), bool(resume))
    except Stopped as stop:
        if stop.number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + stop.number) from None


def request(
    given: Settings, files: Files, out: Path | None, resume: Path | None
) -> tuple[Config, RunFolder | None]:
    require(
        not (resume and out) or resume.resolve() == out.resolve(),
        "--resume goes on in its own folder, so it takes no --out; --fork makes a copy to go on in",
    )
    folder = RunFolder(place) if (place := resume or out) else None
    stored = folder.config() if folder and (resume or folder.exists()) else None
    return resolve(given, files, start=stored if resume else None, stored=stored), folder


def start(config: Config, folder: RunFolder | None, may_extend: bool) -> Path:
    leader = config.trainer.devices * config.trainer.num_nodes == 1 or launch().is_first
    if folder and not has_work(folder, config, may_extend):
        if leader:
            _send_what_is_owed(folder, config)
            say(f"{folder.path} is already finished. Report: {folder.evaluation / 'report.html'}")
        return folder.path
    # Held back while torch loads: an exception thrown into an import can abort the process.
    early: list[int] = []
    with handling_stops(early.append):
        from mvba.callbacks.history import Diverged
        from mvba.run.training import TrainingRun

        run = TrainingRun(config, folder, leader)
    try:
        with handling_stops(stop_now):
            if early:
                stop_now(early[0])
            run.run(may_extend)
    except (Stopped, Diverged) as end:
        if not leader:
            sys.exit(0)  # Lightning kills the leader, still finishing, when another rank fails
        if isinstance(end, Stopped):
            advice = "Nothing was written."
            if run.folder and run.folder.exists():
                advice = f"Go on with: mvba train --resume {shlex.quote(str(run.folder.path))}"
            print(f"{end} {advice}", file=sys.stderr)
            raise
        last = run.folder.checkpoint("last") if run.folder else Path()
        kept = (
            f"the last good checkpoint is {last}" if last.is_file() else "no checkpoint was saved"
        )
        raise InputError(f"{end}; {kept}; try a lower optimizer.lr") from end
    assert run.folder
    return run.folder.path


def _send_what_is_owed(folder: RunFolder, config: Config) -> None:
    """After a kill between the evaluation and W&B's end."""
    if folder.info().get("wandb_open") and not is_locked(folder.path):
        with locked(folder.path):
            Mirror(folder, config, stored_rows(folder)).close()


def fork_run(source: Path | None, out: Path | None) -> Path:
    """`source`, or a copy of it at `out`, as a W&B run of its own. Forking twice does nothing."""
    if source is None:
        raise InputError("--fork needs --resume")
    info, folder = RunFolder(source).info(), RunFolder(out or source)
    if not launch().is_first:
        return folder.path
    if out and out.resolve() != source.resolve():
        if folder.exists() and folder.info().get("forked_from") == info["wandb_id"]:
            return out
        require(not out.exists(), f"--out: {out} exists already")
        with locked(source):
            shutil.copytree(source, out, ignore=shutil.ignore_patterns(".lock", "wandb"))
    elif "forked_from" in info and info["folder"] == str(source.resolve()):
        return source
    with locked(folder.path):
        folder.fork()
    return folder.path
