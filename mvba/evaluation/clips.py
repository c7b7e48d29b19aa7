"""What `evaluate --video` changes: the data is read as clips, whatever the model was trained on."""

from dataclasses import replace

from datamodules.scenes import SceneDataModule
from datamodules.utils.errors import require
from mvba.config.options import Settings
from mvba.config.resolving import resolve
from mvba.evaluation.sources import OpenedModel

_DRAWN_CLIPS = 100


def as_clips(opened: OpenedModel) -> Settings:
    """Returns the `data` keys to lay over the model's own."""
    options = resolve(opened.settings, start=opened.config).data
    settings: Settings = {}
    if options.frames == 1:
        settings |= {"data.frames": 2, "data.batch_size": 2 * options.batch_size}

    if options.root is None:
        if options.frames == 1 and "data.test_scenes" not in opened.asked:
            settings["data.test_scenes"] = _DRAWN_CLIPS
        return settings

    if "data.fit" not in opened.asked:  # so that no part of a frame is left out
        settings["data.fit"] = "stretch"

    stored = SceneDataModule(replace(options, frames=1)).stored
    assert stored is not None
    require(stored.reader.has_masks, f"{options.root}: video scores need masks")
    was_trained = "global_step" in opened.checkpoint
    may_have_seen_it = was_trained and (
        options.root == opened.config.data.root or bool(opened.run and opened.run.holds(stored))
    )
    if not (may_have_seen_it or stored.found.has_named_splits):
        settings["data.test"] = ["*"]
    return settings
