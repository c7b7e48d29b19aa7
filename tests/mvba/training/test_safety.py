"""A run says when it is unwell, and loses or mixes nothing."""

import errno
import fcntl
import multiprocessing
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from datamodules import DataOptions, SceneDataModule
from datamodules.order import Order
from mvba.callbacks import health
from mvba.runtime.launcher import launch
from tests.datamodules.readers.writers import WRITERS, drawn, save
from tests.support import TINY, assert_same_run, read


@pytest.mark.slow
def test_health_figures_are_right(cli):
    Path("watch.py").write_text(
        "import lightning, torch\nclass Watch(lightning.Callback):\n"
        "    def on_before_optimizer_step(self, trainer, module, optimizer):\n"
        "        flat = torch.cat([p.grad.flatten() for p in module.parameters()])\n"
        "        print('norm', flat.norm().item())\n"
    )
    given = [
        "--trainer.callbacks=watch.py:Watch",
        "--trainer.accumulate=2",
        "--model.cost_ramp=1",
    ]
    out = cli("train", *TINY, *given, "--out=run").ok().out
    norms = [float(line.split()[1]) for line in out.splitlines() if line.startswith("norm")]
    rows = pd.read_csv("run/metrics.csv")
    np.testing.assert_allclose(
        rows["train/grad_norm"], np.reshape(norms, (3, 2)).mean(1), rtol=1e-4
    )
    terms = rows["train/error"] + 0.15 * rows["train/segment_cost"] + 0.1 * rows["train/blur_cost"]
    np.testing.assert_allclose(rows["train/loss"][1:], terms[1:], rtol=1e-5)
    np.testing.assert_allclose(rows["lr_muon"], 5 * rows["lr"])
    assert (rows["train/images_per_second"] > 0).all() and rows["train/slots_used"].between(
        0, 3
    ).all()
    assert rows["val/alpha_what_median"].dropna().between(1, 3).all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--model.segment_cost=100"], "slots have collapsed"),
        (["--optimizer.lr=1e-9"], "stays at the mean image's"),
        (["--trainer.init_from=mvba-full", "--optimizer.lr=1e-9", "--model.slots=5"], None),
    ],
)
@pytest.mark.slow
def test_a_run_that_learns_no_objects_gets_one_warning(options, words, cli, monkeypatch):
    monkeypatch.setattr(health, "_FROM_STEP", 30 if words else 8)
    monkeypatch.setattr(health, "_WINDOW", 6)
    usual = [f"--data.{name}_scenes=4" for name in ("val", "test")] + ["--data.train_scenes=40"]
    usual = TINY if words else [*usual, "--data.batch_size=4", "--trainer.log_every=2"]
    brief = [f"--trainer.max_steps={40 if words else 12}", "--trainer.validate_every=100"]
    said = cli("train", *usual, *brief, *options, "--out=run").ok().err
    assert said.count("\n") == bool(words) and (words or "") in said


@pytest.mark.parametrize(("folder", "workers"), [("images", 0), ("masks", 1)])
@pytest.mark.slow
def test_a_file_damaged_in_mid_run_is_named_and_the_run_goes_on(folder, workers, cli):
    WRITERS["index masks"](drawn(), list)
    given = [*TINY, "--data.root=data", "--trainer.checkpoint_every=100"]
    cli("train", *given, "--out=unbroken").ok()
    late = next(Order(20, 4, 0).passes(12, 4))[2]  # first read for the fourth step
    (path,) = Path("data/train", folder).glob(f"{late}.*")
    shutil.copy(path, "whole.png")
    Path("harm.py").write_text(
        "import lightning, os\nclass Harm(lightning.Callback):\n    def setup(self, *_, **__):\n"
        f"        if not os.path.exists('harmed'):\n            os.truncate({str(path)!r}, 50)\n"
        "        open('harmed', 'w').close()\n"
    )
    done = cli(
        "train",
        *given,
        "--trainer.callbacks=harm.py:Harm",
        f"--data.workers={workers}",
        "--out=run",
    )
    assert done.status and str(path) in done.err and "Traceback" not in done.err
    assert torch.load("run/checkpoints/last.ckpt")["global_step"] == 3
    save(Image.open("whole.png"), path, compress_level=0)  # the same pixels, in other bytes
    cli("train", "--resume=run").ok()
    assert_same_run("run", "unbroken")


def test_a_worker_outlasts_the_jobs_signal_but_not_its_parents():
    others = set(multiprocessing.active_children())
    batches = iter(SceneDataModule(DataOptions(image_size=16, workers=1)).train_dataloader())
    next(batches)
    (worker,) = set(multiprocessing.active_children()) - others
    subprocess.run(["bash", "-c", f"kill -TERM {worker.pid}"], check=True)
    assert len([next(batches) for _ in range(8)]) == 8
    worker.terminate()
    worker.join(60)
    assert worker.exitcode == 0


@pytest.mark.slow
def test_runs_trained_on_other_data_are_other_arms(cli):
    for seed, name in enumerate("ab"):
        WRITERS["index masks"](drawn(seed, {"train": 9, "val": 2}) + drawn(5, {"test": 4}), list)
        Path("data").rename(name)
    for run, (name, seed) in {"a0": ("a", 0), "a1": ("a", 1), "b2": ("b", 2)}.items():
        cli("train", *TINY, f"--data.root={name}", f"--seed={seed}", f"--out={run}").ok()
    cli("compare", "a0", "a1", "b2", "--out=c").ok()
    assert pd.read_csv("c/seeds.csv")["arm"].tolist() == ["a0", "a0", "b2"]
    cli("evaluate", "b2", "--data.root=a", "--out=e/b2").ok()  # its training still differs
    cli("compare", "a0", "a1", "e/b2", "--out=c").ok()
    assert pd.read_csv("c/seeds.csv")["arm"].tolist() == ["a0", "a0", "b2"]


@pytest.mark.slow
def test_predict_gives_each_image_a_name_of_its_own(cli, trained):
    sizes = {"a.jpg": 20, "a.png": 24, "a-2.jpg": 28, "A-1.png": 32}
    for name, side in sizes.items():
        save(np.zeros((side, side, 3), np.uint8), f"in/{name}")
    cli("predict", trained, "in", "--out=out").ok()
    listed = pd.read_csv("out/files.csv").to_numpy()
    found = {
        Path(image).name: Image.open(f"out/{name}_segments.png").width for name, image in listed
    }
    assert found == sizes


@pytest.mark.parametrize(
    ("variables", "is_first"),
    [
        ("TORCHELASTIC_RUN_ID=x RANK=0 WORLD_SIZE=2 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", True),
        ("TORCHELASTIC_RUN_ID=x RANK=1 WORLD_SIZE=2 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", False),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_NTASKS=2 RANK=0", False),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_NTASKS=2 RANK=1", True),
        ("LOCAL_RANK=0 NODE_RANK=0 SLURM_PROCID=1", True),
        ("LOCAL_RANK=0 NODE_RANK=1", False),
    ],
)
def test_the_leader_is_lightnings_first_rank(variables, is_first, monkeypatch):
    from mvba.config.options import TrainerOptions
    from mvba.runtime.hardware import cluster

    for name, value in (text.split("=") for text in variables.split()):
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("SLURM_NTASKS_PER_NODE", "1")
    found = cluster(TrainerOptions(num_nodes=2))
    rank = (
        found.node_rank() + found.local_rank()
        if launch().by == "lightning"
        else found.global_rank()
    )
    assert launch().is_first == (rank == 0) == is_first


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_a_lock_left_by_another_host_is_named_with_the_way_out(cli, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", no_flock)
    lock = Path("s/cells/full-seed0/.lock")
    lock.parent.mkdir(parents=True)
    lock.write_text("4242\nnode17\n")
    cli("train", *TINY, f"--out={lock.parent}").refused("4242 on node17", f"delete {lock}")
    done = cli("study", *TINY, "--study.arms=full", "--seeds=1", "--minutes=0.02", "--out=s")
    assert done.out.count("4242 on node17") == 1
    lock.unlink()
    cli("train", *TINY, f"--out={lock.parent}").ok()
    assert read(lock.parent / "evaluation/meta.json")["step"] == 6
