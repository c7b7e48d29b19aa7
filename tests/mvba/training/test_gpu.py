"""These need CUDA. `.ci/run` also runs them on a simulated device, where it has one."""

import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

import mvba
import probing
from datamodules.vocabulary import COLOURS
from mvba.building.build import build_predictor
from mvba.config.resolving import resolve
from mvba.optim import Optimizer
from mvba.study import launch
from mvba.training import graphed
from probing.device import exact_float32
from tests.support import (
    FIXTURES,
    LEVEL,
    ROOT,
    SMALL_PROBE,
    TINY,
    TINY_RUN,
    InProcess,
    assert_same_course,
    read,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]
ON_GPU = ["--trainer.accelerator=cuda"]
CHECKS = 3  # replays in the graph's check, at each start
# Studies train what other configs do.
STUDIES = ("controls", "power_law", "table1", "paper_", "slots_or", "slot_rivals")
CONFIGS = [file.stem for file in sorted(ROOT.glob("configs/*.yaml"))]
CONFIGS = [name for name in CONFIGS if not name.startswith((*STUDIES, "scorecard"))]


@pytest.fixture
def replays(monkeypatch):
    """Gets an entry each time a CUDA graph is replayed."""
    calls = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: calls.append(1) or replay(g))
    return calls


def small(config, tiny_vit):
    """The options of a shipped config at a tiny size, on the GPU."""
    model = resolve({}, config).model
    is_tiny_too = model.architecture.class_path in ("fast", "photos")
    options = ["--config", config, *(TINY if is_tiny_too else TINY_RUN), *ON_GPU]
    if model.architecture.class_path == "paper":
        options += ["--model.width=8", "--model.binding_width=8"]
    if model.backbone:
        options += [f"--model.backbone={tiny_vit}", "--data.image_size=32"]
    if config == "photos_fine":  # the shipped weights are for another backbone
        options += ["--trainer.init_from=null"]
    if config == "video":
        options += ["--data.frames=2", "--data.test_scenes=1", "--data.val_scenes=1"]
    if config in ("tetrominoes", "outlines", "synchrony", "slot_attention_small"):
        options += ["--data.image_size=32"]
    if config == "dinosaur":
        options += ["--model.decoder_width=16"]
    return options


@pytest.mark.parametrize("config", CONFIGS)
def test_each_shipped_config_trains_with_a_graph(config, cli, tiny_vit, replays):
    done = cli("train", *small(config, tiny_vit), "--trainer.max_steps=2", "--out=run").ok()
    assert done.err == "" and len(replays) == CHECKS + 2
    assert 0 <= read("run/evaluation/summary.json")["mbo"] <= 1


@pytest.mark.parametrize("compiled", ["false", "true"], ids=["eager", "compiled"])
def test_a_gpu_run_scores_alike_and_goes_on_on_the_cpu(compiled, cli):
    cli("train", *TINY, *ON_GPU, "--trainer.compile", compiled, "--out", "run").ok()
    cli("evaluate", "run", "--device=cpu", "--out", "cpu").ok()
    on_gpu = read("run/evaluation/summary.json")["mse"]
    assert read("cpu/summary.json")["mse"] == pytest.approx(on_gpu, rel=1e-2)
    cli("train", "--resume", "run", *TINY, "--trainer.compile=false", "--trainer.max_steps=8").ok()
    devices = [start["device"]["accelerator"] for start in read("run/run.json")["starts"]]
    assert devices == ["cuda", "cpu"]


def test_a_cpu_run_goes_on_on_the_gpu(cli, trained, replays):
    shutil.copytree(trained, "run")
    cli("train", "--resume", "run", *ON_GPU, "--trainer.max_steps=8").ok()
    assert pd.read_csv("run/metrics.csv")["step"].tolist() == [2, 4, 6, 8]
    assert len(replays) == CHECKS + 2


@pytest.mark.parametrize("recipe", ["fast", "paper", "photos"])
def test_a_step_never_waits_for_the_gpu(recipe, tiny_vit):
    on_patches = {"model.backbone": str(tiny_vit)} if recipe == "photos" else {}
    config = resolve({"data.image_size": 32, **on_patches}, recipe)
    model = build_predictor(config).cuda()
    optimizer = Optimizer(model, config.optimizer)
    inputs = model.inputs_for(torch.rand(2, 3, 32, 32).cuda())
    try:
        for mode in ("default", "error"):  # the first step sets things up
            torch.cuda.set_sync_debug_mode(mode)
            step = torch.full((), 1, device="cuda")
            with torch.autocast("cuda", torch.bfloat16):
                loss = model.loss(inputs, step)["loss"]
            loss.backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("config", ["fast", "paper", "fast_without_priors", "photos"])
def test_a_replayed_run_equals_an_ordinary_one_across_a_resume(config, cli, tiny_vit, replays):
    """With a rising rate, new scenes and noise. Each would show if it were frozen."""
    level = LEVEL if config == "fast" else [x for x in LEVEL if "cost_ramp" not in x]
    run = ["train", *small(config, tiny_vit), *level, "--seed=3", "--trainer.validate_every=99"]
    cli(*run, "--trainer.max_steps=8", "--trainer.cuda_graph=false", "--out=ordinary").ok()
    assert not replays
    cli(*run, "--trainer.max_steps=4", "--data.workers=1", "--out=replayed").ok()
    cli("train", "--resume=replayed", "--trainer.max_steps=8", "--data.workers=0").ok()
    assert len(replays) == 2 * CHECKS + 8
    assert_same_course("ordinary", "replayed", tolerance=5e-3)


@pytest.mark.parametrize("recipe", ["fast", "release"])
def test_the_graph_passes_its_check_at_full_size_in_bf16(recipe, cli, replays):
    brief = ["--trainer.max_steps=5", "--data.test_scenes=20", "--data.train_scenes=100"]
    cli("train", "--config", recipe, *brief, "--trainer.precision=bf16", "--out=run").ok()
    assert len(replays) == CHECKS + 5


def test_the_graph_passes_its_check_in_bf16(cli, replays):
    given = ["--trainer.precision=bf16", "--trainer.max_steps=2"]
    cli("train", *TINY, *ON_GPU, *given, "--out=run").ok()
    assert len(replays) == CHECKS + 2


@pytest.mark.parametrize("rate", ["adam_rate", "muon_rate"])
def test_a_rate_that_is_baked_into_the_graph_fails_its_check(rate, cli, monkeypatch, replays):
    whole_step = graphed.whole_step
    first_rate = []

    def baked(model, optimizer, bf16, arguments):
        if not first_rate:
            first_rate.append(arguments[rate].clone())
        if torch.cuda.is_current_stream_capturing():
            arguments = arguments | {rate: first_rate[0]}
        return whole_step(model, optimizer, bf16, arguments)

    monkeypatch.setattr(graphed, "whole_step", baked)
    done = cli("train", *TINY, *ON_GPU, "--trainer.max_steps=2", "--out=run").ok()
    assert "differs from an ordinary one in the weights" in done.err and len(replays) == 2


def test_training_goes_on_after_a_real_capture_fails(cli, replays):
    Path("idea.py").write_text(
        "import torch\nclass Waits(torch.nn.Module):\n    replayable = True\n"
        "    def forward(self, x, alpha):\n        return x * alpha * (x.sum().item() != 0.5)\n"
    )
    done = cli("train", *TINY, *ON_GPU, "--model.enhancement=idea.py:Waits", "--out=run").ok()
    assert "could not be recorded" in done.err and not replays


@pytest.mark.parametrize("name", ["Net", "Replayable", "OwnLoss"])
def test_a_users_own_model_trains_and_is_scored(name, cli, replays):
    model = f"--model.architecture={FIXTURES / 'custom_models.py'}:{name}"
    cli("train", *TINY, *ON_GPU, model, "--out=run").ok()
    assert len(replays) == (CHECKS + 6 if name == "Replayable" else 0)
    net = mvba.load("run", allow_imports=True).net.cuda()
    folder = mvba.evaluate(net, config=TINY[1], out="e")
    assert read(folder / "summary.json") == pytest.approx(read("run/evaluation/summary.json"))
    assert next(net.parameters()).is_cuda


def test_a_baseline_is_scored_by_name(cli):
    for device in ("cpu", "cuda"):
        cli("evaluate", "colour_k_means", *TINY, f"--device={device}", f"--out={device}").ok()
    assert read("cuda/summary.json") == pytest.approx(read("cpu/summary.json"), abs=0.02)


def test_a_studys_cells_share_the_gpu(cli, monkeypatch, replays):
    """They run in this process here, since a simulated device does not reach a new one."""
    devices = []

    def start(command, env, **_):
        devices.append(env["CUDA_VISIBLE_DEVICES"])
        return InProcess(command)

    monkeypatch.setattr(launch, "Popen", start)
    arms = ["--study.arms=baseline,full", "--seeds=1", "--study.shifts=textures"]
    cli("study", *TINY, *ON_GPU, *arms, "--trainer.max_steps=2", "--out=s").ok()
    assert len(devices) == 2 and len(replays) == 2 * (CHECKS + 2)
    assert len(pd.read_csv("s/seeds.csv")) == 2


def test_scoring_the_default_model_needs_under_a_gibibyte(cli):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    few = ["--data.test_scenes=110", "--data.train_scenes=4", "--data.val_scenes=2"]
    cli("evaluate", "mvba-full", *few, "--device=cuda", "--out=e").ok()
    assert 2**24 < torch.cuda.max_memory_allocated() - before < 2**30


def test_exact_float32_works_beside_the_newer_settings():
    convolutions = torch.backends.cudnn.conv
    before = convolutions.fp32_precision
    convolutions.fp32_precision = "ieee"  # which differs from that of recurrent layers
    try:
        with exact_float32():
            assert torch.backends.cuda.matmul.fp32_precision == "ieee"
        assert convolutions.fp32_precision == "ieee"
    finally:
        convolutions.fp32_precision = before


@pytest.mark.parametrize(
    ("task", "table", "score"),
    [
        ("objects", "layers", "conjunction_share"),
        ("pairs", "pairs", "auc"),
        ("ladder", "ladder", "auc"),
        ("patches", "patches", "auc"),
        ("captions", "captions", "accuracy"),
    ],
)
def test_each_probe_task_agrees_with_the_cpu(task, table, score):
    model = runpy.run_path(str(FIXTURES / "release_2/dual.py"))["DualEncoder"]()
    options = SMALL_PROBE | {"variants": ["original"], "patch_images": 10, "caption_trials": 8}
    if task in ("ladder", "captions"):
        options |= {"image_size": 64, "colours": list(COLOURS), "caption_objects": [2]}
    on_cpu, on_gpu = (
        getattr(probing.probe(model, device=device, tasks=[task], **options), table)[score]
        for device in ("cpu", "cuda")
    )
    pd.testing.assert_series_equal(on_gpu, on_cpu, atol=0.02)


class Answering(nn.Module):
    """Random scores for up to nine answers, from the image and the length of the prompt."""

    def __init__(self):
        super().__init__()
        self.vision = nn.Sequential(nn.Conv2d(3, 8, 5, 4), nn.ReLU())
        self.head = nn.Linear(8, 9)

    def forward(self, images):
        return self.head(self.vision(images).amax((2, 3)))

    def score(self, images, prompts, answers):
        features = self.vision(images).amax((2, 3))
        return self.head(features * len(prompts[0]))[:, : len(answers)]


@pytest.mark.parametrize(
    ("task", "score"),
    [
        ("properties", "score"),
        ("erasure", "energy"),
        ("questions", "accuracy"),
        ("interchange", "source"),
    ],
)
def test_each_task_on_slots_and_on_use_agrees_with_the_cpu(task, score, trained, monkeypatch):
    monkeypatch.setattr("probing.measures.properties._VALIDATE_EVERY", 1)
    model = mvba.load(trained) if task == "properties" else Answering()
    options = {"tasks": [task], "image_size": 32, "property_scenes": 20, "erasure_scenes": 8}
    options |= {"question_trials": 2, "interchange_trials": 2, "property_steps": 2, "cache": None}
    on_cpu, on_gpu = (
        getattr(probing.probe(model, device=device, **options), task)[score]
        for device in ("cpu", "cuda")
    )
    pd.testing.assert_series_equal(on_gpu, on_cpu, atol=0.05)


def test_clips_score_alike(cli, trained):
    for device in ("cpu", "cuda"):
        options = ["--video", "--data.test_scenes=1", f"--device={device}", f"--out={device}"]
        cli("evaluate", trained, *options).ok()
    assert read("cuda/summary.json") == pytest.approx(read("cpu/summary.json"), abs=0.02)
