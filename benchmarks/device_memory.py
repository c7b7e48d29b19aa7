"""The most device memory that a short run of each config allocates, with its evaluation.

The test set has more scenes than one scoring batch, so a longer run needs only room for its data.
"""

import argparse
import tempfile
from contextlib import redirect_stdout
from io import StringIO

import torch

import mvba

_BRIEF = {
    "trainer.accelerator": "cuda",
    "trainer.max_steps": 2,
    "data.train_scenes": 32,
    "data.val_scenes": 4,
    "wandb.mode": "disabled",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=["fast", "textured", "clevrtex"])
    parser.add_argument("--test_scenes", type=int, default=110)
    parser.add_argument("--precision", default="auto")
    given = parser.parse_args()
    settings = _BRIEF | {
        "data.test_scenes": given.test_scenes,
        "trainer.precision": given.precision,
    }
    for config in given.configs:
        torch.cuda.reset_peak_memory_stats()
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
            mvba.train(settings, config=config, out=folder)
        print(f"{config}: {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
