"""Opens the model that a user names, for `evaluate` and `predict`."""

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import nn

from datamodules.options import DataOptions
from datamodules.utils.errors import require
from datamodules.utils.plugins import class_path_of, is_class_path
from mvba.building.build import build_predictor, wrap
from mvba.building.describe import described
from mvba.config.architectures import table_name
from mvba.config.files import Files, read_settings
from mvba.config.options import Config, from_dict, merged
from mvba.config.reading import checked
from mvba.config.resolving import resolve
from mvba.console import note
from mvba.dotted import Settings
from mvba.models.base import SlotModel
from mvba.module import MVBAModule
from mvba.predictor import Predictor
from mvba.storage.checkpoint import Checkpoint, checkpoint_file, locate, restore, run_record
from mvba.storage.folder import RunFolder
from mvba.storage.run_data import RunRecord
from probing.backbones.weights import Weights, load_strictly

ModelSource = str | Path | nn.Module
"""A run folder, a checkpoint, a shipped model, a name from the table, a class, or a module."""


@dataclass
class OpenedModel:
    """Holds a model that the user named, with the config and the options that go with it."""

    model: Predictor
    config: Config  # as it was trained, or as the user's options describe it
    settings: Settings = field(
        default_factory=dict
    )  # of data and post-processing, to lay over that
    asked: Settings = field(default_factory=dict)  # all that the options and their files set
    checkpoint: Checkpoint = field(default_factory=dict)  # empty, unless it came from one of ours
    file: Path | None = None  # the checkpoint, or the file of weights
    run: RunFolder | None = None  # the run that the checkpoint lies in
    record: RunRecord | None = None  # of the run that saved the checkpoint
    allows_imports: bool = False  # of the classes that the checkpoint names


def open_model(
    source: ModelSource,
    settings: Settings,
    configs: Files = (),
    weights: Path | None = None,
    weights_key: str | None = None,
    allow_imports: bool = False,
) -> OpenedModel:
    """Opens a run, a checkpoint or a class to be scored.

    A class runs only if `source` names it, or if `allow_imports` is set.
    """
    require(weights or not weights_key, "--weights_key needs --weights")
    opened = _open(source, settings, configs, weights, allow_imports)
    opened.allows_imports = allow_imports or not opened.checkpoint
    opened.asked = merged(read_settings(configs), settings)
    if weights is not None:
        weights = locate(weights)
        network = getattr(opened.model, "net", opened.model)
        file = Weights(weights, weights_key)
        load_strictly(network, file.state(network.state_dict()), file)
        for text in file.notes:
            note(text)
        opened.file = weights
    return opened


def _open(
    source: ModelSource,
    settings: Settings,
    configs: Files,
    weights: Path | None,
    allow_imports: bool,
) -> OpenedModel:
    if isinstance(source, nn.Module):
        return _from_module(copy.deepcopy(source) if weights else source, settings, configs)

    if not names_a_class(str(source)):
        require(weights is None, f"--weights: {source} brings its own")
        return _from_checkpoint(source, settings, configs, allow_imports)

    config = resolve(checked({"model.architecture": str(source)}) | settings, configs)
    model = build_predictor(config).eval()
    if weights is None and list(model.parameters()):
        note(f"{source} has no --weights, so it has those that its constructor gives it")
    return OpenedModel(model, config)


def names_a_class(source: str) -> bool:
    """Returns whether `source` is the name of a class.

    A file or folder of that name comes first.
    """
    return bool(table_name(source) or is_class_path(source)) and not locate(source).exists()


def _from_module(module: nn.Module, settings: Settings, configs: Files) -> OpenedModel:
    if isinstance(module, MVBAModule):
        return OpenedModel(
            module.predictor, replace(module.config), _test_settings(settings, configs)
        )
    if isinstance(module, Predictor | SlotModel):
        config, predictor = described(module, {"seed": getattr(module, "seed", 0)})
        return OpenedModel(predictor, config, _test_settings(settings, configs))
    architecture = {"model.architecture.class_path": class_path_of(type(module))}
    config = resolve(settings | architecture, configs)
    return OpenedModel(wrap(module, config), config)


def _from_checkpoint(
    source: str | Path, settings: Settings, configs: Files, allow_imports: bool
) -> OpenedModel:
    test_settings = _test_settings(settings, configs)
    file = checkpoint_file(source)
    model, config, checkpoint = restore(file, allow_imports)
    if checkpoint.get("data"):
        config.data = from_dict(DataOptions, checkpoint["data"])
    return OpenedModel(
        model,
        config,
        test_settings,
        checkpoint=checkpoint,
        file=file,
        run=RunFolder.around(file),
        record=run_record(checkpoint, file),
    )


def _test_settings(settings: Settings, configs: Files) -> Settings:
    """Returns the settings for scoring a trained model, of which only the data and the
    post-processing can change.
    """
    for key in settings:
        is_free = key.startswith(("data.", "postprocess"))
        require(is_free, f"{key} would have no effect: the model brings its own")

    in_files = read_settings(configs)
    if ignored := [key for key in in_files if not key.startswith("data.")]:
        note(f"the model keeps its own settings, so --config does not set {', '.join(ignored[:5])}")
    return {key: value for key, value in in_files.items() if key.startswith("data.")} | settings
