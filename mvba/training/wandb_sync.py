"""Keeps a run folder's W&B run whole across kills. run.json says up to which step W&B has it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from mvba.config.options import Config
from mvba.console import say, warn
from mvba.loggers.wandb_artifacts import final_alias, parse_address
from mvba.loggers.wandb_run import WandbRun, wandb_config
from mvba.metrics import HIGHER_IS_BETTER, LOWER_IS_BETTER
from mvba.runtime.signals import Stopped
from mvba.storage.folder import RunFolder

Rows = Iterable[Mapping[str, float]]

_FACTS = ("parameters", "slots", "own_optimizer", "started_from")


class WandbSync:
    """Opens a run folder's W&B run, and sends it those of the `rows` so far that it may lack."""

    def __init__(self, folder: RunFolder, config: Config, rows: Rows) -> None:
        self.folder = folder
        self.config = config
        self._open(rows)

    def _open(self, rows: Rows) -> None:
        info = self.folder.info()
        options = self.config.wandb
        home = {k: v for k, v in info.get("wandb_home", {}).items() if getattr(options, k) is None}
        about = wandb_config(self.config)
        about["resolved"] = info["device"] | {key: info.get(key) for key in _FACTS}
        if info.get("own_optimizer"):
            about["optimizer"] = {"clip": self.config.optimizer.clip}
        self.wandb_run = WandbRun(
            replace(options, **home), self.folder.path, str(info["wandb_id"]), about, "train"
        )
        self._send_missing(list(rows), info.get("wandb_sent", 0))
        if address := parse_address(info.get("started_from", {}).get("artifact")):
            self.wandb_run.use_checkpoint(address)

        self._uploader = None
        if options.artifacts:
            files = [*map(self.folder.checkpoint, ("last", "best")), self.folder.manifest]
            self._uploader = self.wandb_run.uploader(files, self.config.trainer.checkpoint_minutes)

    def _send_missing(self, rows: list[Mapping[str, float]], sent: int) -> None:
        """Sends W&B the rows after `sent`, the last step that it is known to have whole.

        Online, the server is asked for that step.
        """
        if self.wandb_run.is_online:
            on_server = self.wandb_run.last_step_on_server()
            if on_server != sent:  # a kill may have come between two values of that step
                sent = max(on_server - 1, 0)
        last_step = int(rows[-1]["step"]) if rows else 0
        sent = min(sent, last_step)  # steps past the checkpoint are run again
        if home := self.wandb_run.home:
            state = {"wandb_id": self.wandb_run.id, "wandb_home": home, "wandb_open": True}
            self.folder.record(state | {"wandb_sent": sent})
        for row in rows:
            if row["step"] > sent or not sent:  # binding is measured at step 0 too
                values = {key: value for key, value in row.items() if key != "step"}
                self.wandb_run.log(values, int(row["step"]))

    def announce(self) -> None:
        """Says where the run is logged."""
        if self.wandb_run.url:
            say(f"W&B: {self.wandb_run.url}")
        elif self.wandb_run.home:
            say("W&B: logging offline, for a later `wandb sync`")

    def on_checkpoint(self) -> None:
        """Takes note of a new last.ckpt, which is uploaded in the background."""
        if self._uploader:
            self._uploader.notify()

    def close(self, failure: BaseException | None = None) -> None:
        rows = self.folder.logged_rows()
        last_step = int(rows[-1]["step"]) if rows else 0
        status = int(failure is not None)
        if isinstance(failure, Stopped):
            status = 128 + failure.number
        aliases = [final_alias(last_step)] if failure is None else []
        for is_last_try in (False, True):
            self.wandb_run.summarise(best_values(rows))
            has_checkpoint = True
            if self._uploader:
                has_checkpoint = self._uploader.close(self.wandb_run.finish_seconds, aliases)
            has_rows = self.wandb_run.finish(status, is_preempted=status > 130)
            if has_rows is not False:
                break
            if is_last_try:
                warn("W&B lacks some rows of metrics.csv; a resume sends them")
            else:  # its process has died, as when a whole job is signalled
                self._open(rows)
        if has_rows:
            self.folder.record({"wandb_sent": last_step, "wandb_open": not has_checkpoint})


def best_values(rows: Rows) -> dict[str, Any]:
    """Returns best/val/NAME over the whole run.

    W&B's own summaries start afresh at an offline resume.
    """
    best: dict[str, float] = {}
    for key, value in (item for row in rows for item in row.items()):
        stage, _, name = key.partition("/")
        if stage == "val" and name in {"loss"} | LOWER_IS_BETTER | HIGHER_IS_BETTER:
            better = max if name in HIGHER_IS_BETTER else min
            best[f"best/{key}"] = better(value, best.get(f"best/{key}", value))
    return best
