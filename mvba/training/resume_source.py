"""Works out what `--resume` names: a run folder, a checkpoint file, or a run in W&B.

A lone checkpoint is unpacked into a temporary run folder. So a resume checks every source alike,
and writes to `--out` only when nothing is left to refuse.
"""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

from datamodules.utils.errors import require
from datamodules.utils.files import write_file
from mvba.loggers.wandb_artifacts import Address, download, parse_address
from mvba.storage.folder import RunFolder


class Resume(NamedTuple):
    """Where a run goes on, and from what.

    Args:
        folder: Where it goes on; None for a new folder below runs/.
        source: What is copied to `folder` first, if anything is.
        is_fork: Whether it gets a W&B run of its own.
        foreign_name: Names the source if it may be someone else's, so that its code is not trusted.
    """

    folder: RunFolder | None
    source: RunFolder | None = None
    is_fork: bool = False
    foreign_name: str | None = None

    @property
    def stored(self) -> RunFolder | None:
        """The folder that holds the run now."""
        if self.source is None and self.folder and self.folder.exists():
            return self.folder
        return self.source


def open_resume(source: str | Path, out: Path | None, fork: bool, scratch: Path) -> Resume:
    """Writes only below `scratch`, which must outlast the run."""
    if address := parse_address(source):
        return from_wandb(address, out, fork, scratch)

    path = Path(source).expanduser()
    require(path.exists(), f"--resume: {path}: no such run folder or checkpoint")
    if path.is_dir():
        return _from_folder(RunFolder(path), out, fork)

    owner = RunFolder.around(path)
    is_last = owner is not None and path.resolve() == owner.checkpoint("last").resolve()
    if owner and is_last and (out is None or _is_same(out, owner.path)):
        return _from_folder(owner, None, fork)
    return _fork_at(_unpacked(path, scratch, str(path)), out, str(path), is_fixed=not is_last)


def from_wandb(address: Address, out: Path | None, fork: bool, scratch: Path) -> Resume:
    """Resumes from a W&B artifact.

    The latest checkpoint goes on in the same W&B run. Any other version is a fork.
    """
    source = _unpacked(download(address).folder / "last.ckpt", scratch, str(address))
    is_latest = address.version == "latest"
    if fork or not is_latest:
        source.record({"wandb_id": address.run_id})
        return _fork_at(source, out, str(address), is_fixed=not is_latest)

    home = {"entity": address.entity, "project": address.project}
    source.record({"wandb_id": address.run_id, "wandb_home": home})
    folder = RunFolder(out or Path("runs") / address.run_id)
    if not folder.exists():
        folder.require_unused()
        return Resume(folder, source, foreign_name=str(address))

    is_this_run = address.run_id in (folder.info()["wandb_id"], folder.info().get("forked_from"))
    require(is_this_run, f"--out: {folder.path} holds another run than {address}")
    if _saved_step(folder) >= _saved_step(source):
        return Resume(folder)
    return Resume(folder, source, foreign_name=str(address))


def _from_folder(run: RunFolder, out: Path | None, fork: bool) -> Resume:
    info = run.info()
    if out is None or _is_same(out, run.path):
        is_forked = "forked_from" in info and info["folder"] == str(run.path.resolve())
        return Resume(run, is_fork=fork and not is_forked)

    require(
        fork,
        "--resume DIR goes on in its own folder, so it takes no --out; --fork makes a copy to go "
        "on in",
    )
    return _fork_at(run, out, None, is_fixed=False)


def _fork_at(
    source: RunFolder, out: Path | None, foreign_name: str | None, is_fixed: bool
) -> Resume:
    """Starts a new run from a checkpoint.

    The same command again goes on in `out`, as a job that was queued again needs.

    A source that `is_fixed` always has the same step, so a fork of another step is another run.
    """
    folder = RunFolder(out) if out else None
    if folder is None or not folder.exists():
        if folder:
            folder.require_unused()
        return Resume(folder, source, is_fork=True, foreign_name=foreign_name)

    info = folder.info()
    is_this_fork = info.get("forked_from") == source.info()["wandb_id"]
    if is_fixed:
        is_this_fork &= info.get("forked_at") == source.info()["forked_at"]
    require(
        is_this_fork,
        f"--out: {out} holds a run already; {foreign_name or source.path} goes on as a new run, "
        "so give it a new folder",
    )
    return Resume(folder)


def _unpacked(file: Path, scratch: Path, name: str) -> RunFolder:
    """Makes a run folder, as it was when this checkpoint was saved."""
    from mvba.storage import checkpoint as checkpoints  # torch is slow to import

    run = RunFolder(scratch / "run")
    write_file(run.checkpoint("last"), file.read_bytes())  # its run may replace it meanwhile
    checkpoint = checkpoints.read_checkpoint(run.checkpoint("last"), name)
    rows = checkpoints.logged_rows(checkpoint)
    require(
        "History" in checkpoint.get("callbacks", {}) and checkpoint.get("optimizer_states"),
        f"--resume: {name} was not saved by `mvba train`; go on with your own Trainer's "
        "fit(ckpt_path=...), or start from its weights with --trainer.init_from",
    )
    step = checkpoint["global_step"]
    info, manifest = checkpoints.run_record(checkpoint, file)
    starts = [start for start in info.get("starts", []) if start["step"] < step]
    info |= {"starts": starts, "forked_at": step, "wandb_sent": 0}
    info.setdefault("wandb_id", checkpoints.weights_digest(checkpoint))
    run.write(checkpoints.stored_config(checkpoint, name, allow_imports=True), info)
    if manifest is not None:
        write_file(run.manifest, manifest)

    best_step = _best_step(rows)
    for candidate in (run.checkpoint("last"), file.with_name("best.ckpt")):
        if best_step is not None and checkpoints.is_saved_at(candidate, best_step, checkpoint):
            shutil.copy(candidate, run.checkpoint("best"))
            break
    return run


def _best_step(rows: list[dict[str, Any]]) -> int | None:
    """Returns the step of the lowest validation loss. Of two equal ones, the later is kept."""
    validated = [row for row in reversed(rows) if "val/loss" in row]
    return int(min(validated, key=lambda row: row["val/loss"])["step"]) if validated else None


def _saved_step(run: RunFolder) -> int:
    from mvba.training.resuming import newest_checkpoint  # torch is slow to import

    newest = newest_checkpoint(run, quiet=True)
    return 0 if newest is None else int(newest[1]["global_step"])


def _is_same(a: Path, b: Path) -> bool:
    return a.resolve() == b.resolve()
