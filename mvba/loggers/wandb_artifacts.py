"""A run's checkpoints as W&B artifacts: `wandb://` addresses, downloads and uploads."""

import math
import re
import shutil
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from filelock import FileLock

from datamodules.utils.errors import InputError, first_line, require
from datamodules.utils.files import cache_folder
from mvba.console import warn
from mvba.loggers.wandb_client import import_wandb, is_logged_in, open_api

_NAME = r"(\w[\w .@+-]*)"
# A `Path` makes one slash of the two.
_ADDRESS = re.compile(rf"wandb:/+{_NAME}/{_NAME}/(?:runs/)?{_NAME}(?::{_NAME})?/?")
_TYPE = "model"
_UPLOADED_BY = {"uploaded_by": "mvba"}
_SLOWEST_BYTES_PER_SECOND = 2**20


class NoArtifact(InputError):
    """W&B answered, and has no checkpoint at an address."""


class Address(NamedTuple):
    """What `wandb://ENTITY/PROJECT/RUN` or `wandb://ENTITY/PROJECT/RUN:VERSION` names."""

    entity: str
    project: str
    run_id: str
    version: str = "latest"

    def __str__(self) -> str:
        version = "" if self.version == "latest" else f":{self.version}"
        return f"wandb://{self.entity}/{self.project}/{self.run_id}{version}"

    @property
    def artifact_name(self) -> str:
        return f"{self.entity}/{self.project}/{_collection(self.run_id)}:{self.version}"


class Download(NamedTuple):
    """Says where an artifact was saved, and which version it is."""

    folder: Path  # holds last.ckpt, and best.ckpt if the run had one
    address: Address  # with the number of its version, which stays when `latest` moves on


def _collection(run_id: str) -> str:
    return f"model-{run_id}"


def parse_address(source: object) -> Address | None:
    """Returns None for anything that does not start with `wandb:`."""
    text = str(source).replace("\\", "/")
    if not text.startswith("wandb:"):
        return None
    match = _ADDRESS.fullmatch(text)
    if match is None:
        raise InputError(f"{text}: expected wandb://ENTITY/PROJECT/RUN, with the run's id")
    return Address(*filter(None, match.groups()))


def download(address: Address) -> Download:
    """Fetches a run's checkpoints into the cache, unless that version is there already."""
    require(is_logged_in(), f"{address}: not logged in to W&B; run `wandb login`")
    try:
        api = open_api()
        if not api.artifact_exists(address.artifact_name):
            raise NoArtifact(
                f"{address}: W&B has no checkpoint there; check the run's id, and that it was "
                "trained with --wandb.artifacts true"
            )
        artifact = api.artifact(address.artifact_name)
        folder = cache_folder() / "wandb" / artifact.digest
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):  # the ranks of a run all ask for it at once
            artifact.download(folder, skip_cache=True)
    except InputError:
        raise
    except Exception as error:  # the client raises many kinds
        raise InputError(f"{address}: cannot download it ({first_line(error)})") from error
    require((folder / "last.ckpt").is_file(), f"{address}: its artifact has no last.ckpt")
    return Download(folder, address._replace(version=artifact.version))


def final_alias(step: int) -> str:
    """Returns the alias of the version that a run ended with.

    A version with an alias is never deleted.
    """
    return f"step-{step}"


class Uploader:
    """Uploads a run's files from a thread of its own, so that no step waits for the network.

    Args:
        run: The open W&B run.
        files: What each version of the artifact holds, as far as these files exist.
        minutes: The least time between two uploads while training goes on.
    """

    def __init__(self, run: Any, files: Sequence[Path], minutes: float) -> None:
        self.run = run
        self.files = files
        self.minutes = minutes
        self._is_online = run.settings.mode == "online"
        self._wake = threading.Condition()
        self._has_new_files = False
        self._is_closing = False
        self._aliases: list[str] = []
        self._failure: str | None = None  # of the latest upload
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def notify(self) -> None:
        """Says that a new checkpoint was written. An offline run stages only its last one."""
        with self._wake:
            self._has_new_files = self._is_online
            self._wake.notify()

    def close(self, patience: float, aliases: Sequence[str] = ()) -> bool:
        """Uploads the files a last time. Returns whether W&B has them.

        It waits for `patience` seconds, and further as long as a slow network would need.
        """
        with self._wake:
            self._is_closing = True
            self._aliases = list(aliases)
            self._wake.notify()
        size = sum(file.stat().st_size for file in self.files if file.exists())
        self._thread.join(patience + size / _SLOWEST_BYTES_PER_SECOND)
        if self._thread.is_alive():
            warn("W&B did not take the last checkpoint in time")
        return not self._thread.is_alive() and self._failure is None

    def _work(self) -> None:
        last_upload = -math.inf
        is_last = False
        while not is_last:
            with self._wake:
                self._wake.wait_for(lambda: self._has_new_files or self._is_closing)
                seconds_left = last_upload + 60 * self.minutes - time.monotonic()
                self._wake.wait_for(lambda: self._is_closing, max(0, seconds_left))
                self._has_new_files = False
                is_last = self._is_closing
                aliases = self._aliases
            last_upload = time.monotonic()
            self._try_to_upload(aliases)

    def _try_to_upload(self, aliases: list[str]) -> None:
        """Warns of a failure, unless the upload before it failed too."""
        try:
            self._upload(aliases)
            self._failure = None
        except Exception as error:  # the client raises many kinds
            if self._failure is None:
                warn(f"W&B did not take the checkpoint ({first_line(error)})")
            self._failure = first_line(error)

    def _upload(self, aliases: list[str]) -> None:
        files = [file for file in self.files if file.exists()]
        if not any(file.name == "last.ckpt" for file in files):
            return

        name = _collection(self.run.id)
        artifact = import_wandb().Artifact(name, type=_TYPE, metadata=_UPLOADED_BY)
        # W&B reads each file twice, and training may replace it in between.
        with TemporaryDirectory(dir=self.run.settings.sync_dir) as copies:
            for file in files:
                artifact.add_file(shutil.copy(file, copies), skip_cache=True)
        self.run.log_artifact(artifact, aliases=aliases)
        if self._is_online:
            artifact.wait()
            self._delete_earlier_versions(artifact)

    def _delete_earlier_versions(self, newest: Any) -> None:
        """Deletes the versions that we uploaded, unless someone has marked, linked or used them."""
        collection = f"{self.run.entity}/{self.run.project}/{_collection(self.run.id)}"
        try:
            for version in list(open_api().artifacts(_TYPE, collection)):
                is_ours = version.metadata == _UPLOADED_BY and version.id != newest.id
                is_marked = version.aliases or version.tags
                if is_ours and not (is_marked or version.linked_artifacts or version.used_by()):
                    version.delete()
        except Exception as error:  # the upload itself has succeeded
            warn(f"W&B did not delete the earlier checkpoints ({first_line(error)})")
