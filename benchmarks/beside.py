"""Times commands of this checkout beside those of another, such as an earlier release.

    git worktree add ../released 10ead9d
    python -m benchmarks.beside ../released

The two take turns, on one thread. A figure is the median of the processor's seconds, which other
work on the machine disturbs less than it does the clock's.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

_HERE = Path(__file__).parents[1]
_FEW_STEPS = 3
_MORE_STEPS = 23


def processor_seconds(checkout: Path, cache: Path, *words: str) -> float:
    """Runs one `mvba` command of a checkout, into a folder of its own."""
    variables = {"OMP_NUM_THREADS": "1", "WANDB_MODE": "disabled", "MVBA_CACHE": str(cache)}
    before = os.times()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "mvba", *words, f"--out={folder}/out"]
        environment = os.environ | variables
        subprocess.run(command, cwd=checkout, env=environment, capture_output=True, check=True)
    after = os.times()
    user = after.children_user - before.children_user
    return user + after.children_system - before.children_system


def release_step(checkout: Path, cache: Path, precision: str = "auto") -> float:
    """Returns the seconds of one step, from a short run and a longer one,
    so that start-up cancels.
    """
    run = ["train", "--config=release", "--trainer.threads=1", "--trainer.accelerator=cpu"]
    run += ["--data.val_scenes=2", "--data.test_scenes=2", f"--trainer.precision={precision}"]
    short = processor_seconds(checkout, cache, *run, f"--trainer.max_steps={_FEW_STEPS}")
    long = processor_seconds(checkout, cache, *run, f"--trainer.max_steps={_MORE_STEPS}")
    return (long - short) / (_MORE_STEPS - _FEW_STEPS)


def release_step_fp32(checkout: Path, cache: Path) -> float:
    return release_step(checkout, cache, "fp32")


def evaluation(checkout: Path, cache: Path) -> float:
    return processor_seconds(checkout, cache, "evaluate", "mvba-full")


def probe_analysis(checkout: Path, cache: Path) -> float:
    return processor_seconds(checkout, cache, "probe", "--backbone=facebook/dinov2-small")


def main() -> None:
    order = (release_step, release_step_fp32, evaluation, probe_analysis)
    parts = {part.__name__: part for part in order}
    parser = argparse.ArgumentParser(description="Times this checkout beside another.")
    parser.add_argument("other", type=Path, help="the folder of the other checkout")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cache", type=Path, default=Path("runs/beside"), help="is kept")
    given = parser.parse_args()
    checkouts = {"other": given.other, "here": _HERE}
    rows = {}
    for name in given.only:
        times: dict[str, list[float]] = {side: [] for side in checkouts}
        for side in list(checkouts) * given.repeats:
            cache = given.cache.resolve() / side / name
            if not cache.exists():
                parts[name](checkouts[side], cache)  # fills it
                cache.mkdir(parents=True, exist_ok=True)  # in case it stored nothing
            times[side].append(parts[name](checkouts[side], cache))
        rows[name] = {side: statistics.median(seconds) for side, seconds in times.items()}
    table = pd.DataFrame(rows).T
    table["times as fast"] = table["other"] / table["here"]
    print(table.to_string(float_format="{:.2f}".format))


if __name__ == "__main__":
    main()
