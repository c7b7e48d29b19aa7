"""`mvba train` as a function. Free of torch until there is work, so that mistakes show at once."""

import shlex
import shutil
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datamodules.utils.errors import InputError, require
from mvba.config.files import Files
from mvba.config.options import Config, Settings
from mvba.config.reading import checked
from mvba.config.resolving import resolve
from mvba.report.console import say
from mvba.training.folder import RunFolder, is_locked, locked
from mvba.training.launcher import launch
from mvba.training.plan import has_work
from mvba.training.signals import Diverged, Stopped, handling_stops, stop_now
from mvba.training.wandb_sync import WandbSync, stored_rows


def train(
    settings: Mapping[str, Any] | None = None,
    config: Files = (),
    out: str | Path | None = None,
    *,
    resume: str | Path | None = None,
    fork: bool = False,
) -> Path:
    """Trains, evaluates and writes a run folder, as `mvba train` does. Returns the folder.

        mvba.train({"trainer.max_steps": 300}, config="textured", out="runs/demo")

    The same call again goes on from the last checkpoint. Bad input raises `InputError`. A signal
    saves the run, and then raises KeyboardInterrupt or SystemExit.
    """
    out = None if out is None else Path(out).expanduser()
    resume = None if resume is None else Path(resume).expanduser()
    if fork:
        resume = fork_run(resume, out)
        out = None
    try:
        resolved, folder = request(checked(settings or {}), config, out, resume)
        return start(resolved, folder, may_extend=bool(resume))
    except Stopped as stop:
        if stop.number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + stop.number) from None


def request(
    given: Settings, files: Files, out: Path | None, resume: Path | None
) -> tuple[Config, RunFolder | None]:
    """Works out the config and the folder that a command asks for."""
    require(
        not (resume and out) or resume.resolve() == out.resolve(),
        "--resume goes on in its own folder, so it takes no --out; --fork makes a copy to go on in",
    )
    place = resume or out
    folder = RunFolder(place) if place else None
    if folder and resume:
        return resolve(given, files, start=folder.config()), folder
    kept = folder.kept_settings() if folder and folder.exists() else {}
    return resolve(given, files, kept=kept), folder


def start(config: Config, folder: RunFolder | None, may_extend: bool) -> Path:
    leader = config.trainer.processes == 1 or launch().is_first
    if folder and not has_work(folder, config, may_extend):
        if leader:
            _send_missing_rows(folder, config)
            say(f"{folder.path} is already finished. Report: {folder.evaluation / 'report.html'}")
        return folder.path
    # Held back while torch loads: an exception thrown into an import can abort the process.
    early: list[int] = []
    with handling_stops(early.append):
        from mvba.training.run import TrainingRun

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
        kept = f"the last good checkpoint is {last}"
        if not last.is_file():
            kept = "no checkpoint was saved"
        raise Diverged(f"{end}; {kept}; try a lower optimizer.lr") from end
    assert run.folder
    return run.folder.path


def _send_missing_rows(folder: RunFolder, config: Config) -> None:
    """Sends the rows that W&B lacks, if a kill came between the evaluation and W&B's end."""
    if folder.info().get("wandb_open") and not is_locked(folder.path):
        with locked(folder.path):
            WandbSync(folder, config, stored_rows(folder)).close()


def fork_run(source: Path | None, out: Path | None) -> Path:
    """Makes `source`, or a copy at `out`, a W&B run of its own. Forking twice does nothing."""
    if source is None:
        raise InputError("--fork needs --resume")
    info = RunFolder(source).info()
    folder = RunFolder(out or source)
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
