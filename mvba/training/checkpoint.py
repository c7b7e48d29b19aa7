"""The checkpoint format: reading it safely, writing it whole, and getting a model from it."""

import io
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from datamodules.readers.signatures import joined
from datamodules.utils.errors import InputError, first_line, require, require_known_version
from datamodules.utils.files import write_file
from mvba.config.options import Config, config_from
from mvba.migrate.results import upgrade_checkpoint
from mvba.models.base import SlotModel
from mvba.models.build import build_model, custom_attributes, custom_classes
from mvba.nn.weights import load_with_other_slots
from mvba.report.console import warn
from probing.backbones.weights import require_fit

CHECKPOINT_VERSION = 2
Checkpoint = dict[str, Any]
SHIPPED_MODELS = {
    f"mvba-{file.stem}": file for file in (Path(__file__).parents[1] / "weights").iterdir()
}


class DamagedCheckpoint(InputError):
    pass


class Restored(NamedTuple):
    model: SlotModel
    config: Config
    checkpoint: Checkpoint


def load(path: str | Path, *, allow_imports: bool = False) -> SlotModel:
    """Returns the model of a run folder or a checkpoint, in eval mode on the CPU.

    A run folder gives its `last.ckpt`. "mvba-full", "mvba-photos" and "mvba-photos-fine" are
    trained models that come with the package. A model with a class of your own loads only with
    `allow_imports=True`, since that runs the file which the checkpoint names.
    """
    return restore(checkpoint_file(path), allow_imports).model


def restore(path: Path, allow_imports: bool) -> Restored:
    checkpoint = read_checkpoint(path)
    config = stored_config(checkpoint, path, allow_imports)
    model = build_model(config, checkpoint.get("home"))
    check_origin(origin_of(model), checkpoint)
    load_weights(model, checkpoint, path)
    return Restored(model.eval(), config, checkpoint)


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads tensors and plain values only. No code in the file is ever run."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch.load does not look at checksums, and would return flipped bits as weights.
            if archive.testzip() is not None:
                raise ValueError("a checksum does not match")
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{path}: cannot read it ({first_line(error)})") from error
    except Exception as error:  # damage shows as many kinds of error
        problem = f"damaged, or not a checkpoint ({first_line(error)})"
        raise DamagedCheckpoint(f"{path}: {problem}") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    require_known_version(version, CHECKPOINT_VERSION, path)
    upgrade_checkpoint(content)
    return dict(content)


def write_checkpoint(path: Path, content: Checkpoint) -> None:
    buffer = io.BytesIO()  # torch reports a full disk as an obscure RuntimeError
    torch.save(content, buffer)
    write_file(path, buffer.getvalue())


def locate(source: str | Path) -> Path:
    """The path itself. If nothing has that name, it is the shipped model that does."""
    path = Path(source).expanduser()
    return path if path.exists() else SHIPPED_MODELS.get(str(source), path)


def checkpoint_file(source: str | Path) -> Path:
    """The file itself, a run folder's last checkpoint, or a shipped model's."""
    path = locate(source)
    require(path.exists(), f"{path}: no such run folder or checkpoint")
    if path.is_file():
        return path
    last = path / "checkpoints" / "last.ckpt"
    require(last.exists(), f"{path}: not a run folder with a checkpoint (no checkpoints/last.ckpt)")
    return last


def stored_config(checkpoint: Checkpoint, source: object, allow_imports: bool) -> Config:
    try:
        config = config_from(checkpoint["config"])
    except (InputError, KeyError, TypeError) as error:
        raise InputError(f"{source}: its config cannot be used ({error})") from error
    for class_path in custom_classes(config.model):
        require(
            allow_imports,
            f"{source}: loading it imports {class_path}; if you trust that code, pass "
            "--allow_imports (allow_imports=True in Python)",
        )
    return config


def origin_of(model: SlotModel) -> Checkpoint:
    """What a model is made from besides its config and weights, as a checkpoint keeps it."""
    origin: Checkpoint = {}
    if model.backbone:
        origin["backbone_digest"] = model.backbone.digest
    if specs := list(model.custom_components.values()):
        origin["code"] = {spec.title: spec.digest for spec in specs}
        origin["home"] = specs[0].home or str(Path.cwd())
    return origin


def check_origin(now: Checkpoint, checkpoint: Checkpoint, quiet: bool = False) -> None:
    """Refuses another backbone, and warns of each class of the user's whose file has changed."""
    digest = checkpoint.get("backbone_digest")
    if digest is not None and now.get("backbone_digest", digest) != digest:
        name = checkpoint["config"]["model"]["backbone"] or "the default backbone"
        raise InputError(
            f"model.backbone: {name} no longer has the weights that this model was trained on"
        )
    saved_code = checkpoint.get("code", {})
    for title, code in now.get("code", {}).items():
        if saved_code.get(title, code) != code and not quiet:
            warn(f"{title}: its file has changed since step {checkpoint['global_step']} was saved")


def model_weights(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    state = checkpoint["state_dict"]
    return {key.removeprefix("model."): state[key] for key in state if key.startswith("model.")}


def load_mask_choice(model: SlotModel, checkpoint: Checkpoint) -> None:
    if model.chooses_masks:
        model.masks_from = checkpoint.get("masks_from", model.masks_from)


def load_training_images(model: SlotModel, checkpoint: Checkpoint) -> None:
    """Adds those that the checkpoint's weights were trained on to the model's."""
    if "training_images" in checkpoint:
        theirs = checkpoint["training_images"].cpu().numpy()
        model.training_images = joined([model.training_images, theirs])


def load_weights(model: SlotModel, checkpoint: Checkpoint, source: object) -> None:
    load_mask_choice(model, checkpoint)
    load_training_images(model, checkpoint)
    weights = model_weights(checkpoint)
    require_fit(source, model.state_dict(), weights)
    model.load_state_dict(weights)


def seed_weights(model: SlotModel, source: str) -> list[str]:
    """Copies the weights that another run shares with `model`. Returns what that run lacked."""
    option = f"trainer.init_from: {source}"
    checkpoint = read_checkpoint(checkpoint_file(source))
    their_model = stored_config(checkpoint, option, allow_imports=True).model
    # Between a user's class and ours, the names of weights can match only by chance.
    unlike = custom_attributes(their_model) ^ (model.custom_components.keys() - {"net"})
    weights = model_weights(checkpoint)
    weights = {key: x for key, x in weights.items() if key.partition(".")[0] not in unlike}
    require(weights.keys() & model.state_dict().keys(), f"{option}: it shares no weights with this")
    untrained = load_with_other_slots(model, weights, model.slot_count, model.slot_layers, option)
    load_training_images(model, checkpoint)
    lacking = {key.partition(".")[0] for key in model.state_dict() if key not in weights}
    return [*sorted(lacking), *(f"the added slots' {key}" for key in untrained)]


def loop_progress(step: int, accumulate: int) -> Checkpoint:
    """The `loops` entry that Lightning writes at the end of this step's last batch.

    A run folder's checkpoints hold only the step. Lightning's own entry counts batches, which would
    tie a checkpoint to one value of `accumulate`.
    """

    def tracker(**counts: int) -> Checkpoint:
        return {"total": counts, "current": dict(counts)}

    count = step * accumulate
    batches = tracker(ready=count, started=count, processed=count, completed=count - 1)
    optimizer = {"step": tracker(ready=step, completed=step), "zero_grad": tracker()}
    fit_loop = {
        "epoch_loop.batch_progress": {**batches, "is_last_batch": False},
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": optimizer},
        "epoch_loop.state_dict": {"_batches_that_stepped": step - 1},
    }
    return {"fit_loop": fit_loop}
