"""`mvba train` as a function. Free of torch until there is work, so that mistakes show at once."""

import os
import shlex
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
from mvba.run.folder import RunFolder
from mvba.run.plan import has_work
from mvba.signals import Stopped, handling_stops, stop_now

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")


def train(
    settings: Mapping[str, Any] | None = None,
    config: Files = (),
    out: str | Path | None = None,
    *,
    resume: str | Path | None = None,
) -> Path:
    """Train, evaluate and write a run folder, as `mvba train` does. Returns the folder.

        mvba.train({"trainer.max_steps": 300}, config="textured", out="runs/demo")

    The same call again goes on from the last checkpoint. Bad input raises `InputError`. A signal
    saves the run, and then raises KeyboardInterrupt or SystemExit.
    """
    paths = [None if path is None else Path(path).expanduser() for path in (out, resume)]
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
        "--resume goes on in its own folder, so it takes no --out; copy the folder first",
    )
    folder = RunFolder(place) if (place := resume or out) else None
    stored = folder.config() if folder and (resume or folder.exists()) else None
    return resolve(given, files, start=stored if resume else None, stored=stored), folder


def start(config: Config, folder: RunFolder | None, may_extend: bool) -> Path:
    leader = _is_leader(config)
    if folder and not has_work(folder, config, may_extend):
        if leader:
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


def _is_leader(config: Config) -> bool:
    if config.trainer.devices * config.trainer.num_nodes == 1:
        return True
    return not any(int(os.environ.get(name, 0)) for name in _RANK_VARIABLES)
