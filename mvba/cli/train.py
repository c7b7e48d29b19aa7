"""Train a model, evaluate it and write a report. Any config key is an option."""

import sys
from contextlib import redirect_stdout

from mvba.cli.arguments import Parser, path
from mvba.config.options import Config
from mvba.config.reading import to_yaml
from mvba.report.console import say
from mvba.training.signals import Stopped
from mvba.training.start import fork_run, request, start


def main(argv: list[str]) -> int:
    parser = Parser("train", __doc__, Config)
    parser.add_config()
    parser.add_argument(
        "--out", type=path, metavar="DIR", help="the run folder (default: runs/...)"
    )
    parser.add_argument("--resume", type=path, metavar="DIR", help="go on with this run")
    about = "with --resume: go on as a new W&B run, in a copy at --out if that is given"
    parser.add_argument("--fork", action="store_true", help=about)
    parser.add_argument("--print_config", action="store_true", help="show the config and stop")
    arguments, overrides = parser.parse(argv)
    if arguments.fork and not arguments.print_config:
        arguments.resume = fork_run(arguments.resume, arguments.out)
        arguments.out = None
    with redirect_stdout(sys.stderr if arguments.print_config else sys.stdout):
        config, folder = request(overrides, arguments.config, arguments.out, arguments.resume)
    if arguments.print_config:
        say(to_yaml(config))
        return 0
    try:
        start(config, folder, may_extend=bool(arguments.resume))
    except Stopped as stop:
        return 128 + stop.number
    return 0
