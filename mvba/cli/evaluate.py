"""Score a run's last checkpoint, or a checkpoint file, and write a report."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from datamodules.options import DataOptions
from datamodules.support.draws import stable_hash
from datamodules.support.errors import InputError, require
from mvba.cli.arguments import Parser, path
from mvba.config.effects import experiment_changes
from mvba.config.options import Config, from_dict
from mvba.config.resolving import resolve
from mvba.console import say
from mvba.run.folder import RunFolder, locked, read_evaluation_meta


def main(argv: list[str]) -> None:
    parser = Parser("evaluate", __doc__, Config, prefix="data.")
    parser.add_model_source()
    parser.add_argument("--out", type=path, metavar="DIR", help="default: inside the run folder")
    parser.add_argument("--alpha", type=float, help="score with this α in place of the model's own")
    given, overrides = parser.parse(argv)
    require(given.alpha is None or 0 < given.alpha <= 3, "--alpha must be above 0 and at most 3")

    from lightning import Trainer
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from datamodules.scenes import SceneDataModule
    from mvba.checkpoint import checkpoint_file, restore
    from mvba.module import Built, MVBAModule
    from mvba.run.evaluation import Evaluation
    from mvba.run.hardware import tuned_process
    from probing.device import pick_device

    source = checkpoint_file(given.run)
    model, trained, checkpoint = restore(source, given.allow_imports)
    require(
        checkpoint.get("data", True) or overrides,
        f"{source} was trained on a loader of your own, so name the data with --data.root",
    )
    if checkpoint.get("data"):
        trained.data = from_dict(DataOptions, checkpoint["data"])
    config = resolve(overrides, start=trained)
    if given.alpha is not None:
        require(model.enhancements, f"--alpha: {given.run} is a baseline, which has no α")
        model.recipe = config.experimental = replace(config.experimental, alpha=given.alpha)
    if given.slots is not None:
        model = model.with_slots(given.slots)
        config.model = model.options
    run = RunFolder(source.absolute().parent.parent if given.run.is_file() else given.run)
    if config.data.root != trained.data.root and "data.rules" not in overrides:
        config.data.rules = _rules_for(config.data, run)
    data = SceneDataModule(config.data)
    say(f"Data: {data.describe()}")
    data.inspect(["test"], is_whole=False)
    is_same = not experiment_changes(trained, config) and _is_own_data(run, data)
    out, lock = _destination(given, source, run, config, data, is_same)
    with locked(lock), tuned_process():
        evaluation = Evaluation(MVBAModule(Built(config, model)), data)
        trainer = Trainer(
            accelerator=pick_device(given.device, "--device"),
            devices=1,
            callbacks=[*evaluation.callbacks],
            plugins=[LightningEnvironment()],  # one process, in a cluster's job too
            logger=False,
            enable_progress_bar=False,
        )
        evaluation.test(trainer, source)
        evaluation.write(checkpoint, source, out)


def _rules_for(options: DataOptions, run: RunFolder) -> int:
    """The rules of an earlier release are for a run's own data alone, which may have moved."""
    from datamodules.readers import open_data

    if options.rules != DataOptions.rules and run.exists():
        with suppress(InputError):
            found = open_data(Path(str(options.root)), options)
            if found.fingerprint() == run.info()["data_fingerprint"]:
                return options.rules
    return DataOptions.rules


def _is_own_data(run: RunFolder, data: Any) -> bool:
    """A fingerprint is cheap and can miss an edit, so the test set is compared pixel by pixel."""
    from mvba.run.floors import test_set_hash

    if not (run.exists() and data.stored):
        return run.exists() and run.info()["data_fingerprint"] is None
    is_scored = (run.evaluation / "meta.json").exists()
    return run.info()["data_fingerprint"] == data.stored.fingerprint() and (
        not is_scored
        or read_evaluation_meta(run.evaluation)["test_set_hash"] == test_set_hash(data)
    )


def _destination(
    given: Namespace, source: Path, run: RunFolder, config: Config, data: Any, is_same: bool
) -> tuple[Path, Path]:
    """The evaluation's folder, and the one to lock. A run's own is for its own scores alone."""
    from mvba.run.floors import test_set_hash

    is_own = is_same and source.resolve() == run.checkpoint("last").resolve()
    out: Path | None = given.out
    if out is None:
        require(run.exists(), f"{source} is not in a run folder, so --out is needed")
        content = test_set_hash(data) if data.stored and not is_own else ""
        other = f"evaluation-{source.stem}-{stable_hash(asdict(config.data), content) % 16**6:06x}"
        other += "" if given.alpha is None else f"-alpha{given.alpha}"
        other += "" if given.slots is None else f"-slots{given.slots}"
        out = run.evaluation if is_own else run.path / other
    owner = RunFolder(out.resolve().parent)
    is_reserved = owner.exists() and out.resolve() == owner.evaluation
    require(
        not is_reserved or (is_own and owner.path == run.path.resolve()),
        f"--out: {out} is kept for that run's last checkpoint, unchanged, on its own test set",
    )
    return out, run.path if is_reserved else out
