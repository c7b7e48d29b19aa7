"""Keeps a run folder's W&B run whole across kills. run.json says up to which step W&B has it."""

import csv
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from mvba.config.options import Config
from mvba.loggers.wandb_run import WandbRun, wandb_config
from mvba.metrics import HIGHER_IS_BETTER, LOWER_IS_BETTER
from mvba.report.console import warn
from mvba.training.folder import RunFolder
from mvba.training.signals import Stopped

Rows = Iterable[Mapping[str, float]]


class WandbSync:
    """`rows` are those that the run has so far. W&B gets any that it may lack."""

    def __init__(self, folder: RunFolder, config: Config, rows: Rows) -> None:
        self.folder = folder
        self.config = config
        self._open(rows)

    def _open(self, rows: Rows) -> None:
        info = self.folder.info()
        options = self.config.wandb
        home = {k: v for k, v in info.get("wandb_home", {}).items() if getattr(options, k) is None}
        facts = {key: info.get(key) for key in ("parameters", "slots", "own_optimizer")}
        about = wandb_config(self.config) | {"resolved": info["device"] | facts}
        if info.get("own_optimizer"):
            about["optimizer"] = {"clip": self.config.optimizer.clip}
        run_id = str(info["wandb_id"])
        self.wandb_run = WandbRun(
            replace(options, **home), self.folder.path, run_id, about, "train"
        )

        rows = list(rows)
        last_step = int(rows[-1]["step"]) if rows else 0
        sent = min(info.get("wandb_sent", 0), last_step)  # steps past the checkpoint are run again
        if home := self.wandb_run.home:
            self.folder.record({"wandb_sent": sent, "wandb_home": home, "wandb_open": True})
        for row in rows:
            if row["step"] > sent or not sent:  # binding is measured at step 0 too
                values = {key: value for key, value in row.items() if key != "step"}
                self.wandb_run.log(values, int(row["step"]))

    def close(self, failure: BaseException | None = None) -> None:
        rows = stored_rows(self.folder)
        status = int(failure is not None)
        if isinstance(failure, Stopped):
            status = 128 + failure.number
        for is_last_try in (False, True):
            self.wandb_run.summarise(best_values(rows))
            is_whole = self.wandb_run.finish(status, is_preempted=status > 130)
            if is_whole is not False:
                break
            if is_last_try:
                warn("W&B lacks some rows of metrics.csv; a resume sends them")
            else:  # its process has died, as when a whole job is signalled
                self._open(rows)
        if is_whole:
            sent = int(rows[-1]["step"]) if rows else 0
            self.folder.record({"wandb_sent": sent, "wandb_open": False})


def stored_rows(folder: RunFolder) -> list[dict[str, float]]:
    if not folder.metrics.exists():
        return []
    with folder.metrics.open(newline="", encoding="utf-8") as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def best_values(rows: Rows) -> dict[str, Any]:
    """best/val/NAME, over the whole run. W&B's own summaries start afresh at an offline resume."""
    best: dict[str, float] = {}
    for key, value in (item for row in rows for item in row.items()):
        stage, _, name = key.partition("/")
        if stage == "val" and name in {"loss"} | LOWER_IS_BETTER | HIGHER_IS_BETTER:
            better = max if name in HIGHER_IS_BETTER else min
            best[f"best/{key}"] = better(value, best.get(f"best/{key}", value))
    return best
