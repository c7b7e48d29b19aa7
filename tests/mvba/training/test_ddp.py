import os
import signal
from pathlib import Path

import pandas as pd
import pytest

from tests.support import TINY, assert_same_run, read, wait_for

pytestmark = pytest.mark.slow
OPTIONS = [*TINY, "--data.image_size=64", "--data.test_scenes=45", "--trainer.max_steps=40"]
OPTIONS += ["--trainer.validate_every=20", "--optimizer.lr=1e-4"]


def test_two_processes_train_score_and_resume_as_one(cli, spawn):
    whole = spawn("train", *OPTIONS, "--trainer.devices=2", "--out", "two")
    out, error = whole.communicate()
    assert whole.returncode == 0 and out.count("Report:") == 1, error

    cli("evaluate", "two", "--out", "alone").ok()
    scores = pd.read_csv("two/evaluation/per_image.csv")
    assert scores["index"].tolist() == list(range(45))
    pd.testing.assert_frame_equal(scores, pd.read_csv("alone/per_image.csv"))

    # Ranks that saw the same scenes would not follow the loss of one process with the whole batch.
    cli("train", *OPTIONS, "--out", "one").ok()
    one, two = (pd.read_csv(f"{run}/metrics.csv")["train/loss"][:4] for run in ("one", "two"))
    pd.testing.assert_series_equal(one, two, rtol=1e-3)

    broken = spawn("train", *OPTIONS, "--trainer.devices=2", "--out", "broken")
    wait_for(Path("broken/checkpoints/last.ckpt").exists, broken)
    os.killpg(broken.pid, signal.SIGTERM)
    assert "Saved step" in broken.communicate()[1] and broken.returncode == 143
    resumed = spawn("train", "--resume", "broken")
    error = resumed.communicate()[1]
    assert resumed.returncode == 0, error
    assert_same_run("two", "broken")
    assert read("broken/run.json")["starts"][1]["step"] > 0
