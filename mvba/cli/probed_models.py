"""Opens the models that `mvba probe --backbone` names."""

from argparse import Namespace
from pathlib import Path

from torch import nn

from datamodules.utils.errors import require
from datamodules.utils.plugins import ComponentSpec, is_class_path
from mvba.building.build import build_predictor
from mvba.config.effects import training_changes
from mvba.console import note
from mvba.nn.weights import seeded
from mvba.predictor import Predictor
from mvba.storage.checkpoint import (
    Restored,
    checkpoint_file,
    locate,
    restore,
    seed_weights_as_recorded,
)
from probing.backbones import Backbone, open_backbone
from probing.device import pick_device
from probing.options import ProbeOptions


def open_models(
    given: Namespace, options: ProbeOptions, to_answer: bool
) -> tuple[list[Backbone], dict[str, int]]:
    """Opens the backbones.

    It also returns each one's step by its name, if they are checkpoints of one run.
    """
    sources: dict[str, Restored | nn.Module | str] = {}
    for name in given.backbone:
        require(name not in sources, f"backbone {name}: that name is taken")
        sources |= _sources(name, options.seed, given.allow_imports)
    steps = _steps_of_one_run(
        list(sources.items()), is_asked=any(map(_holds_checkpoints, given.backbone))
    )
    if steps and 0 not in steps.values():
        first = next(iter(sources.values()))
        assert isinstance(first, Restored)
        if untrained := _before_training(first):
            sources = {"step 0": untrained} | sources
            steps["step 0"] = 0

    *_, last = sources
    require(
        given.weights is None or not isinstance(sources[last], Restored),
        f"weights: {last} brings its own",
    )
    backbones = []
    for name, source in sources.items():
        weights: tuple[Path | None, str | None] = (None, None)
        if name == last and given.weights:
            weights = (locate(given.weights), given.weights_key)
        backbone = _as_backbone(name, source, options, to_answer, *weights)
        backbone.module.to(pick_device(options.device))
        backbones.append(backbone)
    return backbones, steps


def _holds_checkpoints(name: str) -> bool:
    return any(Path(name).expanduser().glob("*.ckpt"))


def _sources(name: str, seed: int, allow_imports: bool) -> dict[str, Restored | nn.Module | str]:
    place = locate(name)
    if place.is_file() or (place / "run.json").exists():
        return {name: restore(checkpoint_file(place), allow_imports)}
    if _holds_checkpoints(name):
        restored = {file: restore(file, allow_imports) for file in sorted(place.glob("*.ckpt"))}
        file_of_step = {own.checkpoint["global_step"]: file for file, own in restored.items()}
        return {str(file): restored[file] for _, file in sorted(file_of_step.items())}
    if not place.exists() and is_class_path(name):
        with seeded(seed, "model"):
            return {name: ComponentSpec("--backbone", name, nn.Module).build()}
    return {name: name}


def _steps_of_one_run(sources: list[tuple[str, object]], is_asked: bool) -> dict[str, int]:
    """Returns each checkpoint's step, if all are of one run.

    They may differ in `max_steps`, if the run was extended.
    """
    restored = {name: source for name, source in sources if isinstance(source, Restored)}
    if len(restored) < len(sources) or not (is_asked or len(restored) > 1):
        return {}
    first, *others = (own.config for own in restored.values())
    is_one_run = all(training_changes(first, x).keys() <= {"trainer.max_steps"} for x in others)
    steps = {name: int(own.checkpoint["global_step"]) for name, own in restored.items()}
    return steps if is_one_run and len(set(steps.values())) == len(steps) else {}


def _before_training(trained: Restored) -> Predictor | None:
    """Builds the model as it was at step 0, from the run's seed or from the run that it started
    from.
    """
    model = build_predictor(trained.config, trained.checkpoint.get("home"))
    source = trained.config.trainer.init_from
    if source and not seed_weights_as_recorded(model, trained.checkpoint):
        note(f"step 0 is left out, since {source} may no longer hold the run's first weights")
        return None
    return model.eval()


def _as_backbone(
    name: str,
    source: Restored | nn.Module | str,
    options: ProbeOptions,
    to_answer: bool,
    weights: Path | None,
    weights_key: str | None,
) -> Backbone:
    model = source.model if isinstance(source, Restored) else source
    backbone = open_backbone(model, options.layers, weights, weights_key, to_answer)
    backbone.name = name
    backbone.is_named |= isinstance(model, Predictor) and not model.custom_classes
    if weights:
        backbone.name += f" + {weights.name}"
    if weights_key:
        backbone.name += f" ({weights_key})"
    return backbone
