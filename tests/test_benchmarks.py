"""The benchmarks' own logic."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks import gpu, power_law
from mvba.study.published import loss_by_epoch
from tests.support import ROOT, read


@pytest.mark.slow
def test_a_default_step_keeps_to_its_operations(cli):
    gauge = [f"--trainer.callbacks={ROOT}/benchmarks/gauges.py:Operations"]
    gauge += ["--trainer.callbacks.init_args.out=found.json", "--trainer.accelerator=cpu"]
    brief = [f"--data.{name}_scenes=2" for name in ("val", "test")] + ["--data.train_scenes=16"]
    cli(
        "train", *gauge, *brief, "--trainer.max_steps=3", "--trainer.precision=fp32", "--out=r"
    ).ok()
    assert 1000 < read("found.json")["operations"] <= 1600


def test_gpu_work_keeps_each_result_and_goes_on_with_the_rest(tmp_path):
    (tmp_path / "part.py").write_text("import os, sys\nprint('ran')\nos.stat(sys.argv[1])\n")
    commands = {"first": ["part", "missing"], "second": ["part", "part.py"]}
    assert not gpu.work_through(commands, tmp_path / "out", 10)
    assert [x["state"] for x in read("out/results.json").values()] == ["failed", "passed"]
    (tmp_path / "missing").touch()
    assert gpu.work_through(commands, tmp_path / "out", 10)
    assert (tmp_path / "out/second.log").read_text() == "ran\n"


@pytest.mark.parametrize("logged", [range(25, 1201, 25), [100, 130, 500, 990, 1000, 1010]])
def test_an_epoch_is_the_mean_of_its_steps_and_a_part_of_one_is_left_out(tmp_path, logged):
    losses = np.random.RandomState(0).rand(logged[-1])
    means = [part.mean() for part in np.split(losses, logged[:-1])]
    pd.DataFrame({"step": logged, "train/loss": means}).to_csv(tmp_path / "metrics.csv")
    expected = {1: losses[:500].mean(), 2: losses[500:1000].mean()}
    assert loss_by_epoch(tmp_path).to_dict() == pytest.approx(expected)


def test_probe_changes_pair_by_seed_as_scipy_does():
    draws = np.random.RandomState(0)
    layers = [*power_law.DECODED.items(), ("full", "slot_attention")]
    scores = {key: pd.Series(draws.randn(6) - 2, range(100, 106)) for key in layers}
    scores["baseline", "slot_attention"].pop(101)
    found = power_law.probe_changes(pd.concat(scores).sort_index().to_frame("share"))["share"]
    after = scores.pop(("full", "what"))
    for key, before in scores.items():
        interval = stats.ttest_rel(after[before.index], before).confidence_interval()
        figures = [float(x) for x in re.findall(r"[-+][\d.]+", found[", ".join(key)])]
        assert figures == pytest.approx([(after - before).mean(), *interval], abs=6e-4)
