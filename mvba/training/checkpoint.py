"""The checkpoint format: reading it safely, writing it whole, and getting a model from it."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from datamodules.errors import InputError, first_line, require, require_known_version
from datamodules.files import write_file
from mvba.config import Config, from_dict
from mvba.model.network import MVBA
from mvba.model.options import STAGES

CHECKPOINT_VERSION = 1
Checkpoint = dict[str, Any]
_SHIPPED = {"mvba-full": Path(__file__).parents[1] / "weights" / "full.ckpt"}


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
    return {key.removeprefix("model."): value for key, value in checkpoint["state_dict"].items()}


def build_model(config: Config, backbone_digest: str | None = None) -> MVBA:
    backbone = None
    if config.model.backbone:
        from mvba.training.features import FrozenBackbone  # slow to import, and rarely needed

        backbone = FrozenBackbone(config.model.backbone, config.data.image_size, backbone_digest)
    return MVBA(config.model, config.experimental, config.data.image_size, config.seed, backbone)


def restore(path: Path, allow_imports: bool) -> tuple[MVBA, Config, Checkpoint]:
    checkpoint = read_checkpoint(path)
    try:
        config = from_dict(Config, checkpoint["config"])
    except (InputError, KeyError, TypeError) as error:
        raise InputError(f"{path}: its config cannot be used ({error})") from error
    for name in STAGES:
        if (class_path := getattr(config.model, name).class_path) and not allow_imports:
            raise InputError(
                f"{path}: loading it imports {class_path}; if you trust that code, pass "
                "--allow_imports (allow_imports=True in Python)"
            )
    model = build_model(config, checkpoint.get("backbone_digest"))
    load_weights(model, checkpoint, path)
    return model.eval(), config, checkpoint


def load_weights(model: MVBA, checkpoint: Checkpoint, source: object) -> None:
    try:
        model.load_state_dict(model_weights(checkpoint))
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:200]
        raise InputError(f"{source}: its weights do not fit the model ({detail})") from error


def seed_weights(model: MVBA, source: str) -> list[str]:
    """Copy the stages that another run shares with `model`. Returns those that it lacked."""
    own, other = model.state_dict(), model_weights(read_checkpoint(checkpoint_file(source)))
    shared = {key: other[key] for key in own if key in other}
    load_weights(model, {"state_dict": own | shared}, f"trainer.init_from: {source}")
    return sorted({key.partition(".")[0] for key in own if key not in shared})


def load(path: str | Path, *, allow_imports: bool = False) -> MVBA:
    """The model of a run folder (its `last.ckpt`) or a checkpoint, in eval mode on the CPU.
    "mvba-full" is the trained model that comes with the package.

    A model with a stage of your own loads only with `allow_imports=True`, since that runs the
    file which the checkpoint names.
    """
    return restore(checkpoint_file(path), allow_imports)[0]
