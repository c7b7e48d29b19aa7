"""Opens the data that a model is scored on, without what that model was trained on."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from PIL import Image

from datamodules.options import OF_FILES, DataOptions
from datamodules.readers.opening import is_manifest, list_layout, open_stored, source_at
from datamodules.readers.signatures import Signatures, joined, signature_of
from datamodules.readers.stored import StoredData
from datamodules.scenes import SceneDataModule
from datamodules.utils.errors import InputError, require
from mvba.config.options import DATASET
from mvba.console import warn
from mvba.evaluation.sources import OpenedModel
from mvba.storage.run_data import KeptData, kept_data

_OF_THE_RECORDS = (*(name for name in OF_FILES if name != "unlabelled"), "val_scenes")


def scored_data(opened: OpenedModel, options: DataOptions) -> KeptData:
    """Returns the data to score: a run's own records, unless the options ask for others.

    The result also says whether it is the data that the model's run began with.
    """
    run = opened.record
    trained = opened.config.data
    _require_trusted(opened, options)
    lists_alike = all(getattr(options, name) == getattr(trained, name) for name in _OF_THE_RECORDS)
    is_root_asked = "data.root" in opened.settings and options.root is not None
    is_manifest_asked = is_root_asked and is_manifest(Path(str(options.root)))
    if run and lists_alike and not is_manifest_asked:
        kept = kept_data(run, options)
        if options.is_synthetic or (kept.stored and not is_root_asked):
            return kept
        if kept.stored and kept.is_unchanged and not _has_further_images(kept.stored):
            return kept

    if options.is_synthetic:
        return KeptData(None, False)
    stored = open_stored(options)
    is_runs_own = is_manifest_asked and run and run.info["data_fingerprint"] == stored.fingerprint()
    return KeptData(stored, bool(is_runs_own))


def _require_trusted(opened: OpenedModel, options: DataOptions) -> None:
    """Raises if a checkpoint alone would make us import a Dataset, since it may come from someone
    else.
    """
    class_path = options.dataset.class_path
    require(
        class_path is None or opened.allows_imports or DATASET in opened.asked,
        f"{opened.file}: its data needs {class_path} to be imported; if you trust that code, pass "
        "--allow_imports (allow_imports=True in Python)",
    )


def _has_further_images(kept: StoredData) -> bool:
    """Returns whether the root holds more than a run's records, and so is another data set."""
    with suppress(InputError):
        source = source_at(Path(str(kept.options.root)), kept.options, is_draft=True)
        listed = {record.image for record in list_layout(source)[2]}
        return bool(listed - {record.image for record in kept.records})
    return False


def leave_out_training_images(
    opened: OpenedModel, data: SceneDataModule, is_own: bool, also: Collection[str] = ()
) -> None:
    """Takes the model's training images out of the test split, and the images named `also`.

    `is_own` says that this is the data that the model's run began with.
    """
    if not (data.stored and data.leak_finder and len(data.scenes("test"))):
        return

    known = opened.model.training_images
    sources = []
    if is_own and known is not None:
        data.leak_finder.recall(known)
    elif not is_own and opened.checkpoint.get("data"):
        opened.model.add_training_images(_synthetic_training_images(opened, data.stored))
        sources = _training_data(opened, is_needed=known is None)
    data.leave_out_leaks(opened.model.training_images, sources, also)


def _synthetic_training_images(opened: OpenedModel, scored: StoredData) -> Signatures | None:
    """Generates them again, if the test images are of their size."""
    trained = opened.config.data
    if not (trained.is_synthetic and trained.train_scenes):
        return None
    if scored.splits["test"].item(0).image.size != (trained.image_size,) * 2:
        return None
    scenes = SceneDataModule(trained).scenes("train")
    return joined(signature_of(Image.fromarray(scenes[i].image)) for i in range(len(scenes)))


def _training_data(opened: OpenedModel, is_needed: bool) -> list[StoredData]:
    """Returns the files that the model was trained on, if they can still be read."""
    trained = opened.config.data
    if trained.root is None:  # a Dataset is never imported for this
        return []
    try:
        kept = kept_data(opened.record, trained).stored if opened.record else None
        source = SceneDataModule(trained, stored=kept)
        source.training_images()
    except InputError as error:
        if is_needed:
            warn(f"copies of the model's training images cannot be looked for ({error})")
        return []
    return [source.stored] if source.stored else []
