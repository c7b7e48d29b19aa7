"""Measure binding in a vision model, layer by layer, and write a report."""

from argparse import Namespace
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from datamodules.support.errors import require
from mvba.cli.arguments import Parser, path
from mvba.config.options import WandbOptions
from mvba.config.reading import build
from mvba.config.resolving import config_layers
from mvba.console import progress, say
from mvba.run.folder import RunFolder, check_out, locked
from probing.options import ProbeOptions

if TYPE_CHECKING:
    from probing.backbones import Backbone


@dataclass
class ProbeConfig(ProbeOptions):
    __doc__ = ProbeOptions.__doc__
    wandb: WandbOptions = field(default_factory=WandbOptions)


def _parse(argv: list[str]) -> tuple[Namespace, ProbeConfig]:
    parser = Parser("probe", __doc__, ProbeConfig)
    parser.add_argument(
        "--backbone",
        action="append",
        default=[],
        metavar="NAME|DIR",
        help="a timm or Hugging Face model, its folder, an MVBA run or mvba-full; repeatable",
    )
    for name, kind, about in (
        ("weights", "FILE", "fine-tuned weights for the last --backbone"),
        ("features", "FILE.npz", "activations computed elsewhere: an N x d array for each layer"),
        ("labels", "FILE", "concept labels of the features or your images: CSV, or CLEVR's JSON"),
        ("pairs", "FILE.csv", "your own image pairs: columns a, b, same"),
        ("images", "DIR", "the folder of your images (default: that of --labels or --pairs)"),
        ("scenes", "DIR", "scenes with masks for --tasks patches, as --data.root takes them"),
        ("out", "DIR", "default: runs/probe"),
    ):
        parser.add_argument(f"--{name}", type=path, metavar=kind, help=about)
    about = "which model of a training checkpoint to take, such as teacher, student or ema"
    parser.add_argument("--weights_key", "--weights-key", metavar="KEY", help=about)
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
        for name in ("weights", "pairs", "images", "scenes"):
            require(not getattr(given, name), f"--{name} needs --backbone, not --features")
    require(not given.images or given.labels or given.pairs, "--images needs --labels or --pairs")
    layers = [settings for _, settings in config_layers(given.config, ProbeConfig)]
    return given, build(*layers, overrides, kind=ProbeConfig)


def main(argv: list[str]) -> None:
    given, config = _parse(argv)
    if given.out:
        check_out(given.out, [given.labels, given.pairs], ["layers.csv", "pairs.csv", "angles.csv"])

    from mvba.report.probe import save_probe
    from mvba.run.hardware import tuned_process
    from mvba.run.logger import RunLogger
    from mvba.run.tracking import Tracker, new_run_id
    from probing.activations import probe_activations
    from probing.monitor import log_result
    from probing.pipeline import probe_all
    from probing.tasks import Tasks, choose_tasks

    with tuned_process(), progress() as report:
        if given.features:
            result, concepts = probe_activations(given.features, given.labels, config, report)
            tasks = Tasks(concepts=concepts)
        else:
            tasks = choose_tasks(config, given.labels, given.pairs, given.images, given.scenes)
            result = probe_all(_backbones(given, config), tasks, config, report)
    out = given.out or RunFolder.fresh("probe").path
    sources = {key: str(value) for key, value in vars(given).items() if value and key != "out"}
    with locked(out):
        for sentence in save_probe(out, result, tasks, asdict(config) | sources):
            say(sentence)
        tracker = Tracker(config.wandb, out, new_run_id(), asdict(config) | sources, "probe")
        log_result(RunLogger(None, tracker), result, 0, by_backbone=True)
        tracker.finish()
    say(f"Report: {out / 'report.html'}")


def _backbones(given: Namespace, config: ProbeConfig) -> list["Backbone"]:
    from mvba.checkpoint import load, locate
    from mvba.model.probed import Stages
    from probing.backbones import open_backbone
    from probing.device import pick_device

    found, device = [], pick_device(config.device)
    for number, name in enumerate(given.backbone, 1):
        weights = given.weights if number == len(given.backbone) else None
        place = locate(name)
        is_run = place.is_file() or (place / "run.json").exists()
        source = Stages(name, load(place, allow_imports=given.allow_imports)) if is_run else name
        found.append(open_backbone(source, config.layers, weights, weights and given.weights_key))
        found[-1].module.to(device)
        if weights:
            found[-1].name += f" + {weights.name}" + f" ({given.weights_key})" * bool(
                given.weights_key
            )
    return found
