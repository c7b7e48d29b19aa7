"""Weights & Biases. It is a view of the run: no failure of it may stop or hang training."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from datamodules.utils.errors import first_line
from mvba.config.effects import acting_settings
from mvba.config.options import Config, WandbOptions, nested
from mvba.models.build import model_name
from mvba.report.console import warn

_STEP = "trainer/global_step"
_CONNECT_SECONDS = 20
_FINISH_SECONDS = 60
# By default these are below the home folder, which a cluster may mount read-only.
_STAGING = ("WANDB_DATA_DIR", "WANDB_CACHE_DIR")


def random_id() -> str:
    return os.urandom(5).hex()


def new_run_id() -> str:
    return os.environ.get("WANDB_RUN_ID") or random_id()


def wandb_config(config: Config) -> dict[str, Any]:
    """What W&B lists of a run: the keys that act on it, and the `arm` to group runs by."""
    return nested(acting_settings(config)) | {"arm": config.wandb.arm or model_name(config.model)}


class WandbRun:
    """One W&B run, continued if `run_id` is known. An item that fails is dropped alone."""

    def __init__(
        self,
        options: WandbOptions,
        folder: Path,
        run_id: str,
        config: Mapping[str, Any],
        job_type: str,
    ) -> None:
        self._run: Any = None
        self._failed: set[str] = set()
        self._staged: list[str] = []
        mode = os.environ.get("WANDB_MODE") if options.mode == "auto" else options.mode
        if mode == "disabled":
            return
        self._staged = [name for name in _STAGING if name not in os.environ]
        os.environ.update(dict.fromkeys(self._staged, str(folder.absolute() / "wandb" / "staged")))
        try:
            self._start(
                options, folder, {"id": run_id, "config": dict(config), "job_type": job_type}
            )
        except Exception as error:
            warn(f"W&B could not start ({first_line(error)}); going on without it")

    def _start(self, options: WandbOptions, folder: Path, about: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        self._wandb: Any = wandb
        logging.getLogger("asyncio").setLevel(logging.CRITICAL)  # it reports each lost message
        defaults = wandb.setup().settings  # from the WANDB_* variables and `wandb offline`
        mode = defaults.mode if options.mode == "auto" else options.mode
        # Asked first, since `init` would prompt for a key, or raise without a terminal.
        if mode == "online" and not wandb.login(prompt=False, verify=False):
            mode = "offline"
            if options.mode == "online" or os.environ.get("WANDB_MODE") == "online":
                warn("W&B: not logged in (`wandb login`), so logging offline")
        limits = {"init_timeout": _CONNECT_SECONDS, "finish_timeout": _FINISH_SECONDS}
        limits = {key: s for key, s in limits.items() if f"WANDB_{key.upper()}" not in os.environ}

        def init(mode: Any) -> Any:
            return wandb.init(
                **about,
                mode=mode,
                resume="allow",  # offline too, or syncing this part would replace the earlier ones
                reinit="create_new",
                dir=os.environ.get("WANDB_DIR") or folder,
                project=options.project or defaults.project or "mvba",
                entity=options.entity,
                group=options.group,
                name=options.name or defaults.run_name or folder.resolve().name,
                tags=options.tags or None,
                allow_val_change=True,
                # Without the error, an upload that timed out would pass for a complete one.
                settings={"console": "off", "finish_timeout_raises": True, **limits},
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

    @property
    def home(self) -> dict[str, str]:
        """The entity and the project. An id is unique only within these."""
        names = {key: getattr(self._run, key, None) for key in ("entity", "project")}
        return {key: name for key, name in names.items() if name}

    def _attempt(self, item: str, action: Callable[[], object], quiet: bool = False) -> None:
        try:
            if self._run is not None:
                action()
        except Exception as error:
            if item not in self._failed and not quiet:
                warn(f"W&B did not take {item} ({first_line(error)})")
            self._failed.add(item)

    def log(self, values: Mapping[str, Any], step: int) -> None:
        # Quiet: a signal to the whole job ends W&B's process first, and `finish` tells.
        self._attempt("rows", lambda: self._run.log({**values, _STEP: step}), quiet=True)

    def log_made(self, key: str, make: Callable[[Any], Any], step: int) -> None:
        """`make` gets the wandb module, and returns an image, a table or the like."""
        if "rows" not in self._failed:
            self._attempt(key, lambda: self._run.log({key: make(self._wandb), _STEP: step}))

    def log_table(self, key: str, table: Any, step: int) -> None:
        self.log_made(key, lambda wandb: wandb.Table(dataframe=table), step)

    def log_page(self, key: str, path: Path, step: int) -> None:
        self.log_made(key, lambda wandb: wandb.Html(path.read_text("utf-8"), inject=False), step)

    def summarise(self, values: Mapping[str, Any]) -> None:
        self._attempt("rows", lambda: self._run.summary.update(dict(values)), quiet=True)

    def log_checkpoints(self, files: Iterable[Path]) -> None:
        def upload() -> None:
            artifact = self._wandb.Artifact(f"model-{self._run.id}", type="model")
            for file in files:
                artifact.add_file(str(file))
            self._run.log_artifact(artifact)

        self._attempt("the checkpoints", upload)

    def finish(self, exit_code: int = 0, is_preempted: bool = False) -> bool | None:
        """Returns whether W&B has every row that it was given.

        It returns None if another try is of no use: W&B is not in use, or its upload timed out.
        """
        timed_out = threading.Event()

        def close() -> None:
            if is_preempted:
                self._run.mark_preempting()
            try:
                self._run.finish(exit_code)
            except TimeoutError:
                timed_out.set()

        try:
            if self._run is None:
                return None
            patience = (self._run.settings.finish_timeout or _FINISH_SECONDS) + 10
            closing = threading.Thread(
                target=self._attempt, args=["rows", close, True], daemon=True
            )
            closing.start()
            closing.join(patience)
            if closing.is_alive() or timed_out.is_set():
                warn("W&B did not finish uploading; send the rest later with `wandb sync`")
                return None
            if "rows" in self._failed:  # its process is gone, and would be missed again at exit
                with suppress(Exception):
                    self._wandb.teardown()
            return "rows" not in self._failed
        finally:
            self._run = None
            while self._staged:
                os.environ.pop(self._staged.pop(), None)
