"""Measure binding in a vision model, layer by layer, and write a report."""

from argparse import Namespace
from dataclasses import asdict, dataclass, field

from datamodules.utils.errors import require
from mvba.cli.arguments import Parser, path
from mvba.config.files import read_settings
from mvba.config.options import WandbOptions
from mvba.config.reading import build
from mvba.console import progress, say
from mvba.storage.folder import RunFolder, locked
from probing.options import Files, ProbeOptions


@dataclass
class ProbeConfig(ProbeOptions):
    """Holds the config of `mvba probe`."""

    __doc__ = f"""{ProbeOptions.__doc__}
        scorecard: The version of the scorecard to write, which `--config scorecard` sets.
    """
    scorecard: int | None = None
    wandb: WandbOptions = field(default_factory=WandbOptions)


def _parse(argv: list[str]) -> tuple[Namespace, ProbeConfig]:
    parser = Parser("probe", __doc__, ProbeConfig)
    parser.add_argument(
        "--backbone",
        action="append",
        default=[],
        metavar="NAME|DIR",
        help="a timm or Hugging Face model, a run, RUN/checkpoints, mvba-full, or mine.py:Net; "
        "repeatable",
    )
    for name, kind, about in (
        ("features", "FILE.npz", "activations computed elsewhere: an N x d array for each layer"),
        ("labels", "FILE", "concept labels of the features or your images: CSV, or CLEVR's JSON"),
        ("pairs", "FILE.csv", "your own image pairs: columns a, b, same"),
        ("images", "DIR", "the folder of your images (default: that of the file that names them)"),
        (
            "items",
            "FILE|DIR",
            "for foils: SugarCrepe, or a CSV of image, caption, foil; for dots: its table",
        ),
        ("scenes", "DIR", "scenes with masks for patches or properties, as --data.root takes them"),
        ("out", "DIR", "default: runs/probe"),
    ):
        parser.add_argument(f"--{name}", type=path, metavar=kind, help=about)
    parser.add_weights("weights for the last --backbone")
    parser.add_config()
    parser.add_allow_imports()
    given, overrides = parser.parse(argv)
    require(bool(given.backbone) != bool(given.features), "give either --backbone or --features")
    require(given.weights or not given.weights_key, "--weights_key needs --weights")
    if given.features:
        require(given.labels, "--features needs --labels")
        require(
            overrides.get("tasks", ["objects"]) == ["objects"], "--features takes no other --tasks"
        )
        for name in ("weights", "pairs", "images", "scenes", "items"):
            require(not getattr(given, name), f"--{name} needs --backbone, not --features")
    names_images = given.labels or given.pairs or given.items
    require(names_images or not given.images, "--images needs --labels, --pairs or --items")
    return given, build(read_settings(given.config, ProbeConfig), overrides, kind=ProbeConfig)


def main(argv: list[str]) -> None:
    """Runs `mvba probe`."""
    given, config = _parse(argv)

    from mvba.cli.probed_models import open_models
    from mvba.loggers.run_logger import RunLogger
    from mvba.loggers.wandb_run import WandbRun, new_run_id
    from mvba.report.probe import PROBE, save_probe
    from mvba.runtime.hardware import tuned_process
    from probing.activations import ActivationTask
    from probing.monitor import curves_by_layer, log_tables, summary_values
    from probing.pipeline import probe_all
    from probing.scorecard import require_settings
    from probing.tasks import ask_questions, choose_tasks
    from probing.tasks.base import Task

    if config.scorecard is not None:
        require(given.backbone, "a scorecard needs --backbone, not --features")
        require_settings(config, config.scorecard)
    if given.out:
        PROBE.check(given.out, [given.labels, given.pairs, given.items])

    steps: dict[str, int] = {}
    with tuned_process(), progress() as report:
        if given.features:
            task = ActivationTask(given.features, given.labels, config)
            tasks: list[Task] = [task]
            result = task.result(report)
        else:
            tasks = choose_tasks(config, Files(*(getattr(given, name) for name in Files._fields)))
            backbones, steps = open_models(given, config, ask_questions(tasks))
            is_one_model = len(backbones) == 1
            require(is_one_model or not config.scorecard, "a scorecard is of one --backbone")
            result = probe_all(backbones, tasks, config, report)
    out = given.out or RunFolder.fresh("probe").path
    sources = {key: str(value) for key, value in vars(given).items() if value and key != "out"}
    with locked(out):
        for sentence in save_probe(out, result, tasks, asdict(config) | sources, steps):
            say(sentence)
        wandb_run = WandbRun(config.wandb, out, new_run_id(), asdict(config) | sources, "probe")
        wandb_run.log_by_layer(curves_by_layer(result))
        wandb_run.summarise(summary_values(result))
        log_tables(RunLogger(None, wandb_run, lambda: 0), result, 0)
        wandb_run.finish()
    say(f"Report: {out / 'report.html'}")
