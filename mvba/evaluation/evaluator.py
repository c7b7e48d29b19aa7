"""Scores any model, on its own test set or on other data."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, replace
from io import StringIO
from pathlib import Path
from typing import Any

import pandas as pd
from lightning import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from datamodules.sample import Split
from datamodules.scenes import SceneDataModule
from datamodules.utils.errors import InputError, require
from datamodules.utils.files import read_json
from datamodules.utils.random_streams import stable_hash
from datamodules.utils.tables import write_table
from mvba.config.effects import experiment_changes
from mvba.config.files import Files
from mvba.config.options import Config
from mvba.config.reading import checked
from mvba.config.resolving import resolve
from mvba.config.shifts import shifted
from mvba.console import say
from mvba.dotted import Settings
from mvba.evaluation.baselines import BaselineScorer, scenes_hash
from mvba.evaluation.clips import as_clips
from mvba.evaluation.label_maps import Predictions, evaluation_of_predictions, open_predictions
from mvba.evaluation.scored_data import leave_out_training_images, scored_data
from mvba.evaluation.scoring import Evaluation
from mvba.evaluation.shifts import COLUMNS, drop_rows
from mvba.evaluation.sources import ModelSource, OpenedModel, open_model
from mvba.models.baselines import Baseline
from mvba.module import MVBAModule
from mvba.module_arguments import Built
from mvba.out_folder import EVALUATION
from mvba.postprocess.options import PostprocessOptions
from mvba.predictor import Predictor
from mvba.runtime.hardware import tuned_process
from mvba.storage.checkpoint import origin_of
from mvba.storage.code import edited_code
from mvba.storage.folder import RunFolder, locked, read_evaluation_meta, unused_path
from probing.device import evaluating, pick_device


def evaluate(
    model: ModelSource | None = None,
    settings: Mapping[str, Any] | None = None,
    config: Files = (),
    out: str | Path | None = None,
    *,
    weights: str | Path | None = None,
    shifts: Sequence[str] | str = (),
    device: str = "auto",
    allow_imports: bool = False,
    video: bool = False,
    predictions: str | Path | None = None,
    split: Split = "test",
) -> Path:
    """Scores a model beside the baselines, as `mvba evaluate` does. Bad input raises `InputError`.

        mvba.evaluate(net, {"data.test_scenes": 200}, config="textured", out="runs/mine")

    Args:
        model: An nn.Module, whatever `mvba.load` takes, a baseline's name, or a class as
            "mine.py:Net". A module is left as it was.
        settings: Config keys, such as those of the data.
        config: The shipped configs or YAML files that the settings are laid over.
        out: The folder to write to.
        weights: A file of weights for a class that `model` names.
        shifts: Other synthetic test sets to score too, or "all".
        device: auto, cpu, cuda or mps.
        allow_imports: Import the classes that a checkpoint names, which runs their files.
        video: Track objects through whole clips.
        predictions: In place of a model, a folder of label maps that another program wrote, or
            COCO's results file.
        split: "val" scores the validation scenes in place of the test scenes.

    Returns:
        The folder, which has summary.json, per_image.csv and report.html.
    """
    given = checked(settings or {})
    slots = given.pop("model.slots", None)
    weights_file = None if weights is None else Path(weights).expanduser()
    require((model is None) != (predictions is None), "give either a model or predictions")
    if model is None:
        opened = open_predictions(Path(str(predictions)).expanduser(), given, config, slots)
    else:
        opened = open_model(model, given, config, weights_file, allow_imports=allow_imports)
    if video:
        opened.settings |= as_clips(opened)
    folder = None if out is None else Path(out).expanduser()
    if folder is None and opened.run is None:
        folder = unused_path(Path("runs/evaluation"))
    names = [shifts] if isinstance(shifts, str) else shifts
    return Evaluator(opened, device, slots, split=split).evaluate(folder, names)


class Evaluator:
    """Scores one opened model.

    `slots` takes the place of the model's own number, and `arguments` of its constructor's.
    The test images named `left_out` are not scored.
    """

    def __init__(
        self,
        opened: OpenedModel,
        device: str = "auto",
        slots: int | None = None,
        arguments: Settings | None = None,
        split: Split = "test",
        left_out: Collection[str] = (),
    ) -> None:
        require(split in ("test", "val"), f"--split: {split!r} is not test or val")
        self.split = split
        self.left_out = left_out
        self.opened = opened
        self.device = pick_device(device, "--device")
        self.slots = slots
        self.arguments = arguments or {}

    def evaluate(self, out: Path | None, shifts: Sequence[str] = ()) -> Path:
        """Returns the folder that it wrote."""
        is_predicted = isinstance(self.opened.model.model, Predictions)
        require(not (shifts and is_predicted), "--shifts needs a model, and not its predictions")
        self._shifts(shifts)  # a shift that does not apply is refused before any work
        out = self._evaluate(self.opened.settings, self.slots, out)
        if shifts:
            self.score_shifts(shifts, out)
        return out

    def score_shifts(self, names: Sequence[str], base: Path) -> None:
        """Scores the model on shifted scenes.

        `base` holds the evaluation without a shift, and gets shifts.csv and shifts/NAME.

        More objects get as many more slots, if the model allows that and no number is given.
        """
        model = self.opened.model
        most_objects = self._config(self.opened.settings).data.max_objects
        rows = []
        for name, changes in self._shifts(names).items():
            slots = self.slots or model.slot_count
            if self.slots is None and model.takes_slots:
                slots += changes.get("data.max_objects", most_objects) - most_objects
            say(f"Shift: {name}, with {slots} slots")
            with redirect_stdout(StringIO()):
                settings = self.opened.settings | changes
                folder = self._evaluate(settings, slots, base / "shifts" / name)
            before = read_json(base / "summary.json")
            after = read_json(folder / "summary.json")
            rows += drop_rows(name, slots, before, after)
        with EVALUATION.writing(base, keeps=lambda _: True) as draft:
            write_table(draft / "shifts.csv", pd.DataFrame(rows, columns=COLUMNS))

    def _shifts(self, names: Sequence[str]) -> dict[str, Settings]:
        if not names:
            return {}
        return shifted(names, self._config(self.opened.settings).data, "--shifts")

    def _config(self, settings: Settings) -> Config:
        return resolve(settings, start=self.opened.config)

    def _evaluate(self, settings: Settings, slots: int | None, out: Path | None) -> Path:
        opened = self.opened
        require(
            opened.checkpoint.get("data", True)
            or any(key.startswith("data.") for key in opened.asked),
            f"{opened.file} does not say where its data is, so name that with --data.root",
        )
        config = self._config(settings)
        stored, is_own_data = scored_data(opened, config.data)
        data = SceneDataModule(config.data, stored=stored, test_on=self.split)
        say(f"Data: {data.describe()}")
        data.inspect([self.split], is_whole=False)
        leave_out_training_images(opened, data, is_own_data, self.left_out)
        config, model = self._changed_model(config, slots)
        out, to_lock = self._destination(out, config, data, is_own_data)
        EVALUATION.check(out)
        with locked(to_lock), tuned_process(), _left_as_it_was(opened.model):
            if isinstance(model.model, Baseline) and not config.model.arguments:
                model = model.changed(model=self._tuned(model.model, data))
            evaluation = self._evaluation(Built(config, model, logs_test_loss=False), data)
            trainer = Trainer(
                accelerator=self.device,
                devices=1,
                callbacks=evaluation.callbacks,
                plugins=[LightningEnvironment()],  # one process, in a cluster's job too
                logger=False,
                enable_progress_bar=False,
                inference_mode=False,  # a tensor that a user's model caches there could not train
            )
            evaluation.test(trainer, opened.file or model.title)
            evaluation.write(opened.checkpoint, opened.file, out)
        return out

    def _evaluation(self, built: Built, data: SceneDataModule) -> Evaluation:
        if isinstance(built.predictor.model, Predictions):
            return evaluation_of_predictions(built, data)
        return Evaluation(MVBAModule(built), data)

    def _changed_model(self, config: Config, slots: int | None) -> tuple[Config, Predictor]:
        """Returns the config and the model, with the slots, arguments and post-processing asked
        for.
        """
        model = self.opened.model.changed(postprocess=config.postprocess)
        options = config.model
        if slots not in (None, model.slot_count):
            model = model.with_slots(slots)
            options = replace(options, slots=slots)
        if self.arguments:
            model = model.with_arguments(**self.arguments)
            options = replace(options, arguments=options.arguments | self.arguments)
        return replace(config, model=options), model

    def _tuned(self, method: Baseline, data: SceneDataModule) -> Baseline:
        """Returns a baseline with the setting that it has beside a model, in any report."""
        scorer = BaselineScorer(data, self.device, PostprocessOptions())
        tuned = scorer.tune(method)
        if tuned.setting:
            say(f"Chosen on {scorer.tuned_on}: {tuned.setting}")
        return tuned.method

    def _is_runs_own(self, config: Config, data: SceneDataModule) -> bool:
        """Returns whether this scores a run's last checkpoint, unchanged, on that run's own test
        set.
        """
        run = self.opened.run
        file = self.opened.file
        if not (run and file and file.resolve() == run.checkpoint("last").resolve()):
            return False
        if experiment_changes(self.opened.config, config):
            return False
        if self._edited_code():
            return False
        evaluation = run.evaluation_on(self.split)
        if not (data.stored and (evaluation / "meta.json").exists()):
            return True
        # A fingerprint is cheap and can miss an edit, so a stored test set is compared whole.
        stored_hash = read_evaluation_meta(evaluation)["test_set_hash"]
        return bool(stored_hash == scenes_hash(data.in_order("test")))

    def _edited_code(self) -> dict[str, str]:
        """Returns the digest of each class of the user's whose file has changed since it was
        trained.
        """
        saved = self.opened.checkpoint.get("code", {})
        now = origin_of(self.opened.model).get("code", {})
        edited = {title: code for title, code in now.items() if saved.get(title, code) != code}
        return edited | (edited_code(self.opened.run.info()) if self.opened.run else {})

    def _destination(
        self, out: Path | None, config: Config, data: SceneDataModule, is_own_data: bool
    ) -> tuple[Path, Path]:
        """Returns the evaluation's folder, and the folder to lock."""
        run = self.opened.run
        is_own = is_own_data and self._is_runs_own(config, data)
        if out is None:
            if run is None:
                raise InputError("the model is not in a run folder, so --out is needed")
            out = run.evaluation_on(self.split)
            if not is_own:
                out = run.path / self._folder_name(config, data)
        owner = RunFolder(out.resolve().parent)
        if not (owner.exists() and out.resolve() in map(owner.evaluation_on, ("test", "val"))):
            return out, out
        require(
            run and is_own and out.resolve() == run.evaluation_on(self.split).resolve(),
            f"--out: {out} is kept for that run's last checkpoint, unchanged, on its own data",
        )
        return out, owner.path

    def _folder_name(self, config: Config, data: SceneDataModule) -> str:
        assert self.opened.file is not None
        content = scenes_hash(data.in_order("test")) if data.stored else ""
        about = asdict(config.data), config.postprocess, content, self._edited_code()
        mark = stable_hash(*about) % 16**6
        name = f"evaluation-{self.opened.file.stem}-{mark:06x}"
        name += "".join(f"-{key}{value}" for key, value in self.arguments.items())
        if self.split != "test":
            name += f"-{self.split}"
        if self.slots is not None:
            name += f"-slots{self.slots}"
        return name


@contextmanager
def _left_as_it_was(model: Predictor) -> Iterator[None]:
    """Restores the model's device and mode afterwards,
    since it may hold a module of the caller's.
    """
    device = model.device
    try:
        with evaluating(model.model):
            yield
    finally:
        model.to(device)
