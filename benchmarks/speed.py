"""Operations, host time, step time, evaluation time and the time to a good model.

Each figure is from a real `mvba` process, with its data, clipping, callbacks and logging.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from mvba.nn.variants import VARIANTS
from mvba.runtime import hardware
from probing.device import pick_device

Row = dict[str, Any]
_GAUGES = Path(__file__).with_name("gauges.py")


def seconds(*words: object) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", "mvba", *map(str, words)]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def gauged(gauge: str, settings: Row, recipe: str = "fast", **arguments: int) -> Row:
    """Returns what that callback of gauges.py finds in a run. The test at its end is cut short."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "figures.json")
        entry = {"class_path": f"{_GAUGES}:{gauge}", "init_args": {"out": str(out), **arguments}}
        usual = {"data.test_scenes": 4, "trainer.validate_every": 10**6, "wandb.mode": "offline"}
        settings = usual | settings | {"trainer.callbacks": [entry]}
        Path(folder, "run.yaml").write_text(json.dumps(settings))
        seconds("train", f"--config={recipe}", f"--config={folder}/run.yaml", f"--out={folder}/run")
        return dict(json.loads(out.read_text()))


def step_cost(given: argparse.Namespace, settings: Row, recipe: str = "fast") -> Row:
    count = 500 if pick_device() == "cuda" else 50 if recipe == "fast" else 5
    usual = {"trainer.compile": given.compile, "trainer.cuda_graph": given.graph}
    usual["trainer.max_steps"] = count + count // 2
    return gauged("Clock", usual | settings, recipe, skip=count // 2)


def operations(given: argparse.Namespace) -> list[Row]:
    settings = {"trainer.max_steps": 3, "trainer.cuda_graph": False}
    return [
        {"precision": name, **gauged("Operations", settings | {"trainer.precision": name})}
        for name in ("fp32", "bf16")
    ]


def host(given: argparse.Namespace) -> list[Row]:
    """Times the host's share of a step, once each scene has been generated or read.

    On a GPU that is done before the first step.
    """
    settings = {"trainer.max_steps": 4500, "trainer.checkpoint_every": 10**6}
    settings |= {"trainer.cuda_graph": False}
    few_scenes = {"data.train_scenes": 160, "data.val_scenes": 4, "trainer.max_steps": 1500}
    runs = {"fast": settings, "photos": settings | few_scenes}
    return [
        {"recipe": recipe, "host ms": gauged("HostClock", own, recipe, skip=500)["ms"]}
        for recipe, own in runs.items()
    ]


def health(given: argparse.Namespace) -> list[Row]:
    settings = {"trainer.max_steps": 75, "trainer.accelerator": "cpu"}
    return [gauged("HealthClock", settings, skip=25)]


def evaluation(given: argparse.Namespace) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        times = [seconds("evaluate", "mvba-full", f"--out={folder}") for _ in range(3)]
    return [{"command": "mvba evaluate mvba-full", "s": statistics.median(times)}]


def steps(given: argparse.Namespace) -> list[Row]:
    return [
        {"variant": name, "recipe": recipe, **step_cost(given, {"model.variant": name}, recipe)}
        for name in given.variants
        for recipe in ("fast", "paper")
    ]


def scaling(given: argparse.Namespace) -> list[Row]:
    cases: dict[str, Row] = {
        "default": {},
        "endless": {"data.train_scenes": None},
        "4 x pixels": {"data.image_size": 128},
        "2 x slots": {"model.slots": 10},
        **({"stored": {"data.root": given.root}} if given.root else {}),
    }
    return [{"case": name, **step_cost(given, settings)} for name, settings in cases.items()]


def goals(given: argparse.Namespace) -> list[Row]:
    settings = {"data.root": given.root, "trainer.cuda_graph": given.graph}
    settings["trainer.validate_every"] = 25
    return [{"seed": n, **gauged("Race", settings | {"seed": n})} for n in range(given.seeds)]


def start(given: argparse.Namespace) -> list[Row]:
    return [
        {"command": words, "s": statistics.median(seconds(*words.split()) for _ in range(5))}
        for words in ("--help", "train --help")
    ]


def main() -> None:
    order = (operations, host, health, steps, evaluation, start, scaling, goals)
    parts = {part.__name__: part for part in order}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="the published data set; default: synthetic scenes")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=list(VARIANTS))
    parser.add_argument("--compile", action="store_true", help="time torch.compile'd steps")
    parser.add_argument("--graph", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    given = parser.parse_args()
    device = pick_device()
    name = torch.cuda.get_device_name() if device == "cuda" else device
    precision = "bf16" if hardware.has_fast_bf16(device) else "fp32"
    print(f"{name}, {torch.get_num_threads()} threads, {precision}, torch {torch.__version__}")
    for part in given.only:
        table = pd.DataFrame(parts[part](given))
        print(f"\n{table.to_string(index=False, float_format='{:.2f}'.format)}", flush=True)


if __name__ == "__main__":
    main()
