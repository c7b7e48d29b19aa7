"""Kills a training run 50 times, and compares it with an unbroken one."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch

_SMALL = "--data.image_size=32 --data.batch_size=4 --data.test_scenes=50 --data.val_scenes=20"
_SMALL += " --trainer.checkpoint_every=3 --trainer.validate_every=40 --trainer.log_every=5"
_SMALL += " --trainer.threads=1 --trainer.accelerator=cpu --wandb.mode=disabled"


def _changed(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


def kill_once(command: list[str], run: Path, draws: random.Random) -> bool:
    """Kills the run soon after its next checkpoint. Returns whether that cut a write short."""
    last = run / "checkpoints/last.ckpt"
    before = _changed(last)
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while _changed(last) == before and process.poll() is None:
        time.sleep(0.01)
    if draws.random() < 0.4:
        while not any(last.parent.glob(".*.partial")) and process.poll() is None:
            os.sched_yield()
    else:
        time.sleep(draws.uniform(0, 0.3))
    if process.poll() is not None:
        sys.exit(f"the run ended by itself, with status {process.returncode}")
    process.kill()
    process.wait()
    return any(last.parent.glob(".*.partial"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills = parser.parse_args().kills
    draws = random.Random(0)
    train = [sys.executable, "-m", "mvba", "train", *_SMALL.split()]
    train += [f"--trainer.max_steps={20 * kills}", "--out"]
    with tempfile.TemporaryDirectory() as folder:
        runs = [Path(folder, name) for name in ("killed", "unbroken")]
        cut = sum(kill_once([*train, str(runs[0])], runs[0], draws) for _ in range(kills))
        for run in runs:
            subprocess.run([*train, str(run)], stdout=subprocess.DEVNULL, check=True)
        a, b = (torch.load(run / "checkpoints/last.ckpt")["state_dict"] for run in runs)
        starts = [
            start["step"] for start in json.loads((runs[0] / "run.json").read_text())["starts"]
        ]
        first, second = (
            pd.read_csv(run / "metrics.csv", dtype=str).drop(columns="train/images_per_second")
            for run in runs
        )
        checks = {
            "same weights": all(torch.equal(a[key], b[key]) for key in a),
            "same metrics.csv": first.equals(second),
            "every start further on": starts == sorted(set(starts)) and len(starts) == kills + 1,
        }
    print(f"{kills} kills, {cut} during a write: {checks}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
