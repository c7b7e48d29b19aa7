"""A callback that shows binding emerge while a model trains."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import nn

from datamodules.utils.errors import require
from probing.backbones import open_backbone
from probing.options import ProbeOptions
from probing.pipeline import probe_all
from probing.result import FURTHER_TABLES, Result
from probing.tasks import choose_tasks, task_classes

_LIGHT: dict[str, Any] = {"single_images": 576, "bags": 36, "layouts": 4, "variants": ["original"]}
_LIGHT |= {"surrogates": 0, "mlp": False, "pair_steps": 200, "patch_images": 100, "cache": None}


def logged_values(result: Result, by_backbone: bool = False) -> dict[str, float]:
    """Each layer's scores as binding/LAYER/NAME."""
    values = {}
    for task in task_classes():
        table = getattr(result, task.table)
        for backbone, name, value in task.logged(table) if len(table) else ():
            key = f"binding/{backbone}/{name}" if by_backbone else f"binding/{name}"
            values[key] = float(value)
    return {key: value for key, value in values.items() if not math.isnan(value)}


def log_result(logger: Any, result: Result, step: int, by_backbone: bool = False) -> None:
    """The scores, and the tables if the logger takes tables."""
    logger.log_metrics(logged_values(result, by_backbone), step)
    for name in ("layers", "pairs", *FURTHER_TABLES) if hasattr(logger, "log_table") else ():
        if len(table := getattr(result, name)):
            logger.log_table(key=f"binding/{name}", dataframe=table, step=step)


class BindingMonitor(Callback):
    """Probes the model every `every` optimiser steps and at the last, and logs the scores.

    Args:
        every: Steps between measurements.
        select: Picks the part of the LightningModule to probe; by default all of it.
        settings: Options of `probe`. The defaults here are lighter: about 1,700 images.
    """

    replayable = True  # it only looks, so `mvba train` keeps its CUDA graph

    def __init__(
        self,
        every: int,
        select: Callable[[Any], nn.Module] = lambda module: module,
        **settings: Any,
    ) -> None:
        require(every > 0, "every must be above 0")
        scenes = settings.pop("scenes", None)
        self.every = every
        self.select = select
        self.options = ProbeOptions(**_LIGHT | settings)
        self._tasks = choose_tasks(self.options, scenes=Path(scenes) if scenes else None)
        self._last_step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:  # type: ignore[override]
        if trainer.global_step % self.every == 0 or trainer.global_step == trainer.max_steps:
            self._measure(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._measure(trainer, pl_module)

    def _measure(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """On the first rank alone: all have the same weights, and would find the same."""
        step = trainer.global_step
        before = self._last_step
        self._last_step = trainer.global_step
        if step == before:
            return
        result = None
        if trainer.is_global_zero:
            backbone = open_backbone(
                self.select(pl_module), self.options.layers, to_answer=self._tasks.ask_questions
            )
            result = probe_all([backbone], self._tasks, self.options, with_baselines=False)
            for logger in trainer.loggers:
                log_result(logger, result, step)
                logger.save()
        values = trainer.strategy.broadcast(result and logged_values(result)) or {}
        # So that EarlyStopping and ModelCheckpoint can monitor them.
        trainer.callback_metrics.update({key: torch.tensor(x) for key, x in values.items()})
