"""The checkpoint format: reading it safely, writing it whole, and getting a model from it."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from datamodules.support.errors import InputError, first_line, require, require_known_version
from datamodules.support.files import write_file
from mvba.config.options import Config, config_from
from mvba.console import warn
from mvba.model.frozen import FrozenBackbone
from mvba.model.network import MVBA
from mvba.model.stages import place_of
from mvba.model.weights import load_with_other_slots

CHECKPOINT_VERSION = 1
Checkpoint = dict[str, Any]
_SHIPPED = {
    f"mvba-{n}": Path(__file__).parent / "weights" / f"{n}.ckpt" for n in ("full", "photos")
}


class DamagedCheckpoint(InputError):
    pass


def read_checkpoint(path: Path) -> Checkpoint:
    """Tensors and plain values only: no code in the file is ever run."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch.load does not look at checksums, and would return flipped bits as weights.
            if archive.testzip() is not None:
                raise ValueError("a checksum does not match")
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{path}: cannot read it ({first_line(error)})") from error
    except Exception as error:  # damage shows as many kinds of error
        raise DamagedCheckpoint(
            f"{path}: damaged, or not a checkpoint ({first_line(error)})"
        ) from error
    version = content.get("format_version") if isinstance(content, dict) else None
    require_known_version(version, CHECKPOINT_VERSION, path)
    return dict(content)


def write_checkpoint(path: Path, content: Checkpoint) -> None:
    buffer = io.BytesIO()  # torch reports a full disk as an obscure RuntimeError
    torch.save(content, buffer)
    write_file(path, buffer.getvalue())


def locate(source: str | Path) -> Path:
    """The path itself; or, where nothing has that name, the shipped model that does."""
    path = Path(source).expanduser()
    return path if path.exists() else _SHIPPED.get(str(source), path)


def checkpoint_file(source: str | Path) -> Path:
    """The file itself, a run folder's last checkpoint, or a shipped model's."""
    path = locate(source)
    require(path.exists(), f"{path}: no such run folder or checkpoint")
    if path.is_file():
        return path
    last = path / "checkpoints" / "last.ckpt"
    require(last.exists(), f"{path}: not a run folder with a checkpoint (no checkpoints/last.ckpt)")
    return last


def model_weights(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    state = checkpoint["state_dict"]
    return {key.removeprefix("model."): state[key] for key in state if key.startswith("model.")}


def build_model(config: Config, home: str | None = None) -> MVBA:
    name, side = config.model.backbone, config.data.image_size
    backbone = FrozenBackbone(name, side) if name else None
    return MVBA(config.model, config.experimental, side, config.seed, backbone, home)


def origin_of(model: MVBA) -> Checkpoint:
    """What a model is made from besides its config and weights, as a checkpoint keeps it."""
    origin: Checkpoint = {"backbone_digest": model.backbone.digest} if model.backbone else {}
    if own := model.own_makers():
        origin["code"] = {maker.title: maker.digest for maker in own.values()}
        origin["home"] = next(iter(own.values())).home or str(Path.cwd())
    return origin


def check_origin(now: Checkpoint, checkpoint: Checkpoint, quiet: bool = False) -> None:
    """Refuses another backbone. Warns of each class of the user's whose file has changed."""
    digest = checkpoint.get("backbone_digest")
    require(
        digest in (None, now.get("backbone_digest", digest)),
        f"model.backbone: {checkpoint.get('config', {}).get('model', {}).get('backbone')} no "
        "longer has the weights that this model was trained on",
    )
    before = checkpoint.get("code", {})
    changed = [name for name, code in now.get("code", {}).items() if before.get(name, code) != code]
    for name in changed * (not quiet):
        warn(f"{name}: its file has changed since step {checkpoint['global_step']} was saved")


def stored_config(checkpoint: Checkpoint, source: object, allow_imports: bool) -> Config:
    try:
        config = config_from(checkpoint["config"])
    except (InputError, KeyError, TypeError) as error:
        raise InputError(f"{source}: its config cannot be used ({error})") from error
    for stage in config.model.own_stages().values():
        require(
            allow_imports,
            f"{source}: loading it imports {stage.class_path}; if you trust that code, pass "
            "--allow_imports (allow_imports=True in Python)",
        )
    return config


def restore(path: Path, allow_imports: bool) -> tuple[MVBA, Config, Checkpoint]:
    checkpoint = read_checkpoint(path)
    config = stored_config(checkpoint, path, allow_imports)
    model = build_model(config, checkpoint.get("home"))
    check_origin(origin_of(model), checkpoint)
    load_weights(model, checkpoint, path)
    return model.eval(), config, checkpoint


def load_choices(model: MVBA, checkpoint: Checkpoint) -> None:
    if model.options.masks == "auto":
        model.masks_from = checkpoint.get("masks_from", model.masks_from)


def load_weights(model: MVBA, checkpoint: Checkpoint, source: object) -> None:
    load_choices(model, checkpoint)
    try:
        model.load_state_dict(model_weights(checkpoint))
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:200]
        raise InputError(f"{source}: its weights do not fit the model ({detail})") from error


def seed_weights(model: MVBA, source: str) -> list[str]:
    """Copy the stages that another run shares with `model`. Returns what that run lacked."""
    checkpoint, where = read_checkpoint(checkpoint_file(source)), f"trainer.init_from: {source}"
    theirs = stored_config(checkpoint, where, allow_imports=True).model.own_stages()
    # Between a user's class and ours, names of weights can only match by chance.
    unlike = tuple(f"{place_of(name)}." for name in theirs.keys() ^ model.own_makers().keys())
    other = {key: x for key, x in model_weights(checkpoint).items() if not key.startswith(unlike)}
    grown = load_with_other_slots(model, other, model.options.slots, where, "slot_attention.")
    lacking = {key.partition(".")[0] for key in model.state_dict() if key not in other}
    return [*sorted(lacking), *(f"the added slots' {key}" for key in grown)]


def load(path: str | Path, *, allow_imports: bool = False) -> MVBA:
    """The model of a run folder (its `last.ckpt`) or a checkpoint, in eval mode on the CPU.
    "mvba-full" and "mvba-photos" are the trained models that come with the package.

    A model with a stage of your own loads only with `allow_imports=True`, since that runs the
    file which the checkpoint names.
    """
    return restore(checkpoint_file(path), allow_imports)[0]
