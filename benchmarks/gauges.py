"""Callbacks that measure a real `mvba train` from inside. Each writes its results to `out`."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from torch.utils._python_dispatch import TorchDispatchMode

from mvba.callbacks.health import Health
from mvba.callbacks.steps import RateMonitor, StopOnDivergence
from mvba.optim import clip_gradients

GOALS = {"paper_mse": (-1, 0.335), "fg_ari": (1, 0.85)}


class Gauge(Callback):
    replayable = True

    def __init__(self, out: str) -> None:
        self.out = Path(out)
        self.results = dict[str, Any]()

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.training_log.logs_each_step = False  # as in a run without callbacks of the user's

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.out.write_text(json.dumps(self.results))


def _now(module: Any) -> float:
    if module.device.type != "cpu":
        getattr(torch, module.device.type).synchronize()
    return time.perf_counter()


class Clock(Gauge):
    """The mean step after the first `skip`, with all that lies between steps, and peak memory."""

    def __init__(self, out: str, skip: int) -> None:
        super().__init__(out)
        self.skip = skip
        self.marks = list[float]()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:  # type: ignore[override]
        if trainer.global_step in (self.skip, trainer.max_steps):
            self.marks.append(_now(pl_module))

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 2**10
        peak = torch.cuda.max_memory_allocated() if pl_module.device.type == "cuda" else peak
        self.results["ms"] = 1000 * np.ptp(self.marks) / (trainer.max_steps - self.skip)
        self.results |= {"MB": peak / 2**20, "graph": bool(getattr(pl_module, "replay", None))}
        super().on_train_end(trainer, pl_module)


class HostClock(Clock):
    """With the model's work taken out, as a CUDA graph takes it from the host."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        names = "loss error segment_cost blur_cost slots_used alpha_where alpha_what grad_norm"
        losses = dict.fromkeys(names.split(), torch.ones((), device=pl_module.device))
        pl_module.compute_losses = lambda *_: losses
        pl_module.backward = pl_module.optimizer_zero_grad = lambda *_: None
        pl_module.optimizer_step = lambda *given: given[3]()


class HealthClock(Clock):
    """What the health checks cost on a CPU: their callbacks, and their operations done again."""

    seconds = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, Health | RateMonitor | StopOnDivergence):
                callback.on_train_batch_end = self._timed(callback.on_train_batch_end)  # type: ignore[method-assign]

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        config = pl_module.config
        model = pl_module.model
        masks = torch.rand(config.data.batch_size, model.slot_count, model.sampled_pixels)
        self._timed(lambda: ((masks.amax(2) > 0.5).sum() / 16, clip_gradients(optimizer, 0)))()

    def _timed(self, function: Any) -> Any:
        def timed(*given: Any) -> None:
            began = time.perf_counter()
            function(*given)
            self.seconds += time.perf_counter() - began

        return timed

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.results["health ms"] = 1000 * self.seconds / trainer.max_steps
        super().on_train_end(trainer, pl_module)


class _Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not func.is_view
        return func(*args, **kwargs or {})


class Operations(Gauge):
    """What a step asks of torch, views aside: forward, backward, clipping and update."""

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        self.mode = _Counting().__enter__()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        self.mode.__exit__(None, None, None)
        if trainer.global_step < trainer.max_steps:  # the last step also writes a row of the logs
            self.results["operations"] = self.mode.count


class Race(Gauge):
    """Seconds of training until validation meets each goal. Validating is off the clock."""

    seconds = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.since = _now(pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.seconds += _now(pl_module) - self.since

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        for name, (sign, goal) in GOALS.items():
            if sign * trainer.callback_metrics[f"val/{name}"] >= sign * goal:
                self.results.setdefault(f"{name} {goal}: s", self.seconds)
        trainer.should_stop |= len(self.results) == len(GOALS)
        self.since = _now(pl_module)
