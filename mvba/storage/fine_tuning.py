"""What a run takes from the source of `trainer.init_from`, besides its weights."""

from collections.abc import Sequence

from mvba.config.files import Files, read_settings
from mvba.config.imports import require_trusted
from mvba.config.options import ARCHITECTURE, Config, merged, settings_of
from mvba.config.resolving import resolve
from mvba.dotted import Settings

_INHERITED = ("model.", "data.image_size")


def resolve_new_run(given: Settings, files: Files, allow_imports: bool = False) -> Config:
    """Resolves a config whose defaults are the model and image size of `trainer.init_from`."""
    asked = [read_settings(files), given]
    inherited = inherited_settings(asked)
    config = resolve(given, files, kept=inherited)
    if inherited and not allow_imports:
        require_trusted(config, f"trainer.init_from: {config.trainer.init_from}", asked)
    return config


def inherited_settings(layers: Sequence[Settings]) -> Settings:
    """Returns the settings that the source brings, for these layers to override.

    If the layers name another architecture, the source brings only its image size.
    """
    asked = merged(*layers)
    source = asked.get("trainer.init_from")
    if not source:
        return {}
    from mvba.storage import checkpoint as checkpoints  # torch is slow to import

    checkpoint = checkpoints.read_checkpoint(checkpoints.checkpoint_file(source))
    theirs = model_settings(checkpoints.stored_config(checkpoint, source, allow_imports=True))
    if asked.get(ARCHITECTURE, theirs[ARCHITECTURE]) != theirs[ARCHITECTURE]:
        return {"data.image_size": theirs["data.image_size"]}
    return theirs


def model_settings(config: Config) -> Settings:
    """Returns the keys that a fine-tuned run inherits."""
    return {key: value for key, value in settings_of(config).items() if key.startswith(_INHERITED)}
