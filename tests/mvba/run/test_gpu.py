import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import mvba
import probing
from mvba.checkpoint import build_model
from mvba.config.reading import build, find_config, read_settings
from mvba.model.objective import objective
from mvba.optimizer import Optimizer
from tests.support import LEVEL, SMALL_PROBE, TINY, assert_same_course, read

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]
ON_GPU = ["--trainer.accelerator=cuda", "--trainer.precision=auto"]


@pytest.mark.parametrize("compiled", ["false", "true"], ids=["eager", "compiled"])
def test_a_gpu_run_scores_alike_and_goes_on_on_the_cpu(compiled, cli):
    cli("train", *TINY, *ON_GPU, "--trainer.compile", compiled, "--out", "run").ok()
    cli("evaluate", "run", "--device=cpu", "--out", "cpu").ok()
    assert read("cpu/summary.json")["mse"] == pytest.approx(
        read("run/evaluation/summary.json")["mse"], rel=1e-2
    )
    cli("train", "--resume", "run", *TINY, "--trainer.compile=false", "--trainer.max_steps=8").ok()


def test_a_cpu_run_goes_on_on_the_gpu(cli, trained):
    shutil.copytree(trained, "run")
    cli("train", "--resume", "run", *ON_GPU, "--trainer.max_steps=8").ok()
    assert pd.read_csv("run/metrics.csv")["step"].tolist() == [2, 4, 6, 8]


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_a_step_never_waits_for_the_gpu(recipe):
    config = build(read_settings(find_config(recipe)))
    model = build_model(config).cuda()
    optimizer, images = Optimizer(model, config.optimizer), torch.randn(4, 3, 64, 64).cuda()
    jitter = torch.rand(4, 256).cuda() if config.experimental.pixels else None
    try:
        for mode in ("default", "error"):  # the first step sets things up
            torch.cuda.set_sync_debug_mode(mode)
            with torch.autocast("cuda", torch.bfloat16):
                loss = objective(model, images, jitter, 1.0)["loss"]
            loss.backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("recipe", ["fast", "paper", "slot_attention"])
def test_a_replayed_run_equals_an_ordinary_one_across_a_resume(recipe, cli):
    """With a rising rate, a ramp, new scenes and noise: each would show if it were frozen."""
    run = ["train", "--config", recipe, *TINY, "--trainer.accelerator=cuda", *LEVEL, "--seed=3"]
    cli(*run, "--trainer.max_steps=16", "--trainer.cuda_graph=false", "--out=ordinary").ok()
    said = cli(*run, "--trainer.max_steps=8", "--data.workers=2", "--out=replayed").ok().err
    said += cli("train", "--resume=replayed", "--trainer.max_steps=16", "--data.workers=0").ok().err
    assert "CUDA graph" not in said
    assert_same_course("ordinary", "replayed", tolerance=5e-3)


@pytest.mark.parametrize("recipe", ["fast", "release"])
def test_the_graph_passes_its_check_at_full_size_in_bf16(recipe, cli):
    brief = ["--trainer.max_steps=5", "--data.test_scenes=20", "--data.train_scenes=100"]
    assert "CUDA graph" not in cli("train", "--config", recipe, *brief, "--out=run").ok().err


def test_training_goes_on_after_a_real_capture_fails(cli):
    Path("idea.py").write_text(
        "import torch\nclass Waits(torch.nn.Module):\n    replayable = True\n"
        "    def forward(self, x, alpha):\n        return x * alpha * (x.sum().item() != 0.5)\n"
    )
    done = cli("train", *TINY, *ON_GPU, "--model.enhancement=idea.py:Waits", "--out=run").ok()
    assert "could not be recorded" in done.err


def test_probing_agrees_with_the_cpu(trained):
    a, b = (
        probing.probe(mvba.load(trained), device=d, **SMALL_PROBE).layers for d in ("cpu", "cuda")
    )
    assert a["conjunction_share"][0] == pytest.approx(b["conjunction_share"][0], abs=1e-3)
