"""Keeps a run folder's W&B run whole across kills: run.json says up to which step it is."""

import csv
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any

from mvba.config.options import Config
from mvba.console import warn
from mvba.metrics import HIGHER_IS_BETTER, LOWER_IS_BETTER
from mvba.run.folder import RunFolder
from mvba.run.tracking import Tracker
from mvba.signals import Stopped

Rows = Iterable[Mapping[str, float]]


class Mirror:
    """`rows` are those that the run has so far. W&B gets any that it may lack."""

    def __init__(self, folder: RunFolder, config: Config, rows: Rows) -> None:
        self.folder, self.config = folder, config
        self._open(rows)

    def _open(self, rows: Rows) -> None:
        info, options = self.folder.info(), self.config.wandb
        home = {k: v for k, v in info.get("wandb_home", {}).items() if getattr(options, k) is None}
        about = asdict(self.config) | {
            "resolved": info["device"] | {"parameters": info.get("parameters")}
        }
        path, run_id = self.folder.path, str(info["wandb_id"])
        self.tracker = Tracker(replace(options, **home), path, run_id, about, "train")
        rows, sent = list(rows), info.get("wandb_sent", 0)
        # Steps past the checkpoint are run again.
        known = {"wandb_sent": min(sent, int(rows[-1]["step"]) if rows else 0)}
        if self.tracker.home:
            self.folder.note(known | {"wandb_home": self.tracker.home, "wandb_open": True})
        for row in (row for row in rows if row["step"] > sent):
            self.tracker.log({k: v for k, v in row.items() if k != "step"}, int(row["step"]))

    def close(self, failure: BaseException | None = None) -> None:
        rows = stored_rows(self.folder)
        status = 128 + failure.number if isinstance(failure, Stopped) else int(failure is not None)
        for is_last_try in (False, True):
            self.tracker.summarise(best_values(rows))
            is_whole = self.tracker.finish(status, is_preempted=status > 130)
            if is_whole is not False:
                break
            if is_last_try:
                warn("W&B lacks some rows of metrics.csv; a resume sends them")
            else:  # its process has died, as when a whole job is signalled
                self._open(rows)
        if is_whole:
            sent = int(rows[-1]["step"]) if rows else 0
            self.folder.note({"wandb_sent": sent, "wandb_open": False})


def stored_rows(folder: RunFolder) -> list[dict[str, float]]:
    if not folder.metrics.exists():
        return []
    with folder.metrics.open(newline="", encoding="utf-8") as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def best_values(rows: Rows) -> dict[str, Any]:
    """best/val/NAME, over the whole run. W&B's own summaries start afresh at an offline resume."""
    found: dict[str, float] = {}
    for key, value in (item for row in rows for item in row.items()):
        stage, _, name = key.partition("/")
        if stage == "val" and name in {"loss"} | LOWER_IS_BETTER | HIGHER_IS_BETTER:
            better = max if name in HIGHER_IS_BETTER else min
            found[f"best/{key}"] = better(value, found.get(f"best/{key}", value))
    return found
