"""Weights & Biases. It is a view of the run: no failure of it may stop or hang training."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from datamodules.support.errors import first_line
from mvba.config.options import WandbOptions
from mvba.console import warn

_STEP = "trainer/global_step"
_CONNECT_SECONDS, _FINISH_SECONDS = 20, 60


def random_id() -> str:
    return os.urandom(5).hex()


def new_run_id() -> str:
    return os.environ.get("WANDB_RUN_ID") or random_id()


class Tracker:
    """One W&B run, continued if `run_id` is known to the server."""

    def __init__(
        self, options: WandbOptions, folder: Path, run_id: str, config: Mapping[str, Any]
    ) -> None:
        self._run: Any = None
        self._wandb: Any = None
        mode = os.environ.get("WANDB_MODE") if options.mode == "auto" else options.mode
        if mode == "disabled":
            return
        try:
            self._start(options, folder, run_id, config)
        except Exception as error:
            warn(f"W&B could not start ({first_line(error)}); going on without it")

    def _start(
        self, options: WandbOptions, folder: Path, run_id: str, config: Mapping[str, Any]
    ) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        self._wandb = wandb
        known = wandb.setup().settings  # from the WANDB_* variables and `wandb offline`
        mode = known.mode if options.mode == "auto" else options.mode
        # Asked first, since `init` would prompt for a key, or raise without a terminal.
        if mode == "online" and not wandb.login(prompt=False, verify=False):
            mode = "offline"
            if options.mode == "online" or os.environ.get("WANDB_MODE") == "online":
                warn("W&B: not logged in (`wandb login`), so logging offline")
        limits = {"init_timeout": _CONNECT_SECONDS, "finish_timeout": _FINISH_SECONDS}
        limits = {key: s for key, s in limits.items() if f"WANDB_{key.upper()}" not in os.environ}

        def init(mode: Any) -> Any:
            return wandb.init(
                mode=mode,
                id=run_id,
                resume="allow" if mode == "online" else None,
                reinit="create_new",
                dir=os.environ.get("WANDB_DIR") or folder,
                project=options.project or known.project or "mvba",
                entity=options.entity,
                group=options.group,
                name=options.name or known.run_name or folder.resolve().name,
                tags=options.tags or None,
                config=dict(config),
                allow_val_change=True,
                settings={"console": "off", **limits},
            )

        try:
            self._run = init(mode)
        except Exception as error:
            if mode != "online":
                raise
            warn(f"W&B cannot be reached ({first_line(error)}); logging offline")
            wandb.teardown()  # or its service, which knows this id, drops the offline run
            self._run = init("offline")
        # W&B drops rows whose own step goes back, as it does after a resume.
        self._run.define_metric("*", step_metric=_STEP)

    @property
    def url(self) -> str | None:
        return self._run.url if self._run and self._run.settings.mode == "online" else None

    def _attempt(self, action: Callable[[], object]) -> None:
        if self._run is None:
            return
        try:
            action()
        except Exception as error:
            warn(f"W&B failed ({first_line(error)}); going on without it")
            self._run = None

    def log(self, values: Mapping[str, Any], step: int) -> None:
        self._attempt(lambda: self._run.log({**values, _STEP: step}))

    def log_images(self, key: str, images: Iterable[Any], step: int) -> None:
        self._attempt(lambda: self.log({key: [self._wandb.Image(x) for x in images]}, step))

    def log_table(self, key: str, table: Any, step: int) -> None:
        self._attempt(lambda: self.log({key: self._wandb.Table(dataframe=table)}, step))

    def log_checkpoints(self, files: Iterable[Path]) -> None:
        def upload() -> None:
            artifact = self._wandb.Artifact(f"model-{self._run.id}", type="model")
            for file in files:
                artifact.add_file(str(file))
            self._run.log_artifact(artifact)

        self._attempt(upload)

    def finish(self, exit_code: int = 0) -> None:
        if self._run is None:
            return
        patience = (self._run.settings.finish_timeout or _FINISH_SECONDS) + 10
        closing = threading.Thread(
            target=self._attempt, args=[lambda: self._run.finish(exit_code)], daemon=True
        )
        closing.start()
        closing.join(patience)
        if closing.is_alive():
            warn("W&B did not finish uploading; send the rest later with `wandb sync`")
