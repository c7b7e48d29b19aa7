"""The checkpoint format: reading it safely, writing it whole, and getting a model from it."""

import hashlib
import io
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

from datamodules.utils.errors import InputError, first_line, require, require_known_version
from datamodules.utils.files import write_file
from mvba.building.build import build_predictor
from mvba.building.stages import FORMS
from mvba.config.architectures import custom_classes
from mvba.config.options import Config, as_dict, config_from
from mvba.console import warn
from mvba.loggers.wandb_artifacts import Address, download, final_alias, parse_address
from mvba.migrate.results import upgrade_checkpoint
from mvba.nn.weights import load_with_other_slots, seeded
from mvba.predictor import Predictor
from mvba.storage.folder import RunFolder
from mvba.storage.run_data import RunRecord, record_of
from probing.backbones.weights import require_fit

CHECKPOINT_VERSION = 3
Checkpoint = dict[str, Any]
SHIPPED_MODELS = {
    f"mvba-{file.stem}": file for file in (Path(__file__).parents[1] / "weights").iterdir()
}


class DamagedCheckpoint(InputError):
    """A checkpoint file cannot be read."""


class Restored(NamedTuple):
    """Holds a trained model with the config and the checkpoint that it came from."""

    model: Predictor
    config: Config
    checkpoint: Checkpoint


def load(path: str | Path, *, allow_imports: bool = False) -> Predictor:
    """Returns a trained model, in eval mode on the CPU.

    Args:
        path: A checkpoint; a run folder or `wandb://ENTITY/PROJECT/RUN`, for its last checkpoint;
            or one of the shipped models "mvba-full", "mvba-photos" and "mvba-photos-fine".
        allow_imports: Import the classes that the checkpoint names, which runs their files.
    """
    return restore(checkpoint_file(path), allow_imports).model


def restore(path: Path, allow_imports: bool) -> Restored:
    """Reads a checkpoint, builds its model and loads its weights."""
    checkpoint = read_checkpoint(path)
    config = stored_config(checkpoint, path, allow_imports)
    model = build_predictor(config, checkpoint.get("home"))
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
    admit(content, source)
    return dict(content)


def admit(content: Any, source: object) -> None:
    """Refuses a checkpoint of an unknown format, and upgrades an older one in place."""
    version = content.get("format_version") if isinstance(content, dict) else None
    require_known_version(version, CHECKPOINT_VERSION, source)
    try:
        upgrade_checkpoint(content)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{source}: its config cannot be used ({error})") from error


def write_checkpoint(path: Path, content: Checkpoint) -> None:
    """Writes a checkpoint whole. It refuses content that could not be read again."""
    buffer = io.BytesIO()  # torch reports a full disk as an obscure RuntimeError
    torch.save(content, buffer)
    buffer.seek(0)
    # Checkpoints are never unpickled, so one with other objects in it could not be read again.
    if objects := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
        raise InputError(
            f"{path}: not saved, since it would hold {', '.join(sorted(objects))}; the state of an "
            "optimiser, a scheduler or a callback must be tensors and plain values"
        )
    write_file(path, buffer.getvalue())


def locate(source: str | Path) -> Path:
    """Returns the path itself, a W&B run's last checkpoint, or a shipped model's file."""
    if address := parse_address(source):
        return download(address).folder / "last.ckpt"
    path = Path(source).expanduser()
    return path if path.exists() else SHIPPED_MODELS.get(str(source), path)


def checkpoint_file(source: str | Path) -> Path:
    """Returns the file itself, a run folder's last checkpoint, or a shipped model's."""
    path = locate(source)
    require(path.exists(), f"{path}: no such run folder or checkpoint")
    if path.is_file():
        return path
    last = path / "checkpoints" / "last.ckpt"
    require(last.exists(), f"{path}: not a run folder with a checkpoint (no checkpoints/last.ckpt)")
    return last


def stored_config(checkpoint: Checkpoint, source: object, allow_imports: bool) -> Config:
    """Returns a checkpoint's config. A user's class in it needs `allow_imports`."""
    try:
        config = config_from(checkpoint["config"])
    except (InputError, KeyError, TypeError) as error:
        raise InputError(f"{source}: its config cannot be used ({error})") from error
    require(
        not checkpoint.get("lacks_arguments"),
        f"{source}: it does not hold the arguments of {config.model.architecture.class_path}; name "
        "that class with its model.architecture.init_args, and give this file as its --weights",
    )
    for class_path in custom_classes(config.model):
        require(
            allow_imports,
            f"{source}: loading it imports {class_path}; if you trust that code, pass "
            "--allow_imports (allow_imports=True in Python)",
        )
    return config


def origin_of(model: Predictor) -> Checkpoint:
    """Returns what a model is made from besides its config and weights,
    as a checkpoint keeps it.
    """
    origin: Checkpoint = {}
    if model.backbone:
        origin["backbone_digest"] = model.backbone.digest
    if specs := list(model.custom_classes.values()):
        origin["code"] = model.code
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
    """Returns the rows of metrics.csv up to this checkpoint. One of a user's Trainer has none."""
    return list(checkpoint.get("callbacks", {}).get("History", {}).get("rows", []))


def packed_record(record: RunRecord) -> Checkpoint:
    """Returns what a checkpoint keeps of its run folder, so that it can resume without it."""
    if record.manifest is None:
        return {"run": record.info}
    compressed = bytearray(zlib.compress(record.manifest))
    return {"run": record.info, "manifest": torch.frombuffer(compressed, dtype=torch.uint8)}


def run_record(checkpoint: Checkpoint, file: Path) -> RunRecord:
    """Returns the run.json and the manifest of the run that saved a checkpoint.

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
    """Returns a hash of a checkpoint's weights."""
    digest = hashlib.sha256()
    for weights in checkpoint["state_dict"].values():
        if isinstance(weights, torch.Tensor):
            digest.update(weights.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def is_saved_at(file: Path, step: int, later: Checkpoint) -> bool:
    """Returns whether `file` is a whole checkpoint of this step, on the way to the `later` one."""
    try:
        checkpoint = read_checkpoint(file)
    except InputError:
        return False
    rows = logged_rows(checkpoint)
    return bool(checkpoint["global_step"] == step and rows == logged_rows(later)[: len(rows)])


def model_weights(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """Returns a checkpoint's weights under the model's own names."""
    state = checkpoint["state_dict"]
    return {key.removeprefix("model."): state[key] for key in state if key.startswith("model.")}


def records_of(model: Predictor, config: Config) -> Checkpoint:
    """Returns what a checkpoint keeps of a model besides its weights."""
    records = {"format_version": CHECKPOINT_VERSION, "config": as_dict(config)}
    if model.training_images is not None:
        records["training_images"] = torch.from_numpy(model.training_images)
    return records | {"masks_from": model.masks_from} | origin_of(model)


def load_records(model: Predictor, checkpoint: Checkpoint, config: Config) -> None:
    """Gives a model the checkpoint's training images, and its choice of masks if that is open."""
    load_training_images(model, checkpoint)
    if config.model.masks == "auto":
        model.take_masks_from(checkpoint.get("masks_from", model.masks_from))


def load_training_images(model: Predictor, checkpoint: Checkpoint) -> None:
    """Adds those that the checkpoint's weights were trained on to the model's."""
    if "training_images" in checkpoint:
        model.add_training_images(checkpoint["training_images"].cpu().numpy())


def load_weights(model: Predictor, checkpoint: Checkpoint, source: object) -> None:
    """Loads a checkpoint's weights and records into a model. It raises unless they fit."""
    load_records(model, checkpoint, config_from(checkpoint["config"]))
    weights = model_weights(checkpoint)
    require_fit(source, model.state_dict(), weights)
    model.load_state_dict(weights)


class FirstWeights(NamedTuple):
    """What `trainer.init_from` gave a model."""

    lacking: list[str]  # the parts that the source did not have
    origin: dict[str, Any]  # which checkpoint it was, for run.json and W&B


def seed_weights(model: Predictor, source: str) -> FirstWeights:
    """Copies the weights that another run shares with `model`."""
    option = f"trainer.init_from: {source}"
    address = parse_address(source)
    if address:
        folder, address = download(address)
    checkpoint = read_checkpoint(folder / "last.ckpt" if address else checkpoint_file(source))
    their_model = stored_config(checkpoint, option, allow_imports=True).model
    # Between a user's class and ours, the names of weights can match only by chance.
    theirs = {FORMS[x].attribute for x, stage in their_model.stages().items() if stage.is_custom}
    unlike = theirs ^ (model.custom_classes.keys() - {"net"})
    weights = model_weights(checkpoint)
    weights = {key: x for key, x in weights.items() if key.partition(".")[0] not in unlike}
    require(weights.keys() & model.state_dict().keys(), f"{option}: it shares no weights with this")
    _require_same_shapes(model, their_model.slots, weights, option)
    untrained = load_with_other_slots(model, weights)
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


def seed_weights_as_recorded(model: Predictor, checkpoint: Checkpoint) -> bool:
    """Gives a model the weights that this checkpoint's run started from, if they still exist."""
    source = checkpoint["config"]["trainer"]["init_from"]
    recorded = checkpoint.get("run", {}).get("started_from", {})
    try:
        origin = seed_weights(model, source).origin
    except InputError:
        return False
    return source in SHIPPED_MODELS or origin["weights"] == recorded.get("weights")


def _require_same_shapes(
    model: Predictor, their_slots: int | None, weights: dict[str, torch.Tensor], option: str
) -> None:
    """Raises unless the weights would fit the model if it had their number of slots."""
    like_theirs = model.model
    if model.takes_slots and their_slots not in (None, model.slot_count):
        with seeded(0, "trial"):
            like_theirs = model.rebuilt(slots=their_slots)
    for key, expected in like_theirs.state_dict().items():
        if key in weights and isinstance(expected, torch.Tensor):
            require(
                weights[key].shape == expected.shape,
                f"{option}: its weights do not fit the model ({key} has shape "
                f"{tuple(weights[key].shape)}, not {tuple(expected.shape)})",
            )


def _final_artifact(checkpoint: Checkpoint) -> Address | None:
    """Returns where W&B has this checkpoint,
    if a run that uploads its checkpoints ended with it.
    """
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
    """Returns the `loops` entry that Lightning writes at the end of this step's last batch.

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
