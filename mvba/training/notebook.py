"""Trains on several devices from a notebook, where Lightning cannot start its script again.

Lightning's `ddp_notebook` forks. That fails once the notebook has used CUDA, and would leave the
run's logs and scores in the children. So the run is handed to an ordinary `mvba train` process.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from datamodules.utils.errors import InputError, require
from mvba.config.imports import imported_classes
from mvba.config.options import Config
from mvba.config.reading import to_yaml
from mvba.console import say
from mvba.import_fallback import ROOT


def is_interactive() -> bool:
    """Says whether this is a notebook or an interactive shell."""
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)


def train_in_new_process(config: Config, options: list[str]) -> None:
    """Runs `mvba train` with this config and these further options, and shows its output."""
    for class_path in imported_classes(config):
        require(
            not class_path.startswith("__main__:"),
            f"{class_path}: other processes cannot import a class of this notebook; for several "
            "devices, move it into a file",
        )
    places = [str(ROOT), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, places))}
    with TemporaryDirectory() as folder:
        file = Path(folder, "config.yaml")
        file.write_text(to_yaml(config), encoding="utf-8")
        command = [sys.executable, "-u", "-m", "mvba", "train", f"--config={file}", *options]
        process = subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        assert process.stdout is not None
        line = ""
        try:
            for line in process.stdout:
                say(line.rstrip())
        except KeyboardInterrupt:
            process.terminate()  # it saves before it stops
            raise
        finally:
            process.communicate()
    if process.returncode:
        raise InputError(line.strip().removeprefix("error: "))
