"""The checkpoint format: reading it safely, writing it whole, and getting a model from it."""

import hashlib
import io
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

from datamodules.readers.signatures import joined
from datamodules.utils.errors import InputError, first_line, require, require_known_version
from datamodules.utils.files import write_file
from mvba.config.options import Config, config_from
from mvba.loggers.wandb_artifacts import Address, download, final_alias, parse_address
from mvba.migrate.results import upgrade_checkpoint
from mvba.models.base import SlotModel
from mvba.models.build import build_model, custom_attributes, custom_classes
from mvba.nn.weights import load_with_other_slots
from mvba.report.console import warn
from mvba.training.folder import RunFolder
from mvba.training.run_data import RunRecord, record_of
from probing.backbones.weights import require_fit

CHECKPOINT_VERSION = 3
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
    """Returns a trained model, in eval mode on the CPU.

    Args:
        path: A checkpoint; a run folder or `wandb://ENTITY/PROJECT/RUN`, for its last checkpoint;
            or one of the shipped models "mvba-full", "mvba-photos" and "mvba-photos-fine".
        allow_imports: Import the classes that the checkpoint names, which runs their files.
    """
    return restore(checkpoint_file(path), allow_imports).model


def restore(path: Path, allow_imports: bool) -> Restored:
    checkpoint = read_checkpoint(path)
    config = stored_config(checkpoint, path, allow_imports)
    model = build_model(config, checkpoint.get("home"))
    check_origin(origin_of(model), checkpoint)
    load_weights(model, checkpoint, path)
    return Restored(model.eval(), config, checkpoint)


def read_checkpoint(path: Path, name: str | None = None) -> Checkpoint:
    """Reads tensors and plain values only. No code in the file is ever run.

    `name` takes the place of the path in messages.
    """
    source = name or path
    try:
        with zipfile.ZipFile(path) as archive:
            # torch.load does not look at checksums, and would return flipped bits as weights.
            if archive.testzip() is not None:
                raise ValueError("a checksum does not match")
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{source}: cannot read it ({first_line(error)})") from error
    except Exception as error:  # damage shows as many kinds of error
        problem = f"damaged, or not a checkpoint ({first_line(error)})"
        raise DamagedCheckpoint(f"{source}: {problem}") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    require_known_version(version, CHECKPOINT_VERSION, source)
    upgrade_checkpoint(content)
    return dict(content)


def write_checkpoint(path: Path, content: Checkpoint) -> None:
    buffer = io.BytesIO()  # torch reports a full disk as an obscure RuntimeError
    torch.save(content, buffer)
    write_file(path, buffer.getvalue())


def locate(source: str | Path) -> Path:
    """Returns the path itself, a W&B run's last checkpoint, or a shipped model's file."""
    if address := parse_address(source):
        return download(address).folder / "last.ckpt"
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


def logged_rows(checkpoint: Checkpoint) -> list[dict[str, float]]:
    """The rows of metrics.csv up to this checkpoint. One of a user's Trainer has none."""
    return list(checkpoint.get("callbacks", {}).get("History", {}).get("rows", []))


def packed_record(record: RunRecord) -> Checkpoint:
    """What a checkpoint keeps of its run folder, so that it can resume without it."""
    if record.manifest is None:
        return {"run": record.info}
    compressed = bytearray(zlib.compress(record.manifest))
    return {"run": record.info, "manifest": torch.frombuffer(compressed, dtype=torch.uint8)}


def run_record(checkpoint: Checkpoint, file: Path) -> RunRecord:
    """The run.json and the manifest of the run that saved a checkpoint.

    They come from the run folder around the file, which is more up to date, or else from the file.
    """
    info = dict(checkpoint.get("run", {}))
    owner = RunFolder.around(file)
    if owner:
        of_owner = record_of(owner)
        fingerprint = of_owner.info["data_fingerprint"]
        if info.get("data_fingerprint", fingerprint) == fingerprint:
            return of_owner
    info.setdefault("data_fingerprint", None)
    packed = checkpoint.get("manifest")
    return RunRecord(info, None if packed is None else zlib.decompress(packed.numpy().tobytes()))


def weights_digest(checkpoint: Checkpoint) -> str:
    digest = hashlib.sha256()
    for weights in checkpoint["state_dict"].values():
        if isinstance(weights, torch.Tensor):
            digest.update(weights.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def is_saved_at(file: Path, step: int, later: Checkpoint) -> bool:
    """Whether `file` is a whole checkpoint of this step, on the way to the `later` one."""
    try:
        checkpoint = read_checkpoint(file)
    except InputError:
        return False
    rows = logged_rows(checkpoint)
    return bool(checkpoint["global_step"] == step and rows == logged_rows(later)[: len(rows)])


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


class FirstWeights(NamedTuple):
    """What `trainer.init_from` gave a model."""

    lacking: list[str]  # the parts that the source did not have
    origin: dict[str, Any]  # which checkpoint it was, for run.json and W&B


def seed_weights(model: SlotModel, source: str) -> FirstWeights:
    """Copies the weights that another run shares with `model`."""
    option = f"trainer.init_from: {source}"
    address = parse_address(source)
    if address:
        folder, address = download(address)
    checkpoint = read_checkpoint(folder / "last.ckpt" if address else checkpoint_file(source))
    their_model = stored_config(checkpoint, option, allow_imports=True).model
    # Between a user's class and ours, the names of weights can match only by chance.
    unlike = custom_attributes(their_model) ^ (model.custom_components.keys() - {"net"})
    weights = model_weights(checkpoint)
    weights = {key: x for key, x in weights.items() if key.partition(".")[0] not in unlike}
    require(weights.keys() & model.state_dict().keys(), f"{option}: it shares no weights with this")
    untrained = load_with_other_slots(model, weights, model.slot_count, model.slot_layers, option)
    load_training_images(model, checkpoint)
    lacking = {key.partition(".")[0] for key in model.state_dict() if key not in weights}
    address = address or _final_artifact(checkpoint)
    origin = {
        "source": source,
        "step": checkpoint["global_step"],
        "weights": weights_digest(checkpoint),
        "artifact": address and str(address),
    }
    return FirstWeights([*sorted(lacking), *(f"the added slots' {x}" for x in untrained)], origin)


def _final_artifact(checkpoint: Checkpoint) -> Address | None:
    """Where W&B has this checkpoint, if a run that uploads its checkpoints ended with it."""
    run = checkpoint.get("run", {})
    home = run.get("wandb_home", {})
    step = checkpoint["global_step"]
    is_final = step == checkpoint["config"]["trainer"]["max_steps"] or checkpoint.get(
        "stopped_early"
    )
    if not (is_final and "entity" in home and checkpoint["config"]["wandb"]["artifacts"]):
        return None
    return Address(home["entity"], home["project"], run["wandb_id"], final_alias(step))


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
