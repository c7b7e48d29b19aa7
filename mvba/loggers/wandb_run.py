"""Weights & Biases. It is a view of the run: no failure of it may stop or hang training."""

import os
import shlex
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from datamodules.utils.errors import first_line
from mvba.config.architectures import model_name
from mvba.config.effects import acting_settings
from mvba.config.options import Config, WandbOptions
from mvba.console import say, warn
from mvba.dotted import nested
from mvba.loggers.wandb_artifacts import Address, Uploader
from mvba.loggers.wandb_client import CONNECT_SECONDS, import_wandb, is_logged_in, open_api
from mvba.loggers.wandb_page import is_hidden

_STEP = "trainer/global_step"
_LAYER = "layer"
_FINISH_SECONDS = 60
# By default these are below the home folder, which a cluster may mount read-only.
_STAGING = ("WANDB_DATA_DIR", "WANDB_CACHE_DIR")


def random_id() -> str:
    """Returns a new id for a W&B run."""
    return os.urandom(5).hex()


def new_run_id() -> str:
    """Returns the id that a sweep's agent has set, or else a new one."""
    return os.environ.get("WANDB_RUN_ID") or random_id()


def wandb_config(config: Config) -> dict[str, Any]:
    """Returns what W&B lists of a run: the keys that act on it, and the `arm` to group runs by."""
    return nested(acting_settings(config)) | {"arm": config.wandb.arm or model_name(config.model)}


class WandbRun:
    """One W&B run, continued if `run_id` is known. An item that fails is dropped alone.

    `id` is another than `run_id` if that run was deleted in W&B. If the caller has that very run
    open, as the function of a sweep's agent has, it is used and left open.
    """

    def __init__(
        self,
        options: WandbOptions,
        folder: Path,
        run_id: str,
        config: Mapping[str, Any],
        job_type: str,
    ) -> None:
        self.id = run_id
        self._run: Any = None
        self._is_borrowed = False
        self._sender: threading.Thread | None = None  # of the latest picture or table
        self._failed: set[str] = set()
        self._defined: set[str] = set()
        self._staged: list[str] = []
        mode = os.environ.get("WANDB_MODE") if options.mode == "auto" else options.mode
        if mode == "disabled":
            return
        self._staged = [name for name in _STAGING if name not in os.environ]
        os.environ.update(dict.fromkeys(self._staged, str(folder.absolute() / "wandb" / "staged")))
        try:
            self._wandb = import_wandb()
            self._start(options, folder, dict(config), job_type)
        except Exception as error:
            warn(f"W&B could not start ({first_line(error)}); going on without it")

    def _start(
        self, options: WandbOptions, folder: Path, config: dict[str, Any], job_type: str
    ) -> None:
        if self._wandb.run is not None and self._wandb.run.id == self.id:
            self._run = self._wandb.run
            self._is_borrowed = True
            self._run.config.update(config, allow_val_change=True)
            return

        defaults = self._wandb.setup().settings  # from the WANDB_* variables and `wandb offline`
        mode = defaults.mode if options.mode == "auto" else options.mode
        # Asked first, since `init` would prompt for a key, or raise without a terminal.
        if mode == "online" and not is_logged_in():
            mode = "offline"
            if options.mode == "online" or os.environ.get("WANDB_MODE") == "online":
                warn("W&B: not logged in (`wandb login`), so logging offline")

        arguments = {
            "config": config,
            "job_type": job_type,
            "resume": "allow",  # offline too, or syncing this part would replace the earlier ones
            "reinit": "create_new",
            "dir": os.environ.get("WANDB_DIR") or folder,
            "project": options.project or defaults.project or "mvba",
            "entity": options.entity,
            "group": options.group,
            "name": options.name or defaults.run_name or folder.resolve().name,
            "tags": options.tags or None,
            "allow_val_change": True,
            "settings": _settings(),
        }
        if mode == "online":
            self._start_online(arguments)
        else:
            self._init(mode, arguments)
        self._run.define_metric(_STEP, hidden=True)
        # W&B drops rows whose own step goes back, as it does after a resume.
        self._run.define_metric("*", step_metric=_STEP)

    def _start_online(self, arguments: dict[str, Any]) -> None:
        try:
            self._init("online", arguments)
        except Exception as error:
            if "created and deleted" in str(error):  # W&B never takes that id again
                deleted = self.id
                self.id = random_id()
                warn(f"the W&B run {deleted} was deleted, so this goes on as the run {self.id}")
                self._init("online", arguments)
            else:
                warn(f"W&B cannot be reached ({first_line(error)}); logging offline")
                self._init("offline", arguments)

    def _init(self, mode: str, arguments: dict[str, Any]) -> None:
        try:
            self._run = self._wandb.init(id=self.id, mode=mode, **arguments)
        except Exception:
            # Or the client's service would keep the id, and drop the next run that has it.
            # `wandb.teardown` would end the caller's own runs too.
            self._wandb.setup().ensure_service().inform_finish(self.id)
            raise

    @property
    def is_online(self) -> bool:
        return self._run is not None and self._run.settings.mode == "online"

    @property
    def url(self) -> str | None:
        return self._run.url if self.is_online else None

    @property
    def home(self) -> dict[str, str]:
        """The entity and the project. An id is unique only within these."""
        names = {key: getattr(self._run, key, None) for key in ("entity", "project")}
        return {key: name for key, name in names.items() if name}

    @property
    def finish_seconds(self) -> float:
        """How long the end of a run waits for the server."""
        return float(self._run.settings.finish_timeout or _FINISH_SECONDS)

    def last_step_on_server(self) -> int:
        """Returns the newest step that an online run had when it was opened, or else -1."""
        try:
            return int(self._run.summary[_STEP])
        except Exception:  # it has no rows yet, or the client's process is gone
            return -1

    def _attempt(self, item: str, action: Callable[[], object], quiet: bool = False) -> None:
        try:
            if self._run is not None:
                action()
        except Exception as error:
            if item not in self._failed and not quiet:
                warn(f"W&B did not take {item} ({first_line(error)})")
            self._failed.add(item)

    def log(self, values: Mapping[str, float], step: int) -> None:
        def send() -> None:
            for key in values.keys() - self._defined:
                self._run.define_metric(key, step_metric=_STEP, hidden=is_hidden(key))
                self._defined.add(key)
            self._run.log({**values, _STEP: step})

        # Quiet: a signal to the whole job ends W&B's process first, and `finish` tells.
        self._attempt("rows", send, quiet=True)

    def log_by_layer(self, curves: Mapping[str, Mapping[int, float]]) -> None:
        """Logs each curve as one chart, with the number of the layer along its x axis."""

        def send() -> None:
            self._run.define_metric(_LAYER, hidden=True)
            for key in curves:
                self._run.define_metric(key, step_metric=_LAYER, summary="none")
            for layer in sorted({layer for curve in curves.values() for layer in curve}):
                row = {key: curve[layer] for key, curve in curves.items() if layer in curve}
                self._run.log({**row, _LAYER: layer})

        self._attempt("the curves", send)

    def log_made(self, key: str, make: Callable[[Any], Any], step: int) -> None:
        """Logs an image, a table or the like, which `make` returns when given the wandb module.

        The client asks the server about each table. So a thread sends it, and no step waits.
        """

        def send_later() -> None:
            send = partial(self._run.log, {key: make(self._wandb), _STEP: step})
            earlier = self._sender

            def send_in_turn() -> None:
                if earlier:
                    earlier.join()
                self._attempt(key, send)

            self._sender = threading.Thread(target=send_in_turn, daemon=True)
            self._sender.start()

        if "rows" not in self._failed:
            self._attempt(key, send_later)

    def log_table(self, key: str, table: Any, step: int) -> None:
        self.log_made(key, lambda wandb: wandb.Table(dataframe=table), step)

    def log_page(self, key: str, path: Path, step: int) -> None:
        self.log_made(key, lambda wandb: wandb.Html(path.read_text("utf-8"), inject=False), step)

    def summarise(self, values: Mapping[str, Any]) -> None:
        self._attempt("rows", lambda: self._run.summary.update(dict(values)), quiet=True)

    def uploader(self, files: Sequence[Path], minutes: float) -> Uploader | None:
        """Starts to upload these files as the run's artifact. Returns None without W&B."""
        return None if self._run is None else Uploader(self._run, files, minutes)

    def use_checkpoint(self, address: Address) -> None:
        """Records in W&B's lineage that this run started from that artifact, if it exists."""

        def record() -> None:
            if open_api().artifact_exists(address.artifact_name):
                self._run.use_artifact(address.artifact_name)

        if self.is_online:
            self._attempt(f"the link to {address}", record)

    def finish(self, exit_code: int = 0, is_preempted: bool = False) -> bool | None:
        """Returns whether W&B has every row that it was given.

        It returns None if another try is of no use: W&B is not in use, or its upload timed out.
        """
        try:
            if self._run is None:
                return None
            if not self._close(exit_code, is_preempted):
                command = self._sync_command("--include-online")
                warn(f"W&B did not finish uploading; send the rest later with: {command}")
                return None
            if "rows" in self._failed:  # its process is gone, and would be missed again at exit
                with suppress(Exception):
                    self._wandb.teardown()
                return False
            if self._run.settings.mode == "offline":
                say(f"W&B was offline. Upload this run with: {self._sync_command()}")
            return True
        finally:
            self._run = None
            while self._staged:
                os.environ.pop(self._staged.pop(), None)

    def _close(self, exit_code: int, is_preempted: bool) -> bool:
        """Returns False if the server did not take the rest of the run in time."""
        timed_out = threading.Event()

        def close() -> None:
            if is_preempted:
                self._run.mark_preempting()
            try:
                if not self._is_borrowed:
                    self._run.finish(exit_code)
            except TimeoutError:
                timed_out.set()

        if self._sender:
            self._sender.join(self.finish_seconds)
        closing = threading.Thread(target=self._attempt, args=["rows", close, True], daemon=True)
        closing.start()
        closing.join(self.finish_seconds + 10)
        return not (closing.is_alive() or timed_out.is_set())

    def _sync_command(self, *options: str) -> str:
        """Returns the command that uploads every part of this run,
        of which each start makes one.
        """
        this_part = Path(self._run.settings.sync_dir)
        parts = sorted(this_part.parent.glob(f"offline-run-*-{self.id}"))
        folders = dict.fromkeys(str(part.absolute()) for part in [*parts, this_part])
        return shlex.join(["wandb", "sync", *options, *folders])


def _settings() -> dict[str, Any]:
    """Returns our settings of the client. A WANDB_* variable takes the place of each."""
    settings = {
        "init_timeout": CONNECT_SECONDS,
        "finish_timeout": _FINISH_SECONDS,
        "finish_timeout_raises": True,  # or an upload that timed out would pass for a whole one
        "console": "wrap",
        "console_multipart": True,  # or a resume would replace the output of the earlier starts
    }
    return {key: x for key, x in settings.items() if f"WANDB_{key.upper()}" not in os.environ}
