"""Scores a stored model, on its own test set or on other data."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from lightning import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from datamodules.options import DataOptions
from datamodules.readers import open_data
from datamodules.scenes import SceneDataModule
from datamodules.support.draws import stable_hash
from datamodules.support.errors import InputError, require
from mvba.checkpoint import checkpoint_file, restore
from mvba.config.effects import experiment_changes
from mvba.config.options import Config, Settings, from_dict
from mvba.config.resolving import resolve
from mvba.console import say
from mvba.module import Built, MVBAModule
from mvba.run.evaluation import Evaluation
from mvba.run.floors import test_set_hash
from mvba.run.folder import RunFolder, locked, read_evaluation_meta
from mvba.run.hardware import tuned_process
from probing.device import pick_device


@dataclass
class Rescoring:
    """`given` is a run folder, a checkpoint or a shipped model's name."""

    given: Path
    device: str = "auto"
    allow_imports: bool = False
    alpha: float | None = None

    def __post_init__(self) -> None:
        self.source = checkpoint_file(self.given)
        self.model, self.trained, self.checkpoint = restore(self.source, self.allow_imports)
        if self.checkpoint.get("data"):
            self.trained.data = from_dict(DataOptions, self.checkpoint["data"])
        self.run = RunFolder(
            self.source.absolute().parent.parent if self.given.is_file() else self.given
        )
        if self.alpha is not None:
            require(self.model.enhancements, f"--alpha: {self.given} is a baseline, which has no α")
            self.model.recipe = replace(self.model.recipe, alpha=self.alpha)

    def evaluate(self, overrides: Settings, slots: int | None, out: Path | None) -> Path:
        """Returns the folder that it wrote."""
        require(
            self.checkpoint.get("data", True) or overrides,
            f"{self.source} does not say where its data is, so name that with --data.root",
        )
        config = resolve(overrides, start=self.trained)
        model = self.model.with_slots(slots or self.model.options.slots)
        config.model, config.experimental = model.options, model.recipe
        if config.data.root != self.trained.data.root and "data.rules" not in overrides:
            config.data.rules = self._rules_for(config.data)
        data = SceneDataModule(config.data)
        say(f"Data: {data.describe()}")
        data.inspect(["test"], is_whole=False)
        out, lock = self._destination(out, config, data, slots)
        with locked(lock), tuned_process():
            evaluation = Evaluation(MVBAModule(Built(config, model)), data)
            trainer = Trainer(
                accelerator=pick_device(self.device, "--device"),
                devices=1,
                callbacks=[*evaluation.callbacks],
                plugins=[LightningEnvironment()],  # one process, in a cluster's job too
                logger=False,
                enable_progress_bar=False,
            )
            evaluation.test(trainer, self.source)
            evaluation.write(self.checkpoint, self.source, out)
        return out

    def _rules_for(self, options: DataOptions) -> int:
        """The rules of an earlier release are for a run's own data alone, which may have moved."""
        if options.rules != DataOptions.rules and self.run.exists():
            with suppress(InputError):
                if self.run.holds(open_data(Path(str(options.root)), options)):
                    return options.rules
        return DataOptions.rules

    def _is_own(self, config: Config, data: SceneDataModule) -> bool:
        """A fingerprint is cheap and can miss an edit, so a stored test set is compared whole."""
        run = self.run
        is_last = run.exists() and self.source.resolve() == run.checkpoint("last").resolve()
        if not is_last or experiment_changes(self.trained, config) or not run.holds(data.stored):
            return False
        if not (data.stored and (run.evaluation / "meta.json").exists()):
            return True
        return bool(read_evaluation_meta(run.evaluation)["test_set_hash"] == test_set_hash(data))

    def _destination(
        self, out: Path | None, config: Config, data: SceneDataModule, slots: int | None
    ) -> tuple[Path, Path]:
        """The evaluation's folder, and the one to lock. A run's own is for its own scores alone."""
        run, is_own = self.run, self._is_own(config, data)
        if out is None:
            require(run.exists(), f"{self.source} is not in a run folder, so --out is needed")
            content = test_set_hash(data) if data.stored and not is_own else ""
            mark = stable_hash(asdict(config.data), content) % 16**6
            other = f"evaluation-{self.source.stem}-{mark:06x}"
            other += "" if self.alpha is None else f"-alpha{self.alpha}"
            other += "" if slots is None else f"-slots{slots}"
            out = run.evaluation if is_own else run.path / other
        owner = RunFolder(out.resolve().parent)
        is_reserved = owner.exists() and out.resolve() == owner.evaluation
        require(
            not is_reserved or (is_own and owner.path == run.path.resolve()),
            f"--out: {out} is kept for that run's last checkpoint, unchanged, on its own test set",
        )
        return out, run.path if is_reserved else out
