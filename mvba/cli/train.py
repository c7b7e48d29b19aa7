"""Train one variant, evaluate it and write a report. Any config key is an option."""

import os
import shlex
import sys

from datamodules.errors import InputError, require
from mvba.cli.arguments import Parser, config_layers, path
from mvba.config import Config
from mvba.config_files import build, settings_of, to_yaml, with_absolute_paths
from mvba.console import say
from mvba.run_folder import RunFolder
from mvba.training.plan import has_work
from mvba.training.signals import Stopped, handling_stops, stop_now


def main(argv: list[str]) -> int:
    parser = Parser("train", __doc__, Config)
    parser.add_config()
    parser.add_argument(
        "--out", type=path, metavar="DIR", help="the run folder (default: runs/...)"
    )
    parser.add_argument("--resume", type=path, metavar="DIR", help="go on with this run")
    parser.add_argument("--print_config", action="store_true", help="show the config and stop")
    arguments, overrides = parser.parse(argv)
    resume, out = arguments.resume, arguments.out
    require(
        not (resume and out) or resume.resolve() == out.resolve(),
        "--resume goes on in its own folder, so it takes no --out; copy the folder first",
    )
    folder = RunFolder(resume or out) if resume or out else None
    stored = [settings_of(folder.config())] if folder and resume else []
    config = with_absolute_paths(build(*stored, *config_layers(arguments.config), overrides))
    if arguments.print_config:
        say(to_yaml(config))
        return 0
    leader = _is_leader(config)
    if folder and not has_work(folder, config, may_extend=bool(resume)):
        if leader:
            say(f"{folder.path} is already finished. Report: {folder.evaluation / 'report.html'}")
        return 0
    return _train(config, folder, leader, may_extend=bool(resume))


def _train(config: Config, folder: RunFolder | None, leader: bool, may_extend: bool) -> int:
    # Held back while torch loads: an exception thrown into an import can abort the process.
    early: list[int] = []
    with handling_stops(early.append):
        from mvba.training.callbacks import Diverged
        from mvba.training.run import TrainingRun

        run = TrainingRun(config, folder, leader)
    try:
        with handling_stops(stop_now):
            if early:
                stop_now(early[0])
            run.run(may_extend)
    except Stopped as stop:
        if not leader:
            return 0  # Lightning kills the leader, still finishing, when another rank fails
        advice = "Nothing was written."
        if run.folder and run.folder.exists():
            advice = f"Go on with: mvba train --resume {shlex.quote(str(run.folder.path))}"
        print(f"{stop} {advice}", file=sys.stderr)
        return 128 + stop.number
    except Diverged as error:
        if not leader or not run.folder:
            return 0
        last = run.folder.checkpoint("last")
        kept = f"the last good checkpoint is {last}" if last.exists() else "no checkpoint was saved"
        raise InputError(f"{error}; {kept}; try a lower optimizer.lr") from error
    return 0


def _is_leader(config: Config) -> bool:
    if config.trainer.devices * config.trainer.num_nodes == 1:
        return True
    return not any(int(os.environ.get(name, 0)) for name in _RANK_VARIABLES)


_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
