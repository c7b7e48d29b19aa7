"""Decides, without writing anything, whether a request starts, continues or is refused."""

import platform
import subprocess
from importlib import metadata
from pathlib import Path

from datamodules.options import DataOptions
from datamodules.utils.errors import InputError
from mvba.config.effects import experiment_changes
from mvba.config.options import Config
from mvba.storage.code import edited_code
from mvba.storage.folder import RunFolder


def require_same_experiment(old: Config, new: Config, source: object, may_extend: bool) -> None:
    """Raises if the new config would make a stored run another experiment."""
    changes = experiment_changes(old, new)
    changes.pop("trainer.callbacks", None)  # the run warns of that
    longer = new.trainer.max_steps > old.trainer.max_steps
    if may_extend and longer:
        del changes["trainer.max_steps"]
    if changes:
        advice = "use another --out for another experiment"
        if longer and list(changes) == ["trainer.max_steps"]:
            advice = "to extend it, use --resume with --trainer.max_steps"
        raise InputError(f"{source} holds another run: {'; '.join(changes.values())}; {advice}")


def has_work(folder: RunFolder, config: Config, may_extend: bool) -> bool:
    """Says whether the folder's run has yet to start or to finish.

    It raises if it is another run.
    """
    if not folder.exists():
        folder.require_unused()
        return True
    stored = folder.config()
    require_same_experiment(stored, config, folder.path, may_extend)
    is_extended = config.trainer.max_steps > stored.trainer.max_steps
    if is_extended or not folder.finished(config.trainer.evaluate_on):
        return True
    if edited := edited_code(folder.info()):
        raise InputError(
            f"{folder.path} is finished, and its results are not those of today's code: "
            f"{', '.join(edited)} has changed since; use another --out to train it anew"
        )
    _require_same_data(folder, stored.data, config.data)
    return False


def _require_same_data(folder: RunFolder, stored: DataOptions, asked: DataOptions) -> None:
    """Raises if a run's data has changed.

    A finished run stays finished when its data has been removed, but not when it is other.
    """
    is_removed = asked.root == stored.root and asked.root and not Path(asked.root).exists()
    if not (asked.is_synthetic or is_removed):
        from mvba.storage.run_data import require_kept_data  # slow to import

        require_kept_data(folder, asked, folder.path)


def provenance() -> dict[str, object]:
    """Returns the versions of the software that runs now."""
    versions = {"python": platform.python_version()}
    for name in ("mvba", "torch", "lightning", "numpy", "pillow", "wandb"):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "not installed"
    return {"versions": versions, "commit": _commit()}


def _commit() -> str | None:
    checkout = Path(__file__).parents[2]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None
