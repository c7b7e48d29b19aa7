"""One training run, from a config to a written evaluation: `fit`, then `test`."""

import math
import shlex
from contextlib import ExitStack
from pathlib import Path

from lightning import Callback, Trainer
from lightning.pytorch import callbacks as stock

from datamodules.sample import SPLITS
from datamodules.scenes import SceneDataModule
from datamodules.support.errors import InputError, UnreadableScene, require
from mvba import checkpoint as stored
from mvba.callbacks.checkpoints import Checkpointer
from mvba.callbacks.health import Health
from mvba.callbacks.own import OwnCode, build_callbacks
from mvba.callbacks.panels import ScenePanels
from mvba.callbacks.progress import ProgressReport
from mvba.config.options import Config, config_from
from mvba.console import note, say, warn
from mvba.module import Built
from mvba.run import hardware
from mvba.run.evaluation import Evaluation
from mvba.run.folder import RunFolder, locked
from mvba.run.graphed import module_for
from mvba.run.logger import RunLogger
from mvba.run.mirror import Mirror
from mvba.run.plan import has_work, provenance, require_same_experiment
from mvba.run.resuming import RunHistory, newest_checkpoint
from mvba.run.showing import show_evaluation
from mvba.run.tracking import new_run_id
from mvba.signals import handling_stops, stop_now


class TrainingRun:
    """Every rank reads the folder; only the leader, rank 0, locks it and writes."""

    def __init__(self, config: Config, folder: RunFolder | None, leader: bool) -> None:
        self.config, self.folder, self.leader = config, folder, leader
        self.hardware = hardware.trainer_arguments(config.trainer, bool(config.model.own_stages()))
        self.cluster = hardware.cluster(config.trainer)
        self.checkpoint: stored.Checkpoint = {}
        self.checkpoint_path: Path | None = None

    def run(self, may_extend: bool) -> None:
        """Whatever can be refused is refused before the folder is touched."""
        with ExitStack() as stack:
            stack.enter_context(hardware.tuned_process(self.config.trainer.threads))
            existing = self.folder if self.folder and self.folder.exists() else None
            if existing and self.leader:
                stack.enter_context(locked(existing.path))
            self._open_data(existing)
            self._open_model(existing)
            tracker = None
            if self.leader:
                name = f"{self.config.model.variant}-seed{self.config.seed}"
                self.folder = folder = self.folder or RunFolder.fresh(name)
                if not existing:
                    stack.enter_context(locked(folder.path))
                    require(not folder.exists(), f"{folder.path}: another process started a run")
                if not has_work(folder, self.config, may_extend):
                    return  # finished by another process while we waited for the lock
                self._begin(folder)
                mirror = Mirror(folder, self.config, self._rows())
                stack.push(lambda _kind, failure, _trace: mirror.close(failure))
                if (tracker := mirror.tracker).url:
                    say(f"W&B: {tracker.url}")
            try:
                self._fit_and_test(RunLogger(folder.metrics if tracker else None, tracker))
            except UnreadableScene as error:
                if not (self.folder and self.data.stored):
                    raise
                known = self.folder.info().get("damaged", {})
                self.folder.note({"damaged": self.data.stored.named_in(str(error)) | known})
                advice = f"mvba train --resume {shlex.quote(str(self.folder.path))}"
                raise InputError(f"{error}; repair it, and go on with: {advice}") from error

    def _rows(self) -> list[dict[str, float]]:
        return list(self.checkpoint.get("callbacks", {}).get("History", {}).get("rows", []))

    def _open_data(self, existing: RunFolder | None) -> None:
        options = self.config.data
        self.data = SceneDataModule(options, self.config.seed)
        if options.workers is None and self.hardware["accelerator"] == "cuda":
            self.data.workers = hardware.loader_workers(
                self.config.trainer, self.data.fits("train")
            )
        self.data.one_epoch = True
        self.fingerprint = self.data.stored.fingerprint() if self.data.stored else None
        require(
            existing is None or existing.holds(self.data.stored),
            f"data.root: {options.root} does not hold the scenes that this run began with",
        )
        self.fingerprint = existing.info()["data_fingerprint"] if existing else self.fingerprint
        self._say(f"Data: {self.data.describe()}")
        for split in SPLITS:
            require(
                len(self.data.scenes(split)),
                f"data.root: {options.root} leaves no {split} images; training needs three splits",
            )
        self.data.scenes("train")[0]  # options that nothing can be drawn from fail here
        if self.leader:
            self.data.inspect(is_whole=not existing)
        self.data.prepare_data_per_node = False

    def _open_model(self, existing: RunFolder | None) -> None:
        config, self.stopped = self.config, False
        home = existing.info().get("home") if existing else None
        if existing and (found := newest_checkpoint(existing, quiet=not self.leader)):
            self.checkpoint_path, self.checkpoint = found
            trained = config_from(self.checkpoint["config"])
            require_same_experiment(trained, config, self.checkpoint_path, may_extend=True)
            if self.leader and trained.trainer.callbacks != config.trainer.callbacks:
                warn("trainer.callbacks are not those that this run was saved with")
            is_longer = config.trainer.max_steps > trained.trainer.max_steps
            self.stopped = self.checkpoint.get("stopped_early", False) and not is_longer
        self.model = stored.build_model(config, home)
        self.own = OwnCode(build_callbacks(config.trainer.callbacks, home))
        self.origin = stored.origin_of(self.model)
        self.code = self.origin.get("code", {}) | self.own.digests
        self.start = self.checkpoint.get("global_step", 0)
        if self.checkpoint:
            stored.check_origin(self.origin, self.checkpoint, quiet=True)
            stored.load_weights(self.model, self.checkpoint, self.checkpoint_path)
        elif source := config.trainer.init_from:
            fresh = stored.seed_weights(self.model, source)
            self._say(f"Weights from {source}" + (f", except {', '.join(fresh)}" if fresh else ""))

    def _begin(self, folder: RunFolder) -> None:
        if folder.exists() and (original := folder.original()):
            note(f"{folder.path} is a copy of {original}, so it goes on as a W&B run of its own")
            folder.fork()
        info = folder.info() if folder.exists() else {"wandb_id": new_run_id(), "starts": []}
        device = {key: self.hardware[key] for key in ("accelerator", "devices", "precision")}
        now = {**provenance(), "device": device}
        if self.code:
            now["code"] = self.code
            info.setdefault("home", str(Path.cwd()))
        start = {"step": self.start, "max_steps": self.config.trainer.max_steps, **now}
        info |= {**now, "data_fingerprint": self.fingerprint, "starts": [*info["starts"], start]}
        if self.data.stored:
            found = self.data.stored.found
            info["data"] = {"guesses": found.guesses, "warnings": list(found.warnings.values())}
        size = sum(p.numel() for p in self.model.parameters())
        folder.write(self.config, info | {"parameters": size, "folder": str(folder.path.resolve())})
        folder.sweep_up()
        if self.checkpoint and self.checkpoint_path != folder.checkpoint("last"):
            # Or the damaged file would be rotated over the one that saved the run.
            stored.write_checkpoint(folder.checkpoint("last"), self.checkpoint)
        say(
            f"{'Resuming' if self.start else 'Training'} {self.config.model.variant} "
            f"({size:,} parameters) from step {self.start} in {folder.path}, on "
            f"{device['devices']} x {device['accelerator']}, {device['precision']}"
        )

    def _fit_and_test(self, logger: RunLogger) -> None:
        built = Built(self.config, self.model)
        module = module_for(
            built, self.hardware["accelerator"], self.own.callbacks, not self.leader
        )
        module.logs_each_step = False
        evaluation = Evaluation(module, self.data)
        trainer = self._trainer(logger, [*evaluation.callbacks])
        logger.clock = lambda: trainer.global_step
        with handling_stops(stop_now):
            trainer.fit(module, self.data, ckpt_path=self.checkpoint_path, weights_only=True)
        logger.write()
        self.folder = folder = trainer.strategy.broadcast(self.folder)
        assert folder
        self._say("Evaluating on the test set")
        last, logger.path = folder.checkpoint("last"), None  # metrics.csv is complete
        # A callback may have changed the weights since, or saved others, such as their average.
        stored.load_weights(self.model, checkpoint := self._from_leader(trainer, last), last)
        with handling_stops(stop_now):
            evaluation.test(trainer, last)
        if tracker := logger.tracker:
            (folder.evaluation / "shifts.csv").unlink(missing_ok=True)  # of an earlier step
            evaluation.write(checkpoint, last, folder.evaluation)
            show_evaluation(tracker, folder.evaluation)
            if self.config.wandb.artifacts:
                files = map(folder.checkpoint, ("last", "best"))
                tracker.log_checkpoints(filter(Path.exists, files))

    def _from_leader(self, trainer: Trainer, path: Path) -> stored.Checkpoint:
        return trainer.strategy.broadcast(stored.read_checkpoint(path) if self.leader else {})

    def _trainer(self, logger: RunLogger, scoring: list[Callback]) -> Trainer:
        options, own = self.config.trainer, self.own.callbacks
        callbacks = [
            RunHistory(logger, options.log_every, self.fingerprint),
            Health(),
            *scoring,
            ScenePanels(),
        ]
        if options.probe_every:
            from probing.monitor import BindingMonitor  # slow to import, rarely needed

            callbacks.append(BindingMonitor(options.probe_every))
        saver = Checkpointer(
            self.folder.checkpoint("last").parent if self.folder else None,
            options.checkpoint_every,
            options.checkpoint_minutes,
            best=min((row.get("val/loss", math.inf) for row in self._rows()), default=math.inf),
            flush=logger.write,
        )

        def has(kind: type) -> bool:
            return any(isinstance(callback, kind) for callback in own)

        return Trainer(
            **self.hardware,
            max_steps=self.start if self.stopped else options.max_steps,
            accumulate_grad_batches=options.accumulate,
            val_check_interval=options.validate_every * options.accumulate,
            check_val_every_n_epoch=None,
            num_sanity_val_steps=0,
            log_every_n_steps=options.log_every,
            logger=logger,
            callbacks=[*callbacks, ProgressReport(), saver, self.own, *own],
            plugins=[self.cluster],
            profiler=hardware.NoProfiler(),
            default_root_dir=self.folder.path if self.folder else None,
            enable_checkpointing=has(stock.Checkpoint),
            enable_progress_bar=has(stock.ProgressBar),
            enable_model_summary=False,
        )

    def _say(self, message: str) -> None:
        if self.leader:
            say(message)
