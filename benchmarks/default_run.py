"""The processor time of `python train.py` in this checkout and in another, such as a release.

    git worktree add ../released d3c15a7
    python -m benchmarks.default_run ../released

A shared machine's speed drifts by a quarter within minutes. So both runs are started, and each is
paused while the other has a turn of two seconds.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_HERE = Path(__file__).parents[1]
_TURN_SECONDS = 2


def start_paused(checkout: Path, folder: Path) -> subprocess.Popen[bytes]:
    variables = {"WANDB_MODE": "disabled", "MVBA_CACHE": str(folder / "cache")}
    command = [sys.executable, "train.py", f"--out={folder / 'run'}"]
    process = subprocess.Popen(
        command, cwd=checkout, env=os.environ | variables, stdout=subprocess.DEVNULL
    )
    process.send_signal(signal.SIGSTOP)
    return process


def take_turn(process: subprocess.Popen[bytes]) -> float | None:
    """Returns the process's seconds of processor time, once it has ended."""
    before = os.times()
    process.send_signal(signal.SIGCONT)
    time.sleep(_TURN_SECONDS)
    process.send_signal(signal.SIGSTOP)
    if process.poll() is None:
        return None

    after = os.times()
    user = after.children_user - before.children_user
    return user + after.children_system - before.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description="Times the default run beside another checkout's.")
    parser.add_argument("other", type=Path, help="the folder of the other checkout")
    checkouts = {"other": parser.parse_args().other, "here": _HERE}
    with tempfile.TemporaryDirectory() as folder:
        running = {side: start_paused(path, Path(folder, side)) for side, path in checkouts.items()}
        while running:
            for side, process in list(running.items()):
                if (seconds := take_turn(process)) is None:
                    continue
                del running[side]
                scores = json.loads(Path(folder, side, "run/evaluation/summary.json").read_text())
                print(f"{side}: {seconds:.0f} s of processor time, fg_ari {scores['fg_ari']:.4f}")


if __name__ == "__main__":
    main()
