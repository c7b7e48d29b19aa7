"""What several test files need."""

import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
FIXTURES = ROOT / "tests" / "fixtures"
TINY = ["--config", str(FIXTURES / "tiny.yaml")]
TINY_RUN = ["--config", str(FIXTURES / "tiny_run.yaml")]  # without the arguments of `fast`
# A short run whose course does not depend on its length, with every step logged.
LEVEL = ["--optimizer.decay=0", "--optimizer.warmup_steps=50", "--model.cost_ramp=20"]
LEVEL += ["--trainer.log_every=1"]
SMALL_PROBE = {"image_size": 32, "colours": ["red", "green", "blue", "cyan"], "single_images": 144}
SMALL_PROBE |= {"bags": 9, "layouts": 4, "pair_steps": 10, "surrogates": 1, "mlp": False}
SMALL_PROBE_FLAGS = [f"--{key}={json.dumps(value)}" for key, value in SMALL_PROBE.items()]


def read(path):
    return json.loads(Path(path).read_text())


def snapshot(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: path.read_bytes() for path in files}


def wait_for(condition, process, pause=0.005):
    deadline = time.monotonic() + 240
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)


def assert_same_run(first, second):
    a, b = (torch.load(Path(run, "checkpoints/last.ckpt"))["state_dict"] for run in (first, second))
    assert a.keys() == b.keys()
    assert all(torch.equal(a[key], b[key]) for key in a)
    for name in ("metrics.csv", "evaluation/per_image.csv"):
        a, b = (pd.read_csv(Path(run, name), dtype=str) for run in (first, second))
        free = {"columns": ["train/images_per_second", "file"], "errors": "ignore"}
        pd.testing.assert_frame_equal(a.drop(**free), b.drop(**free))


def assert_same_course(first, second, tolerance):
    a, b = (pd.read_csv(Path(run, "metrics.csv")) for run in (first, second))
    for key in ("step", "lr", "train/loss", "train/error"):
        np.testing.assert_allclose(a[key], b[key], rtol=tolerance, err_msg=key)


def planted(seed, noise, interaction, per_class=45, dim=32, classes=(4, 3), effect=1.0):
    """Features = colour effect + shape effect + an interaction + noise, each with that spread."""
    draws = np.random.RandomState(seed)
    colour, shape = np.indices(classes).reshape(2, -1).repeat(per_class, 1)
    x = effect * (draws.randn(classes[0], dim)[colour] + draws.randn(classes[1], dim)[shape])
    x = x + interaction * draws.randn(*classes, dim)[colour, shape] + noise * draws.randn(*x.shape)
    return x, {"colour": colour, "shape": shape}


class InProcess:
    """Stands in for the `Popen` of `python -m mvba`."""

    def __init__(self, command, **_):
        from mvba.cli import main

        self.returncode = main(command[3:])

    def poll(self):
        return self.returncode
