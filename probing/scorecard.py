"""The scorecard: one fixed set of measurements, whose results can be set side by side."""

import importlib.metadata
import json
import subprocess
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd

from datamodules.utils.errors import require
from probing.backbones.baselines import BASELINES
from probing.options import ProbeOptions
from probing.result import Result

SCORECARD_VERSION = 1
"""Raise it with any change to the settings below, to their stimuli or to their readouts."""

SETTINGS = ProbeOptions(tasks=["bits"], stimuli=["cored", "tethered"])
_FREE = {"layers", "untrained", "cache", "cache_key", "device"}


def require_settings(options: ProbeOptions, version: int) -> None:
    """Refuses options under which the scores would not be those of the scorecard."""
    require(version == SCORECARD_VERSION, f"scorecard: this release has only {SCORECARD_VERSION}")
    for name in (option.name for option in fields(ProbeOptions) if option.name not in _FREE):
        fixed = getattr(SETTINGS, name)
        require(
            getattr(options, name) == fixed,
            f"{name}: the scorecard fixes it at {json.dumps(fixed)}; pass --scorecard null to "
            "measure otherwise",
        )


def scorecard(result: Result, model: str) -> dict[str, Any]:
    """Returns a model's scorecard. Each score is at the layer that validation chose for it."""
    table = result.bits
    baselines = table[table["backbone"].isin(BASELINES)].groupby("backbone", sort=False)
    return {
        "version": SCORECARD_VERSION,
        "commit": _commit(),
        "model": model,
        "note": "",
        "layers": table.loc[table["backbone"] == model, "layer"].unique().tolist(),
        "scores": _scores(table[table["backbone"] == model]),
        "baselines": {name: _scores(rows) for name, rows in baselines},
    }


def _scores(rows: pd.DataFrame) -> list[dict[str, Any]]:
    """Returns one for each stimuli and readout. A tie goes to the deeper layer."""
    best = rows.sort_values("val_share", kind="stable").groupby(["stimuli", "readout"]).tail(1)
    columns = ["stimuli", "readout", "layer", "share", "ci_low", "ci_high", "binds", "chosen"]
    scores: list[dict[str, Any]] = (
        best.sort_values(["stimuli", "readout"])[columns].round(4).to_dict("records")
    )
    return scores


def _commit() -> str | None:
    """Returns the commit of this checkout, or the one that pip installed from a git URL."""
    root = Path(__file__).parents[1]
    if (root / ".git").exists():
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip()
    installed = next(iter(importlib.metadata.distributions(name="mvba")), None)
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    commit: str | None = origin.get("vcs_info", {}).get("commit_id")
    return commit
