"""What `evaluate --video` changes: the data is read as clips, whatever the model was trained on."""

from dataclasses import replace

from datamodules.utils.errors import require
from mvba.config.resolving import resolve
from mvba.dotted import Settings
from mvba.evaluation.scored_data import scored_data
from mvba.evaluation.sources import OpenedModel

_SYNTHETIC_CLIPS = 100


def as_clips(opened: OpenedModel) -> Settings:
    """Returns the `data` keys to lay over the model's own."""
    options = resolve(opened.settings, start=opened.config).data
    settings: Settings = {}
    if options.frames == 1:
        settings |= {"data.frames": 2, "data.batch_size": 2 * options.batch_size}

    if options.is_synthetic:
        if options.frames == 1 and "data.test_scenes" not in opened.asked:
            settings["data.test_scenes"] = _SYNTHETIC_CLIPS
        return settings

    if "data.fit" not in opened.asked:  # so that no part of a frame is left out
        settings["data.fit"] = "stretch"
    if options.root is None:
        return settings

    stored, is_own = scored_data(opened, replace(options, frames=1))
    assert stored is not None
    require(stored.has_masks, f"{options.root}: video scores need masks")
    was_trained = "global_step" in opened.checkpoint
    was_trained_on_it = was_trained and (is_own or options.root == opened.config.data.root)
    if not (was_trained_on_it or stored.found.has_named_splits):
        settings["data.test"] = ["*"]
    return settings
