"""What a real GPU, a cluster or a notebook would meet, as far as a CPU can show it."""

import gc
import multiprocessing
import shutil
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import mvba
from datamodules import DataOptions, SceneDataModule
from mvba.config.options import TrainerOptions
from mvba.config.resolving import resolve
from mvba.nn.layers import resize
from mvba.runtime import hardware
from mvba.runtime.launcher import launch
from mvba.training import graphed, replay
from probing.device import exact_float32
from tests.support import TINY, assert_same_course, read

ONE_STEP = {"trainer.max_steps": 1}


@pytest.mark.slow
def test_a_compiled_loss_keeps_its_float32_parts_in_the_backward_pass(monkeypatch):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    dtypes = set()

    def backward(graph, _):
        products = [x for x in graph.graph.nodes if x.target == torch.ops.aten.mm.default]
        dtypes.update(node.meta["val"].dtype for node in products)
        return make_boxed_func(graph.forward)

    backend = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph.forward), bw_compiler=backward
    )
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: compile_(function, backend=backend))
    weight = torch.randn(4, 4, requires_grad=True)

    def loss(images, step):
        with torch.autocast("cpu", enabled=False):
            return {"loss": (images @ weight).square().mean()}

    module = mvba.MVBAModule({"trainer.compile": True}, TINY[1])
    module.model.loss = loss
    arguments = {"images": torch.randn(2, 4), "step": torch.tensor(0)}
    with torch.autocast("cpu", torch.bfloat16):
        losses = module.compute_losses(arguments)
    losses["loss"].backward()
    assert dtypes == {torch.float32}


@pytest.mark.slow
def test_a_graph_is_recorded_after_the_ordinary_steps_and_freed_with_its_run(monkeypatch):
    graphs = []
    ordinary_steps = []
    whole_step = graphed.whole_step

    def record(step, example):
        def stand_in(arguments):
            return whole_step(*step.args, arguments)

        graphs.append(weakref.ref(stand_in))
        return stand_in

    def counted(*arguments):
        ordinary_steps.append(len(graphs))
        return whole_step(*arguments)

    monkeypatch.setattr(graphed, "has_graphs", lambda _: True)
    monkeypatch.setattr(graphed, "whole_step", counted)
    monkeypatch.setattr(replay, "record", record)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    gc.disable()
    try:
        mvba.train(ONE_STEP, TINY[1])
        assert graphs[0]() is None
    finally:
        gc.enable()
    assert ordinary_steps == [0] * 6
    assert torch.backends.cudnn.benchmark, "the caller gets its own setting back"


def test_a_failed_capture_is_reported_by_its_cause(monkeypatch):
    def record(step, example):
        try:
            raise RuntimeError("a value was read on the host")
        finally:
            raise RuntimeError("capture_end: a previous error")

    monkeypatch.setattr(replay, "record", record)
    model = torch.nn.Linear(1, 1)
    with pytest.raises(replay.NotReplayable, match="read on the host"):
        replay.checked_replay(lambda _: {}, model, torch.optim.SGD(model.parameters()), [{}])


@pytest.mark.slow
def test_a_users_dataset_reaches_workers_that_are_not_forked():
    Path("mine.py").write_text(
        "import torch\nclass Grey(torch.utils.data.Dataset):\n"
        "    def __init__(self, split): self.split = split\n"
        "    def __len__(self): return 8\n"
        "    def __getitem__(self, index): return torch.full((3, 16, 16), index / 255)\n"
    )
    options = resolve({"data.dataset.class_path": "mine.py:Grey", "data.image_size": 16}).data
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        (batch,) = SceneDataModule(options).loader("train", [[2, 5]], workers=1)
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert batch.pixels[:, 0, 0, 0].tolist() == [2, 5]


def test_images_are_scaled_on_mps_as_elsewhere():
    class OnMps(torch.Tensor):
        is_mps = True

    images = torch.rand(1, 3, 64, 64)
    found = resize(images.as_subclass(OnMps), (16, 16)).as_subclass(torch.Tensor)
    torch.testing.assert_close(found, resize(images, (16, 16)))


def test_tf32_is_for_training_and_a_model_may_use_cudnn_flags_while_it_is_scored():
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    with hardware.tuned_process(tf32=True):
        assert matmul.fp32_precision == "tf32"
        with exact_float32():
            assert matmul.fp32_precision == "ieee"
            with torch.backends.cudnn.flags(enabled=False):
                assert not torch.backends.cudnn.enabled
    assert matmul.fp32_precision == before


@pytest.mark.slow
def test_the_owner_of_a_gpu_is_told_why_it_is_not_used(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(shutil, "which", lambda name: f"/bin/{name}" * (name == "nvidia-smi"))
    cli("train", *TINY, "--trainer.accelerator=cuda").refused("built without CUDA")
    done = cli("train", *TINY, "--trainer.accelerator=auto", "--trainer.max_steps=1").ok()
    assert "built without CUDA" in done.err


def test_the_workers_batches_fit_in_shared_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "_SHARED_MEMORY", tmp_path)
    data = DataOptions(batch_size=64, image_size=224)  # 12.8 MB in a batch
    workers = []
    for megabytes in (32, 64, 4096):
        monkeypatch.setattr(
            shutil, "disk_usage", lambda _, x=megabytes: SimpleNamespace(free=x << 20)
        )
        workers.append(hardware.loader_workers(TrainerOptions(threads=16), data))
    assert workers == [0, 1, 8]


@pytest.mark.parametrize(
    ("variables", "launcher"),
    [
        ({"JOB_NAME": "train"}, "srun"),
        ({"JOB_NAME": "bash"}, "lightning"),
        ({"JOB_NAME": "interactive"}, "lightning"),
        ({"JOB_NAME": "zsh", "PTY_WIN_ROW": "24"}, "lightning"),
    ],
)
def test_an_interactive_slurm_shell_is_one_process(monkeypatch, variables, launcher):
    for name, value in (variables | {"STEP_NUM_TASKS": "4", "PROCID": "0"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert launch().by == launcher


@pytest.mark.slow
def test_a_notebook_trains_on_two_devices(monkeypatch, trained):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    folder = mvba.train({"trainer.devices": 2}, TINY[1])
    assert read(folder / "run.json")["device"]["devices"] == 2
    assert_same_course(folder, trained, tolerance=1e-3)

    with pytest.raises(mvba.InputError, match="move it into a file"):
        mvba.train({"trainer.devices": 2, "model.loss": "__main__:Loss"}, TINY[1])
