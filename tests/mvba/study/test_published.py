"""Table 1 beside the paper's, in pieces of limited time, and several cells on a GPU."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from datamodules.options import DataOptions
from mvba.config.options import TrainerOptions
from mvba.config.resolving import resolve
from mvba.nn.variants import VARIANTS
from mvba.runtime.hardware import loader_workers
from mvba.study import launch, published
from tests.support import TINY_RUN


@pytest.fixture
def paper():
    Path("paper/published_scores").mkdir(parents=True)
    for at, name in enumerate(VARIANTS):
        scores = dict.fromkeys(["mse", "psnr", "ssim", "l1"], (at, at + 1))
        pd.DataFrame(scores).to_csv(f"paper/published_scores/{name}.csv", index_label="index")
    losses = {"epoch": [1, 2, 3]} | {n: [at + 0.3, at + 0.2, 0] for at, n in enumerate(VARIANTS)}
    pd.DataFrame(losses).to_csv("paper/published_training_loss.csv", index=False)


@pytest.mark.slow
def test_a_study_in_pieces_stands_beside_the_paper(paper, cli, monkeypatch, forked_cells):
    monkeypatch.setattr(published, "EPOCH", 2)
    study = ["study", "--config=table1", *TINY_RUN, "--study.arms=full", "--seeds=1", "--out=s"]
    cli(*study, "--published=nowhere").refused("--published", "baseline.csv")
    cli(*study, "--minutes=0.001").refused("after 0.001 minutes", "mvba study --out s")
    cli("study", "--out=s", "--published=paper").ok()
    run = Path("s/cells/full-seed0")
    row = pd.read_csv("s/published.csv").set_index("metric").loc["paper_psnr"]
    ours = pd.read_csv(run / "evaluation/per_image.csv")["paper_psnr"].mean()
    assert (row.arm, row.published, row.ours) == ("full", 6.5, pytest.approx(ours))
    losses = pd.read_csv("s/published_loss.csv")
    np.testing.assert_allclose(losses["ours"], pd.read_csv(run / "metrics.csv")["train/loss"])
    assert losses["published"].tolist() == [6.3, 6.2, 0]
    assert "Ours are on other images" in Path("s/report.html").read_text()


@pytest.mark.slow
def test_the_real_files_give_the_papers_figures(shared_data):
    found = published.read_published(shared_data)
    assert found.scores.loc["full", "paper_mse"] == pytest.approx(0.335, abs=5e-4)
    assert found.losses.loc[50, "full"] == pytest.approx(0.322, abs=5e-4)


@pytest.mark.parametrize(
    ("settings", "gigabytes", "jobs"),
    [
        ({}, [], 1),
        ({}, [80], 4),
        ({}, [8], 2),
        ({}, [80, 80], 6),  # as many as the job has cores
        ({"data.image_size": 128}, [80, 80], 2),
        ({"trainer.devices": 2}, [80, 80], 1),
    ],
)
def test_cells_share_a_gpu_if_they_are_small(settings, gigabytes, jobs, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    assert launch.side_by_side([resolve(settings)] * 35, [g * 2**30 for g in gigabytes]) == jobs


def test_workers_follow_the_jobs_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    assert [loader_workers(TrainerOptions(devices=n), DataOptions()) for n in (1, 2, 8)] == [
        5,
        2,
        0,
    ]
