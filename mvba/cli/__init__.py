"""The `mvba` command. Each subcommand is a module with `main(argv)`, imported only when run."""

import atexit
import gc
import importlib
import io
import os
import sys

from datamodules.utils.errors import InputError, first_line

_COMMANDS = {
    "train": "train a model and evaluate it, or resume a run",
    "evaluate": "score any model, beside the methods that need no training",
    "predict": "split your own images into objects",
    "study": "train arms x seeds, and compare them",
    "compare": "paired statistics on run folders or CSV files",
    "runs": "list the runs below a folder, with their validation scores",
    "probe": "measure binding in a vision model, layer by layer",
    "data": "look at a data set, or export synthetic scenes and pairs",
}


def main(argv: list[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    # Importing Lightning makes a million objects. Searching them for cycles, again and again and
    # once more at exit, would take a fifth of the start-up time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    if not argv or argv[0] in ("-h", "--help"):
        lines = "".join(f"  {name:<10}{text}\n" for name, text in _COMMANDS.items())
        print(f"usage: mvba COMMAND [options]\n\n{lines}\n`mvba COMMAND --help` lists its options.")
        return 0 if argv else 2
    if argv[0] == "--version":
        print(importlib.import_module("mvba").__version__)
        return 0
    try:
        if argv[0] not in _COMMANDS:
            raise InputError(f"unknown command {argv[0]!r}; choose from {', '.join(_COMMANDS)}")
        return int(importlib.import_module(f"mvba.cli.{argv[0]}").main(argv[1:]) or 0)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        name = getattr(error, "filename", None)
        message = f"{name}: {first_line(error)}" if name else " ".join(str(error).splitlines())
        print(f"error: {message}", file=sys.stderr)
        return getattr(error, "exit_status", 1)
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 130
