"""A callback that shows binding emerge while a model trains."""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from PIL import Image
from torch import nn

from datamodules.utils.errors import require
from probing.backbones import open_backbone
from probing.options import options_and_files
from probing.pipeline import probe_all
from probing.plotting.training import PREFIX, over_training
from probing.result import TABLES, Result
from probing.tasks import ask_questions, choose_tasks, task_classes

_LIGHT: dict[str, Any] = {"single_images": 576, "bags": 36, "layouts": 4, "variants": ["original"]}
_LIGHT |= {"surrogates": 0, "mlp": False, "pair_steps": 200, "patch_images": 100, "cache": None}
_LIGHT |= {"bit_scenes": 600, "bit_steps": 200}


def _scores(result: Result) -> Iterator[tuple[str, str, float]]:
    """Yields the backbone, LAYER/NAME and the value of each score that applies."""
    for task in task_classes().values():
        table = getattr(result, task.table)
        for backbone, name, value in task.logged(table) if len(table) else ():
            if not math.isnan(value):
                yield backbone, name, float(value)


def logged_values(result: Result, of_backbone: str | None = None) -> dict[str, float]:
    """Returns each layer's scores as binding/LAYER/NAME, of all backbones or of one."""
    scores = _scores(result)
    return {PREFIX + name: x for backbone, name, x in scores if of_backbone in (None, backbone)}


def curves_by_layer(result: Result) -> dict[str, dict[int, float]]:
    """Returns each score along the layers of each model, as binding/MODEL/NAME.

    Layers are numbered from 0. A score of a whole model, or of a baseline, has no curve.
    """
    by_name: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for backbone, key, value in _scores(result):
        layer, _, name = key.rpartition("/")
        by_name[backbone, name][layer] = value
    return {
        f"{PREFIX}{backbone}/{name}": dict(enumerate(values.values()))
        for (backbone, name), values in by_name.items()
        if len(values) > 1
    }


def summary_values(result: Result) -> dict[str, float]:
    """Returns every score of every backbone, as binding/MODEL/LAYER/NAME."""
    return {f"{PREFIX}{backbone}/{name}": value for backbone, name, value in _scores(result)}


def log_tables(logger: Any, result: Result, step: int) -> None:
    """Logs each table that has rows, if the logger takes tables."""
    for name in [x for x in TABLES if x != "angles"] if hasattr(logger, "log_table") else ():
        if len(table := getattr(result, name)):
            logger.log_table(key=f"{PREFIX}{name}", dataframe=table, step=step)


class BindingMonitor(Callback):
    """Probes the model before training, every `every` optimiser steps and at the last.

    It logs the scores, and their curves by layer and step if the logger takes images.

    Args:
        every: Steps between measurements.
        select: Picks the part of the LightningModule to probe; by default all of it.
        settings: Arguments of `probe`, such as `tasks=["bits"]`. The defaults here are
            lighter: about 1,700 images.
    """

    replayable = True  # it only looks, so `mvba train` keeps its CUDA graph

    def __init__(
        self,
        every: int,
        select: Callable[[Any], nn.Module] = lambda module: module,
        **settings: Any,
    ) -> None:
        require(every > 0, "every must be above 0")
        self.every = every
        self.select = select
        self.options, files = options_and_files(_LIGHT | settings)
        self._tasks = choose_tasks(self.options, files)
        self._history: dict[int, dict[str, float]] = {}  # the scores at each step
        self._last_step: int | None = None

    @property
    def history(self) -> pd.DataFrame:
        """A row for each step that was measured, also before a resume."""
        return pd.DataFrame.from_dict(self._history, orient="index").rename_axis("step")

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history = dict(state_dict["history"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step:  # it goes on from a checkpoint
            self._last_step = trainer.global_step
            return
        self._history = {}
        self._last_step = None
        self._measure(trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:  # type: ignore[override]
        if trainer.global_step % self.every == 0 or trainer.global_step == trainer.max_steps:
            self._measure(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._measure(trainer, pl_module)

    def _measure(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Probes on rank 0 alone, since all ranks have the same weights and would find the same."""
        step = trainer.global_step
        if step == self._last_step:
            return
        self._last_step = step
        result = self._probed(pl_module) if trainer.is_global_zero else None
        values = trainer.strategy.broadcast(result and logged_values(result)) or {}
        self._history[step] = values
        if result:
            for logger in trainer.loggers:
                self._log(logger, result, step)
        # So that EarlyStopping and ModelCheckpoint can monitor them.
        trainer.callback_metrics.update({key: torch.tensor(x) for key, x in values.items()})

    def _probed(self, pl_module: LightningModule) -> Result:
        """Probes with the random generators isolated, so that a model trains as it would without
        being probed.
        """
        with isolate_rng(include_cuda=pl_module.device.type == "cuda"):
            backbone = open_backbone(
                self.select(pl_module), self.options.layers, to_answer=ask_questions(self._tasks)
            )
            return probe_all([backbone], self._tasks, self.options, with_baselines=False)

    def _log(self, logger: Any, result: Result, step: int) -> None:
        logger.log_metrics(logged_values(result), step)
        log_tables(logger, result, step)
        if hasattr(logger, "log_image") and (figure := over_training(self.history)):
            figure.savefig(picture := io.BytesIO(), format="png")
            logger.log_image(key=f"{PREFIX}curves", images=[Image.open(picture)], step=step)
        logger.save()
