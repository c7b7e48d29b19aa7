"""Runs the GPU tests, and then the speed benchmark as it is, as a CUDA graph and compiled."""

import subprocess
import sys

import torch

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("no CUDA device is available")
    commands = [
        ["pytest", "-m", "gpu"],
        ["benchmarks.speed", *sys.argv[1:]],
        ["benchmarks.speed", "--only", "steps", "--graph"],
        ["benchmarks.speed", "--only", "steps", "--variants", "full", "--compile"],
    ]
    sys.exit(any([subprocess.call([sys.executable, "-m", *c]) for c in commands]))  # noqa: C419
