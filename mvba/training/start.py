"""`mvba train` as a function. Free of torch until there is work, so that mistakes show at once."""

import shlex
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mvba.config.files import Files
from mvba.config.reading import checked
from mvba.console import say
from mvba.runtime.launcher import launch
from mvba.runtime.signals import Diverged, Stopped, handling_stops, stop_now
from mvba.storage.folder import RunFolder, is_locked, locked, run_name, unused_path
from mvba.training.notebook import is_interactive, train_in_new_process
from mvba.training.plan import has_work
from mvba.training.request import Request, requested
from mvba.training.wandb_sync import WandbSync


def train(
    settings: Mapping[str, Any] | None = None,
    config: Files = (),
    out: str | Path | None = None,
    *,
    resume: str | Path | None = None,
    fork: bool = False,
    allow_imports: bool = False,
) -> Path:
    """Trains, evaluates and writes a run folder, as `mvba train` does.

    The same call again goes on from the last checkpoint. Bad input raises `InputError`. A signal
    saves the run, and then raises KeyboardInterrupt or SystemExit.

    Args:
        settings: Config keys, as in `{"trainer.max_steps": 300}`.
        config: The shipped configs or YAML files that the settings are laid over.
        out: The run folder. By default it is a new one below runs/.
        resume: A run folder, a checkpoint or `wandb://ENTITY/PROJECT/RUN` to go on from.
        fork: Go on as a new W&B run, in a copy at `out` if that is given.
        allow_imports: Import the classes that a checkpoint names, which runs their files.

    Returns:
        The run folder.
    """
    out = None if out is None else Path(out).expanduser()
    try:
        with requested(
            checked(settings or {}), config, out, resume, fork, allow_imports
        ) as request:
            if request.config.trainer.processes == 1 or not is_interactive():
                return start(request)
            folder = request.resume.folder
            out = folder.path if folder else unused_path(Path("runs", run_name(request.config)))
            options = [f"--out={out}", *[f"--resume={resume}"] * bool(resume), *["--fork"] * fork]
            train_in_new_process(request.config, options)
            return out
    except Stopped as stop:
        if stop.number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + stop.number) from None


def start(request: Request) -> Path:
    """Does what is left to do of a run, and returns its folder."""
    is_rank_zero = request.config.trainer.processes == 1 or launch().is_first
    folder = request.resume.folder
    judged = request.resume.stored or folder
    if folder and judged and not has_work(judged, request.config, request.may_extend):
        if is_rank_zero:
            _settle_finished_run(request, folder)
        return folder.path
    # Held back while torch loads: an exception thrown into an import can abort the process.
    early: list[int] = []
    with handling_stops(early.append):
        from mvba.training.run import TrainingRun

        run = TrainingRun(request, is_rank_zero)
    try:
        with handling_stops(stop_now):
            if early:
                stop_now(early[0])
            run.run()
    except (Stopped, Diverged) as end:
        if not is_rank_zero:
            sys.exit(0)  # Lightning kills rank 0, still finishing, when another rank fails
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


def _settle_finished_run(request: Request, folder: RunFolder) -> None:
    """Makes the fork that was asked for, and sends W&B what it lacks.

    It lacks something if a kill came between the evaluation and W&B's end.
    """
    if request.resume.is_fork:
        with locked(folder.path):
            folder.take_over(request.resume.source, is_fork=True)
    if folder.info().get("wandb_open") and not is_locked(folder.path):
        with locked(folder.path):
            WandbSync(folder, request.config, folder.logged_rows()).close()
    report = folder.evaluation_on(request.config.trainer.evaluate_on) / "report.html"
    say(f"{folder.path} is already finished. Report: {report}")
