"""All that exists only so that what older releases stored still opens. It is free of torch.

The older rules for listing and splitting files are in `datamodules/readers/release1.py`.
"""

from collections.abc import Mapping
from typing import Any

# A key that an older release did not store takes the value that gives that release's behaviour.
_OLDER_VALUES = {"experimental.retries": 0, "experimental.colour_noise": 0.0}
KEYS_WITH_NEW_DEFAULTS = ("data.rules", *_OLDER_VALUES)
"""The command that began a run or a study goes on with the values that these had then."""

_FIRST_WINDOW_COLUMNS = ("loss", "error", "alpha_where", "alpha_what")


def with_older_values(settings: dict[str, Any]) -> dict[str, Any]:
    """Fills in the keys that a stored config lacks."""
    rules = 1 if settings.get("data.root") else 2
    return {"data.rules": rules} | _OLDER_VALUES | settings


def running_means_of(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The state of `RunningMeans`. Up to mvba 0.2, a callback kept a list of each step's losses."""
    if "running_means" in checkpoint:
        return dict(checkpoint["running_means"])
    window = checkpoint.get("callbacks", {}).get("History", {}).get("window", [])
    sums: dict[str, float] = {}
    counts: dict[str, int] = {}
    for losses in window:
        if not isinstance(losses, dict):  # mvba 0.1 stored no names
            losses = dict(zip(_FIRST_WINDOW_COLUMNS, losses, strict=True))
        for name, value in losses.items():
            sums[name] = sums.get(name, 0.0) + value
            counts[name] = counts.get(name, 0) + 1
    return {"first_step": checkpoint["global_step"] - len(window), "sums": sums, "counts": counts}
