"""List the runs below a folder, with their latest scores on the validation set."""

from pathlib import Path
from typing import Any

import pandas as pd

from datamodules.utils.errors import InputError, require
from mvba.cli.arguments import Parser, path
from mvba.config.architectures import model_name
from mvba.console import say, warn
from mvba.storage.folder import RunFolder, is_locked, runs_below

_SCORES = ("loss", "mse", "feature_mse", "fg_ari", "mbo", "video_fg_ari")


def main(argv: list[str]) -> None:
    """Runs `mvba runs`."""
    parser = Parser("runs", __doc__)
    about = "the folder to search, at any depth (default: runs)"
    parser.add_argument("folder", type=path, nargs="?", default="runs", metavar="DIR", help=about)
    given, _ = parser.parse(argv)
    require(given.folder.is_dir(), f"{given.folder}: no such folder")
    runs = runs_below(given.folder)
    require(runs, f"{given.folder}: no run folder is below it")

    rows = []
    for run in runs:
        try:
            rows.append(_row(run, given.folder))
        except InputError as error:
            warn(str(error))
    require(rows, f"{given.folder}: none of its runs can be read")
    table = pd.DataFrame(rows).dropna(axis=1, how="all")
    say(table.to_string(index=False, na_rep="", float_format="{:.4f}".format))


def _row(run: RunFolder, top: Path) -> dict[str, Any]:
    config = run.config()
    logged = run.logged_rows()
    validated = [row for row in logged if any(key.startswith("val/") for key in row)]
    latest = validated[-1] if validated else {}
    step = int(logged[-1]["step"]) if logged else 0
    return {
        "run": run.path.name if run.path == top else run.path.relative_to(top).as_posix(),
        "model": model_name(config.model),
        "seed": config.seed,
        "step": f"{step}/{config.trainer.max_steps}",
        "state": _state(run),
        "postprocess": ", ".join(config.postprocess.steps(config.data.frames > 1)) or None,
        **{f"val/{name}": latest.get(f"val/{name}", float("nan")) for name in _SCORES},
    }


def _state(run: RunFolder) -> str:
    if is_locked(run.path):
        return "running"
    return "finished" if run.finished() else "stopped"
