"""One training run, from a config to a written evaluation."""

import logging
import os
import warnings
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from lightning import Callback, Trainer

from datamodules.errors import require
from datamodules.module import SceneDataModule
from datamodules.order import StepBatches
from mvba.config import Config, from_dict
from mvba.console import say
from mvba.evaluation.run import evaluate
from mvba.evaluation.scoring import Scorer
from mvba.run_folder import RunFolder, locked
from mvba.training import hardware
from mvba.training.callbacks import History, Validation
from mvba.training.checkpoint import (
    Checkpoint,
    build_model,
    load_weights,
    seed_weights,
    write_checkpoint,
)
from mvba.training.checkpointing import Checkpointer, HeldCheckpoints, newest_checkpoint
from mvba.training.graphed import module_for
from mvba.training.logger import RunLogger
from mvba.training.plan import has_work, provenance, require_same_experiment
from mvba.training.progress import ProgressReport
from mvba.training.signals import handling_stops, stop_now
from mvba.training.tracking import Tracker, new_run_id


class TrainingRun:
    """Every rank reads the folder; only the leader, rank 0, locks it and writes."""

    def __init__(self, config: Config, folder: RunFolder | None, leader: bool) -> None:
        self.config, self.folder, self.leader = config, folder, leader
        hardware.tune_process(config.trainer.threads)
        self.hardware = hardware.trainer_arguments(config.trainer)
        self.cluster = hardware.cluster(config.trainer)
        self.checkpoint: Checkpoint | None = None
        self.checkpoint_path: Path | None = None

    def run(self, may_extend: bool) -> None:
        """Whatever can be refused is refused before the folder is touched."""
        with ExitStack() as stack:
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
                tracker = self._begin(folder)
                stack.push(lambda failure, *_: tracker.finish(1 if failure else 0))
            self._fit_and_evaluate(RunLogger(folder.metrics if tracker else None, tracker))

    def _open_data(self, existing: RunFolder | None) -> None:
        options, stored_info = self.config.data, existing.info() if existing else None
        if options.workers is None:
            # A study that runs cells side by side gives each its share of the cores as `threads`.
            trainer = self.config.trainer
            cores = trainer.threads or (os.cpu_count() or 1) // trainer.devices
            on_cuda = self.hardware["accelerator"] == "cuda"
            options = replace(options, workers=min(8, cores - 1) if on_cuda and cores else 0)
        self.data = SceneDataModule(options, self.config.seed)
        self.fingerprint = self.data.stored.fingerprint() if self.data.stored else None
        require(
            stored_info is None or stored_info["data_fingerprint"] == self.fingerprint,
            f"data.root: {options.root} does not hold the scenes that this run began with",
        )
        self._say(f"Data: {self.data.describe()}")
        for split in ("train", "val", "test"):
            require(
                len(self.data.scenes(split)),
                f"data.root: {options.root} leaves no {split} images; training needs three splits",
            )
        self.data.scenes("train")[0]  # options that nothing can be drawn from fail here
        if self.data.stored and self.leader and not existing:
            self.data.stored.check()

    def _open_model(self, existing: RunFolder | None) -> None:
        if existing and (found := newest_checkpoint(existing, quiet=not self.leader)):
            self.checkpoint_path, self.checkpoint = found
            trained = from_dict(Config, self.checkpoint["config"])
            require_same_experiment(trained, self.config, self.checkpoint_path, may_extend=True)
        self.model = build_model(self.config, (self.checkpoint or {}).get("backbone_digest"))
        self.start = self.checkpoint["global_step"] if self.checkpoint else 0
        if self.checkpoint:
            load_weights(self.model, self.checkpoint, self.checkpoint_path)
        elif source := self.config.trainer.init_from:
            fresh = seed_weights(self.model, source)
            self._say(f"Weights from {source}" + (f", except {', '.join(fresh)}" if fresh else ""))

    def _begin(self, folder: RunFolder) -> Tracker:
        info = folder.info() if folder.exists() else {"wandb_id": new_run_id(), "starts": []}
        device = {key: self.hardware[key] for key in ("accelerator", "devices", "precision")}
        now = {**provenance(), "device": device}
        start = {"step": self.start, "max_steps": self.config.trainer.max_steps, **now}
        info |= {**now, "data_fingerprint": self.fingerprint, "starts": [*info["starts"], start]}
        folder.write(self.config, info)
        folder.sweep_up()
        if self.checkpoint and self.checkpoint_path != folder.checkpoint("last"):
            # Or the damaged file would be rotated over the one that saved the run.
            write_checkpoint(folder.checkpoint("last"), self.checkpoint)
        size = sum(p.numel() for p in self.model.parameters())
        say(
            f"{'Resuming' if self.start else 'Training'} {self.config.model.variant} "
            f"({size:,} parameters) from step {self.start} in {folder.path}, on "
            f"{device['devices']} x {device['accelerator']}, {device['precision']}"
        )
        tracker = Tracker(
            self.config.wandb, folder.path, str(info["wandb_id"]), asdict(self.config)
        )
        if tracker.url:
            say(f"W&B: {tracker.url}")
        return tracker

    def _fit_and_evaluate(self, logger: RunLogger) -> None:
        config, options = self.config, self.config.trainer
        module = module_for(self.model, config, self.hardware["accelerator"])
        scorer = Scorer(self.model, self.data)
        if self.model.backbone:
            from mvba.training.features import FrozenBackbone, cache_features  # rarely needed

            assert isinstance(self.model.backbone, FrozenBackbone)
            scorer.cached = cache_features(
                self.model.backbone, self.data, self.hardware["accelerator"]
            )
            module.cached_inputs = scorer.cached.get("train")
        history = History(logger, options.log_every, list(self.model.enhancements))
        io, folder = HeldCheckpoints(self.checkpoint), self.folder if self.leader else None
        callbacks: list[Callback] = [history, Validation(scorer, history, options.validate_every)]
        if options.probe_every:
            from probing.monitor import BindingMonitor  # slow to import, rarely needed

            callbacks.append(BindingMonitor(options.probe_every, lambda _: self.model))
        callbacks += [ProgressReport(logger)] * self.leader
        callbacks.append(Checkpointer(folder, options, history, io))
        quieten_lightning()
        trainer = Trainer(
            **self.hardware,
            max_steps=options.max_steps,
            accumulate_grad_batches=options.accumulate,
            gradient_clip_val=config.optimizer.clip or None,
            logger=logger,
            callbacks=callbacks,
            plugins=[io, self.cluster],
            use_distributed_sampler=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        ranks = trainer.global_rank, trainer.world_size
        scenes, steps = len(self.data.scenes("train")), (self.start, options.max_steps)
        self.data.order = StepBatches(
            scenes, config.data.batch_size, config.seed, *steps, options.accumulate, *ranks
        )
        with handling_stops(stop_now):
            trainer.fit(module, datamodule=self.data, ckpt_path=self.checkpoint_path)
        logger.write()
        self._say("Evaluating on the test set")
        self.model.to(trainer.strategy.root_device)
        last = folder.checkpoint("last") if folder else None
        summary = evaluate(scorer, config, io.held, last, folder.evaluation if folder else None)
        if folder and (tracker := logger.tracker):
            tracker.log({f"test/{k}": v for k, v in summary["model"].items()}, options.max_steps)
            tracker.log_table("test/scores", summary.reset_index(), options.max_steps)
            if config.wandb.artifacts:
                tracker.log_checkpoints(
                    filter(Path.exists, map(folder.checkpoint, ("last", "best")))
                )

    def _say(self, message: str) -> None:
        if self.leader:
            say(message)


def quieten_lightning() -> None:
    """Its tips and warnings are about options that our config does not expose."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    warnings.filterwarnings("ignore", "Grad strides do not match")
