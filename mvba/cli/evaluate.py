"""Score a run's last checkpoint, or a checkpoint file, and write a report."""

from dataclasses import asdict, replace
from pathlib import Path

from datamodules.draws import stable_hash
from datamodules.errors import require
from mvba.cli.arguments import Parser, path
from mvba.config import Config, experiment_changes
from mvba.config_files import build, settings_of, with_absolute_paths
from mvba.console import say
from mvba.run_folder import RunFolder, locked


def main(argv: list[str]) -> None:
    parser = Parser("evaluate", __doc__, Config, prefix="data.")
    parser.add_model_source()
    parser.add_argument("--out", type=path, metavar="DIR", help="default: inside the run folder")
    parser.add_argument("--alpha", type=float, help="score with this α in place of the model's own")
    arguments, overrides = parser.parse(argv)
    alpha = arguments.alpha
    require(alpha is None or 0 < alpha <= 3, "--alpha must be above 0 and at most 3")

    from datamodules.module import SceneDataModule
    from mvba.evaluation.run import evaluate
    from mvba.evaluation.scoring import Scorer
    from mvba.training.checkpoint import checkpoint_file, restore
    from mvba.training.hardware import tune_process
    from probing.device import pick_device

    tune_process(None)
    source = checkpoint_file(arguments.run)
    model, trained, checkpoint = restore(source, arguments.allow_imports)
    config = with_absolute_paths(build(settings_of(trained), overrides))
    if alpha is not None:
        require(model.enhancements, f"--alpha: {arguments.run} is a baseline, which has no α")
        model.recipe = config.experimental = replace(config.experimental, alpha=alpha)
    data = SceneDataModule(config.data)
    say(f"Data: {data.describe()}")
    run = RunFolder(source.absolute().parent.parent if arguments.run.is_file() else arguments.run)
    is_own = (
        run.exists()
        and source.resolve() == run.checkpoint("last").resolve()
        and not experiment_changes(trained, config)
        and run.info()["data_fingerprint"] == (data.stored.fingerprint() if data.stored else None)
    )
    out: Path | None = arguments.out
    if out is None:
        require(run.exists(), f"{source} is not in a run folder, so --out is needed")
        other = f"evaluation-{source.stem}-{stable_hash(asdict(config.data)) % 16**6:06x}"
        other += "" if alpha is None else f"-alpha{alpha}"
        out = run.evaluation if is_own else run.path / other
    owner = RunFolder(out.resolve().parent)
    is_reserved = owner.exists() and out.resolve() == owner.evaluation
    require(
        not is_reserved or (is_own and owner.path == run.path.resolve()),
        f"--out: {out} is kept for that run's last checkpoint, unchanged, on its own test set",
    )
    with locked(run.path if is_reserved else out):
        scorer = Scorer(model.to(pick_device(arguments.device, "--device")), data)
        evaluate(scorer, config, checkpoint, source, out)
