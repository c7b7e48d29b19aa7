"""Score a run's last checkpoint, or a checkpoint file, and write a report."""

from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from datamodules.options import DataOptions
from datamodules.support.draws import stable_hash
from datamodules.support.errors import require
from mvba.cli.arguments import Parser, path
from mvba.config.effects import experiment_changes
from mvba.config.options import Config, from_dict
from mvba.config.resolving import resolve
from mvba.console import say
from mvba.run.folder import RunFolder, locked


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
    data = SceneDataModule(config.data)
    say(f"Data: {data.describe()}")
    fingerprint = data.stored.fingerprint() if data.stored else None
    out, lock = _destination(
        given, source, config, experiment_changes(trained, config), fingerprint
    )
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


def _destination(
    given: Namespace, source: Path, config: Config, changes: Any, fingerprint: str | None
) -> tuple[Path, Path]:
    """The evaluation's folder, and the one to lock. A run's own is for its own scores alone."""
    run = RunFolder(source.absolute().parent.parent if given.run.is_file() else given.run)
    is_own = (
        run.exists()
        and source.resolve() == run.checkpoint("last").resolve()
        and not changes
        and run.info()["data_fingerprint"] == fingerprint
    )
    out: Path | None = given.out
    if out is None:
        require(run.exists(), f"{source} is not in a run folder, so --out is needed")
        other = f"evaluation-{source.stem}-{stable_hash(asdict(config.data)) % 16**6:06x}"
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
