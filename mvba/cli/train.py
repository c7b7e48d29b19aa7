"""Train a model, evaluate it and write a report. Any config key is an option."""

import os
import sys
from contextlib import ExitStack, redirect_stdout

from mvba.cli.arguments import Parser, path
from mvba.config.options import Config
from mvba.config.reading import to_yaml
from mvba.console import say
from mvba.runtime.signals import Stopped
from mvba.training.request import folder_of_wandb_id, requested
from mvba.training.start import start

_ONLY_IN_WANDB = ("--arm=", "--resolved=", "--_wandb=")  # keys of a run's config there


def main(argv: list[str]) -> int:
    """Runs `mvba train`, and returns its exit status."""
    parser = Parser("train", __doc__, Config)
    parser.add_config()
    parser.add_argument(
        "--out", type=path, metavar="DIR", help="the run folder (default: runs/...)"
    )
    about = "go on from a run folder, a checkpoint, or wandb://ENTITY/PROJECT/RUN"
    parser.add_argument("--resume", metavar="RUN", help=about)
    about = "with --resume: go on as a new W&B run, in a copy at --out if that is given"
    parser.add_argument("--fork", action="store_true", help=about)
    parser.add_allow_imports()
    parser.add_argument("--print_config", action="store_true", help="show the config and stop")
    given, settings = parser.parse(_without_echo(argv))
    with ExitStack() as stack:
        with redirect_stdout(sys.stderr if given.print_config else sys.stdout):
            request = stack.enter_context(
                requested(
                    settings, given.config, given.out, given.resume, given.fork, given.allow_imports
                )
            )
        if given.print_config:
            say(to_yaml(request.config))
            return 0
        try:
            start(request)
        except Stopped as stop:
            return 128 + stop.number
    return 0


def _without_echo(argv: list[str]) -> list[str]:
    """Removes what a sweep's agent adds to the command of a trial that it runs again.

    The agent then also passes the config that the run had logged, with an option for each section.
    Those sections are read like any option, unless the trial's folder has its exact config.
    """
    is_echoed = "WANDB_SWEEP_ID" in os.environ and any(x.startswith(_ONLY_IN_WANDB) for x in argv)
    if not is_echoed:
        return argv
    folder = folder_of_wandb_id()
    if folder and folder.exists():
        return ["--resume", str(folder.path)]
    return [word for word in argv if not word.startswith(_ONLY_IN_WANDB)]
