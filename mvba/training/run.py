"""One training run, from a config to a written evaluation: `fit`, then `test`."""

import math
import shlex
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch import callbacks as stock
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from datamodules.readers.stored import StoredData
from datamodules.sample import SPLIT_NAMES, SPLITS
from datamodules.scenes import SceneDataModule
from datamodules.utils.errors import InputError, UnreadableScene, first_line, require
from datamodules.utils.files import write_json
from mvba.building.build import build_predictor
from mvba.building.own_optimizer import LongEpoch, own_optimizer
from mvba.callbacks.checkpoints import Checkpointer
from mvba.callbacks.custom import build_callbacks
from mvba.callbacks.health import Health
from mvba.callbacks.panels import ScenePanels
from mvba.callbacks.progress import ProgressReport
from mvba.callbacks.steps import RateMonitor, StopOnDivergence
from mvba.config.architectures import custom_classes, model_name
from mvba.config.effects import refuse_keys_of_our_optimizer
from mvba.config.options import OptimizerOptions, config_from
from mvba.console import note, say, warn
from mvba.evaluation.scoring import Evaluation
from mvba.evaluation.wandb_media import log_evaluation
from mvba.loggers.run_logger import RunLogger
from mvba.loggers.wandb_run import new_run_id
from mvba.models.base import has
from mvba.module_arguments import Built
from mvba.runtime import hardware
from mvba.runtime.signals import handling_stops, stop_now
from mvba.storage import checkpoint as checkpoints
from mvba.storage.code import describe_sources, edited_code
from mvba.storage.folder import FolderBusy, RunFolder, locked, run_name
from mvba.storage.run_data import RunRecord, keep_data, record_of, require_kept_data
from mvba.training.graphed import module_for
from mvba.training.plan import has_work, provenance, require_same_experiment
from mvba.training.request import Request
from mvba.training.resuming import RunHistory, newest_checkpoint
from mvba.training.wandb_sync import WandbSync
from probing.device import why_gpu_is_unused


class TrainingRun:
    """Every rank reads the folder. Only rank 0 locks it and writes."""

    def __init__(self, request: Request, is_rank_zero: bool) -> None:
        self.config = config = request.config
        self.resume = request.resume
        self.may_extend = request.may_extend
        self.given = request.given
        self.folder = request.resume.folder
        self.is_rank_zero = is_rank_zero
        has_custom_class = bool(custom_classes(config.model))
        self.hardware = hardware.trainer_arguments(config.trainer, has_custom_class)
        is_cuda = self.hardware["accelerator"] == "cuda"
        self.uses_tf32 = is_cuda and config.trainer.precision == "tf32"
        self.cluster = hardware.cluster(config.trainer)
        self.checkpoint: checkpoints.Checkpoint = {}
        self.checkpoint_path: Path | None = None
        self.started_from: dict[str, Any] | None = None
        self.has_stopped_early = False
        self.wandb: WandbSync | None = None
        self.trainer: Trainer

    def run(self) -> None:
        """Trains and scores the model. Every refusal comes before anything is written."""
        with ExitStack() as stack:
            stack.enter_context(hardware.tuned_process(self.config.trainer.threads, self.uses_tf32))
            is_begun = self.folder is not None and self.folder.exists()
            if self.folder and is_begun and self.is_rank_zero:
                stack.enter_context(locked(self.folder.path))
            self._open_data(self.resume.stored)
            self._open_model(self.resume.stored)
            self._leave_out_leaks()
            logger = RunLogger(None, None, self._step)
            if self.is_rank_zero:
                self.folder = folder = self.folder or RunFolder.fresh(run_name(self.config))
                if not is_begun:
                    stack.enter_context(locked(folder.path))
                    if folder.exists():
                        raise FolderBusy(f"{folder.path}: another process started a run")
                if self.resume.source:
                    self._keep_results(folder)
                folder.take_over(self.resume.source, self.resume.is_fork)
                if not has_work(folder, self.config, self.may_extend):
                    return  # another process finished it while we waited for the lock
                self._write_start(folder)
                self.wandb = wandb = WandbSync(folder, self.config, self._logged_rows())
                stack.push(lambda _kind, failure, _trace: wandb.close(failure))
                self._announce(folder)
                wandb.announce()
                logger = RunLogger(folder.metrics, wandb.wandb_run, self._step)
            try:
                self._fit_and_evaluate(logger)
            except UnreadableScene as error:
                self._report_damage(error)
                raise
            except MisconfigurationException as error:  # as for a key that is never logged
                raise InputError(first_line(error)) from error

    def _step(self) -> int:
        return self.trainer.global_step

    def _report_damage(self, error: UnreadableScene) -> None:
        """Records the damaged files, so that the run can go on once they are repaired."""
        if self.folder and self.data.stored:
            known = self.folder.info().get("damaged", {})
            self.folder.record({"damaged": self.data.stored.damaged_files(error.scene) | known})
            advice = f"mvba train --resume {shlex.quote(str(self.folder.path))}"
            raise InputError(f"{error}; repair it, and go on with: {advice}") from error

    def _logged_rows(self) -> list[dict[str, float]]:
        return checkpoints.logged_rows(self.checkpoint)

    def _open_data(self, existing: RunFolder | None) -> None:
        options = self.config.data
        kept = None
        if existing:
            kept = require_kept_data(existing, options, self.resume.foreign_name or existing.path)
        on_gpu = self.hardware["accelerator"] == "cuda"
        self.data = SceneDataModule(
            options,
            self.config.seed,
            kept,
            test_on=self.config.trainer.evaluate_on,
            one_epoch=True,
            keeps_on_device=not self.config.model.backbone,
            spare_workers=hardware.loader_workers(self.config.trainer, options) if on_gpu else 0,
            shares_files=True,
        )
        if existing:
            self.fingerprint = existing.info()["data_fingerprint"]
        else:
            self.fingerprint = self.data.stored and self.data.stored.fingerprint()
        self._say(f"Data: {self.data.describe()}")
        for split in SPLITS:
            require(
                len(self.data.scenes(split)),
                f"{options.origin} leaves no {split} images; training needs three splits",
            )
        self.data.scenes("train")[0]  # options that nothing can be drawn from fail here
        if self.is_rank_zero:
            self.data.inspect(is_whole=not existing)

    def _leave_out_leaks(self) -> None:
        """Removes training images from the test split now, so that an empty split fails early."""
        known = self.model.training_images
        if self.data.leak_finder and self.checkpoint and known is not None:
            self.data.leak_finder.recall(known)
        if self.is_rank_zero:
            self.data.leave_out_leaks(self.model.training_images)

    def _open_model(self, existing: RunFolder | None) -> None:
        config = self.config
        home = None
        if existing:
            home = existing.info().get("home")
            self._open_checkpoint(existing)
        self.model = build_predictor(config, home)
        self.model.check_trainable()
        self._check_optimizer()
        self.custom = build_callbacks(config.trainer.callbacks, home)
        if not existing:  # a stored run goes on as it began
            self.custom.check()
        self.origin = checkpoints.origin_of(self.model)
        if existing and self.is_rank_zero:  # of the other files, the checkpoint warns
            known = self.origin.get("code", {}) | self.custom.digests
            for title in edited_code(existing.info()).keys() - known.keys():
                warn(f"{title}: its file has changed since this run began")
        self.first_step = self.checkpoint.get("global_step", 0)
        if self.checkpoint:
            checkpoints.check_origin(self.origin, self.checkpoint, quiet=True)
            checkpoints.load_weights(self.model, self.checkpoint, self.checkpoint_path)
        elif config.trainer.init_from:
            first_weights = checkpoints.seed_weights(self.model, config.trainer.init_from)
            self.started_from = first_weights.origin
            lacking = first_weights.lacking
            exceptions = f", except {', '.join(lacking)}" if lacking else ""
            self._say(f"Weights from {config.trainer.init_from}{exceptions}")

    def _check_optimizer(self) -> None:
        """Says whose optimiser is used, if the model has one of its own."""
        options = self.config.optimizer
        self.own_optimizer = None
        if options.name != "auto":
            if has(self.model, "configure_optimizers"):
                self._say(f"Optimiser: {options.name}, as optimizer.name says, not the model's own")
            return

        if not has(self.model, "configure_optimizers"):
            return
        refuse_keys_of_our_optimizer(self.given, self.model.title)
        trainer = self.config.trainer
        steps_per_epoch = len(self.data.order)
        length = trainer.max_steps, steps_per_epoch, trainer.validate_every
        own = own_optimizer(self.model, LongEpoch(*length, trainer.accumulate, trainer.processes))
        self.own_optimizer = type(own.optimizer).__name__
        clipping = f"clipped at {options.clip:g}" if options.clip else "not clipped"
        self._say(f"Optimiser: the model's own {self.own_optimizer}, with gradients {clipping}")
        if replace(options, clip=OptimizerOptions.clip) != OptimizerOptions() and self.is_rank_zero:
            warn(
                "of the `optimizer` keys only `clip` is used; set optimizer.name to use the others"
            )

    def _open_checkpoint(self, folder: RunFolder) -> None:
        newest = newest_checkpoint(folder, quiet=not self.is_rank_zero)
        if newest is None:
            return
        self.checkpoint_path, self.checkpoint = newest
        trained = config_from(self.checkpoint["config"])
        require_same_experiment(trained, self.config, self.checkpoint_path, may_extend=True)
        if self.is_rank_zero and trained.trainer.callbacks != self.config.trainer.callbacks:
            warn("trainer.callbacks are not those that this run was saved with")
        is_extended = self.config.trainer.max_steps > trained.trainer.max_steps
        for state in self.checkpoint.get("lr_schedulers", []):
            require(
                state.get("total_steps", math.inf) >= self.config.trainer.max_steps
                or not is_extended,
                "trainer.max_steps: the model's own schedule ends at step "
                f"{state.get('total_steps')}, so the run cannot be extended; start from its "
                "weights with trainer.init_from",
            )
        self.has_stopped_early = self.checkpoint.get("stopped_early", False) and not is_extended

    def _keep_results(self, folder: RunFolder) -> None:
        if folder.exists():
            folder.keep_results_before(self.config.trainer.max_steps)

    def _write_start(self, folder: RunFolder) -> None:
        """Writes config.yaml, and adds this start to run.json."""
        self._keep_results(folder)
        if folder.exists() and (original := folder.original()):
            note(f"{folder.path} is a copy of {original}, so it goes on as a W&B run of its own")
            folder.fork()
        info: dict[str, Any] = folder.info() if folder.exists() else {"wandb_id": new_run_id()}
        device = {key: self.hardware[key] for key in ("accelerator", "devices", "precision")}
        if self.uses_tf32:
            device["precision"] = "tf32"
        now = {**provenance(), "device": device}
        if code := self.origin.get("code", {}) | self.custom.digests:
            now["code"] = code
        specs = [
            *self.model.custom_classes.values(),
            *self.custom.specs,
            *self.data.custom_classes,
        ]
        if specs:
            info.setdefault("home", str(Path.cwd()))
            info["sources"] = describe_sources(specs, Path(info["home"]))
        start = {"step": self.first_step, "max_steps": self.config.trainer.max_steps, **now}
        starts = [*info.get("starts", []), start]
        info |= {**now, "data_fingerprint": self.fingerprint, "starts": starts}
        if stored := self.data.stored:
            findings = stored.found
            warnings = [*info.get("data", {}).get("warnings", []), *findings.warnings.values()]
            info["data"] = {"guesses": findings.guesses, "warnings": list(dict.fromkeys(warnings))}
            self._keep_manifest(folder, stored, info)
        info["parameters"] = sum(weight.numel() for weight in self.model.parameters())
        info["slots"] = self.model.slot_count
        info["own_optimizer"] = self.own_optimizer
        if self.started_from:
            info["started_from"] = self.started_from
        info["folder"] = str(folder.path.resolve())
        folder.write(self.config, info)
        folder.remove_partial_files()
        if self.checkpoint and self.checkpoint_path != folder.checkpoint("last"):
            # Or a damaged last.ckpt would be rotated over the file that saved the run.
            self.checkpoint_path = folder.checkpoint("last")
            checkpoints.write_checkpoint(self.checkpoint_path, self.checkpoint)

    def _announce(self, folder: RunFolder) -> None:
        info = folder.info()
        device = info["device"]
        say(
            f"{'Resuming' if self.first_step else 'Training'} {model_name(self.config.model)} "
            f"({info['parameters']:,} parameters) from step {self.first_step} in {folder.path}, on "
            f"{device['devices']} x {device['accelerator']}, {device['precision']}"
        )
        if self.config.trainer.accelerator == "auto" and (reason := why_gpu_is_unused()):
            warn(f"training without a GPU: {reason}")

    def _keep_manifest(self, folder: RunFolder, stored: StoredData, info: dict[str, Any]) -> None:
        """Saves the manifest in the run's folder.

        A run of an older release gets one too, unless a file of that name is in the way.
        """
        is_in_the_way = folder.exists() and folder.manifest.exists()
        if self.config.data.root is None or "manifest" in info or is_in_the_way:
            return
        if not folder.exists():  # it shows that the manifest is ours, if a kill comes next
            write_json(folder.path / "run.json", {"wandb_id": info["wandb_id"]})
        info["manifest"] = keep_data(folder, stored, info.get("damaged"))

    def _fit_and_evaluate(self, logger: RunLogger) -> None:
        is_watched = bool(self.custom.callbacks or self.own_optimizer)  # as by a plateau scheduler
        built = Built(self.config, self.model, is_watched, logs_test_loss=False)
        device = self.hardware["accelerator"]
        module = module_for(built, device, self.custom.callbacks, quiet=not self.is_rank_zero)
        evaluation = Evaluation(module, self.data)
        self.trainer = trainer = self._trainer(logger, evaluation.callbacks)
        with handling_stops(stop_now):
            trainer.fit(module, self.data, ckpt_path=self.checkpoint_path, weights_only=True)
        split = self.config.trainer.evaluate_on
        logger.end_training(
            sends_test_scores=split == "test"
        )  # Lightning would call val's test/NAME

        self.folder = folder = trainer.strategy.broadcast(self.folder)
        assert folder
        self._say(f"Evaluating on the {SPLIT_NAMES[split]} set")
        # A callback may have changed the weights since, or saved others, such as their average.
        last = folder.checkpoint("last")
        checkpoint = checkpoints.read_checkpoint(last) if self.is_rank_zero else {}
        checkpoint = trainer.strategy.broadcast(checkpoint)
        checkpoints.load_weights(self.model, checkpoint, last)
        with handling_stops(stop_now):
            evaluation.test(trainer, last)
        if self.wandb:
            evaluation.write(checkpoint, last, folder.evaluation_on(split))
            log_evaluation(self.wandb.wandb_run, folder.evaluation_on(split))

    def _trainer(self, logger: RunLogger, scoring: list[Callback]) -> Trainer:
        options = self.config.trainer
        record = record_of(self.folder) if self.folder and self.wandb else RunRecord({}, None)
        callbacks = [RunHistory(logger, record), StopOnDivergence(), RateMonitor()]
        callbacks += [Health(), ProgressReport()]
        watchers: list[Callback] = [*scoring, ScenePanels()]
        if options.probe_every:
            from probing.monitor import BindingMonitor  # slow to import, and rarely needed

            watchers.append(BindingMonitor(options.probe_every))
        losses = [row["val/loss"] for row in self._logged_rows() if "val/loss" in row]
        checkpointer = Checkpointer(
            self.folder.checkpoint("last").parent if self.folder else None,
            options.checkpoint_every,
            options.keep_every,
            options.checkpoint_minutes,
            best_loss=min(losses, default=math.inf),
            flush=logger.write,
            on_saved=self.wandb.on_checkpoint if self.wandb else lambda: None,
        )
        return Trainer(
            **self.hardware,
            max_steps=self.first_step if self.has_stopped_early else options.max_steps,
            accumulate_grad_batches=options.accumulate,
            val_check_interval=options.validate_every * options.accumulate,
            check_val_every_n_epoch=None,
            num_sanity_val_steps=0,
            log_every_n_steps=options.log_every,
            logger=logger,
            callbacks=[*callbacks, *watchers, checkpointer, self.custom, *self.custom.callbacks],
            plugins=[self.cluster],
            profiler=hardware.NoProfiler(),
            default_root_dir=self.folder.path if self.folder else None,
            enable_checkpointing=self.custom.has(stock.Checkpoint),
            enable_progress_bar=self.custom.has(stock.ProgressBar),
            enable_model_summary=False,
            inference_mode=False,  # a tensor that a user's model caches there could not train
        )

    def _say(self, message: str) -> None:
        if self.is_rank_zero:
            say(message)
