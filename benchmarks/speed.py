"""Step time and memory, the loader's share, scaling, and the time to a good model."""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
import torch
from lightning import Trainer

from benchmarks.plain import plain_loss
from datamodules import SceneDataModule
from datamodules.order import StepBatches
from mvba.callbacks.history import StepCallback
from mvba.callbacks.metrics import Scorer
from mvba.checkpoint import build_model
from mvba.config.options import Config
from mvba.config.reading import build, find_config, read_settings
from mvba.model.objective import objective
from mvba.model.options import VARIANTS
from mvba.optimizer import Optimizer
from mvba.run import hardware
from mvba.run.graphed import WARM_UP, Replay, can_replay, module_for, whole_step
from mvba.run.training import quieten_lightning
from probing.device import pick_device

Row = dict[str, Any]
GOALS: dict[str, Callable[[dict[str, float]], bool]] = {
    "paper_mse 0.335": lambda means: means["paper_mse"] <= 0.335,
    "FG-ARI 0.85": lambda means: means["fg_ari"] >= 0.85,
}


def config_of(recipe: str, settings: Row) -> Config:
    config: Config = build(read_settings(find_config(recipe)), settings)
    return config


def _now(device: str) -> float:
    if device != "cpu":
        getattr(torch, device).synchronize()
    return time.perf_counter()


def _peak_mb(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def _step_cost(config: Config, plain: bool) -> Row:
    hardware.tune_process(None)
    device, recipe, size = pick_device(), config.experimental, config.data.batch_size
    model, data = build_model(config).to(device), SceneDataModule(config.data)
    optimizer = Optimizer(model, config.optimizer)
    inputs = model.prepare(data.batch("train", range(size)).images.to(device))
    loss_of = torch.compile(objective) if config.trainer.compile else objective
    bf16, before = hardware.has_fast_bf16(device) and not plain, _peak_mb(device)

    def jitter(count: int) -> torch.Tensor | None:
        return torch.rand(count, recipe.pixels, device=device) if recipe.pixels else None

    def ordinary() -> None:
        optimizer.zero_grad()
        for part in inputs.chunk(config.trainer.accumulate):
            with torch.autocast(device, torch.bfloat16, enabled=bf16):
                if plain:
                    loss = plain_loss(model, part)
                else:
                    loss = loss_of(model, part, jitter(len(part)), 1.0).total
            loss.backward()
        optimizer.step()

    def replayed() -> None:
        rates = [inputs.new_full((), group["lr"]) for group in optimizer.param_groups]
        with torch.autocast(device, torch.bfloat16, enabled=bf16):
            replay(inputs, jitter(size), inputs.new_ones(()), *rates)

    step, unmeasured, times = ordinary, 1, list[float]()
    if can_replay(config, device) and not plain:
        replay = Replay(partial(whole_step, model, optimizer))
        step, unmeasured = replayed, WARM_UP + 1
    while len(times) < unmeasured + 3 or sum(times[unmeasured:]) < 2:
        start = _now(device)
        step()
        times.append(_now(device) - start)
    return {"ms": 1000 * statistics.median(times[unmeasured:]), "MB": _peak_mb(device) - before}


def step_cost(recipe: str, settings: Row, plain: bool = False) -> Row:
    """The median step once warm, and what steps add to a fresh process's peak memory."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mvba.training.run"])
    with context.Pool(1) as pool:
        return pool.apply(_step_cost, (config_of(recipe, settings), plain))


def steps(given: argparse.Namespace) -> list[Row]:
    rows = []
    for variant in given.variants:
        settings = {"model.variant": variant, "trainer.compile": given.compile}
        settings["trainer.cuda_graph"] = given.graph
        costs = {recipe: step_cost(recipe, settings) for recipe in ("fast", "paper")}
        costs["plain"] = step_cost("paper", settings, plain=True)
        row = {f"{name} {unit}": x for name, cost in costs.items() for unit, x in cost.items()}
        rows.append({"variant": variant, **row, "speed-up": row["plain ms"] / row["paper ms"]})
    return rows


def _loader_ms(settings: Row) -> float:
    """For each step of a whole run. Nothing trains meanwhile, so all of it is waiting."""
    config = config_of("fast", settings)
    data, count = SceneDataModule(config.data), config.trainer.max_steps
    data.order = StepBatches(len(data.scenes("train")), config.data.batch_size, 0, 0, count)
    start = time.perf_counter()
    for _ in data.train_dataloader():
        pass
    return 1000 * (time.perf_counter() - start) / count


def scaling(given: argparse.Namespace) -> list[Row]:
    endless_in_workers = {"data.train_scenes": None, "data.workers": 8}
    cases: dict[str, Row] = {
        "default": {},
        "10 x scenes": {"data.train_scenes": 80_000},
        "endless": {"data.train_scenes": None},
        **({"endless, 8 workers": endless_in_workers} if pick_device() == "cuda" else {}),
        "4 x pixels": {"data.image_size": 128},
        "2 x slots": {"model.slots": 10},
        **({"stored": {"data.root": given.root}} if given.root else {}),
    }
    rows = []
    for name, settings in cases.items():
        cost, wait = step_cost("fast", settings), _loader_ms(settings)
        share = {"loader %": 100 * wait / (wait + cost["ms"]), "scenes/s": 16_000 / wait}
        rows.append({"case": name, **cost, **share})
    return [*rows, {"case": "paper, 4 passes", **step_cost("paper", {"trainer.accumulate": 4})}]


class _Race(StepCallback):
    """Looks every 25 steps, off the clock. A goal counts once validation and test meet it."""

    def __init__(self, scorer: Scorer, device: str) -> None:
        self.scorer, self.device, self.seconds, self.row = scorer, device, 0.0, Row()

    def on_train_start(self, *_: Any) -> None:  # type: ignore[override]
        self.since = _now(self.device)

    def on_step(self, trainer: Trainer, step: int) -> None:
        if step % 25:
            return
        self.seconds += _now(self.device) - self.since
        goals = [goal for goal in GOALS if f"{goal}: s" not in self.row]
        for split in ("val", "test"):
            means = self.scorer.score(split).means() if goals else {}
            goals = [goal for goal in goals if GOALS[goal](means)]
        for goal in goals:
            self.row |= {f"{goal}: s": self.seconds, f"{goal}: step": step}
        trainer.should_stop = len(self.row) == 2 * len(GOALS)
        self.since = _now(self.device)


def goals(given: argparse.Namespace) -> list[Row]:
    hardware.tune_process(None)
    quieten_lightning()
    rows = []
    for seed in range(given.seeds):
        settings = {"seed": seed, "data.root": given.root, "trainer.cuda_graph": given.graph}
        config = config_of("fast", settings)
        model, data = build_model(config), SceneDataModule(config.data, seed)
        race = _Race(Scorer(model, data), pick_device())
        Trainer(
            **hardware.trainer_arguments(config.trainer),
            max_steps=config.trainer.max_steps,
            gradient_clip_val=config.optimizer.clip,
            callbacks=[race],
            barebones=True,
        ).fit(module_for(model, config, race.device), datamodule=data)
        rows.append({"seed": seed, **race.row})
    return rows


def start(given: argparse.Namespace) -> list[Row]:
    rows = []
    for words in (["--help"], ["train", "--help"]):
        times = [time.perf_counter()]
        for _ in range(5):
            subprocess.run([sys.executable, "-m", "mvba", *words], capture_output=True, check=True)
            times.append(time.perf_counter())
        median = statistics.median(b - a for a, b in itertools.pairwise(times))
        rows.append({"command": " ".join(["mvba", *words]), "ms": 1000 * median})
    return rows


def main() -> None:
    parts = {part.__name__: part for part in (start, steps, scaling, goals)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="the published data set; default: drawn scenes")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=list(VARIANTS))
    parser.add_argument("--compile", action="store_true", help="time torch.compile'd steps")
    parser.add_argument("--graph", action="store_true", help="use a CUDA graph in steps and goals")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    given, device = parser.parse_args(), pick_device()
    name = torch.cuda.get_device_name() if device == "cuda" else device
    precision = "bf16" if hardware.has_fast_bf16(device) else "fp32"
    print(f"{name}, {torch.get_num_threads()} threads, {precision}, torch {torch.__version__}")
    for part in given.only:
        table = pd.DataFrame(parts[part](given))
        print(f"\n{table.to_string(index=False, float_format='{:.1f}'.format)}", flush=True)


if __name__ == "__main__":
    main()
