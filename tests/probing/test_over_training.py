"""Binding over training, from the monitor and from a run's checkpoints."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning import LightningModule, Trainer
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

import probing
from datamodules.synthetic.stimuli import Canvas, single_objects
from tests.support import SMALL_PROBE, TINY

pytestmark = pytest.mark.slow
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
QUIET |= {"enable_checkpointing": False, "enable_model_summary": False}


class Learner(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, 8, 5, 2)

    def forward(self, images):
        return self.conv(images)

    def training_step(self, images):
        return self(images).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fitted(monitor, steps, **options):
    trainer = Trainer(max_steps=steps, callbacks=[monitor], **QUIET)
    trainer.fit(Learner(), DataLoader(torch.ones(2, 3, 32, 32)), **options)
    return trainer


def test_the_history_begins_at_step_0_and_survives_a_resume():
    unbroken, first, resumed = (probing.BindingMonitor(2, **SMALL_PROBE) for _ in range(3))
    fitted(unbroken, 4)
    fitted(first, 2).save_checkpoint("half.ckpt")
    fitted(resumed, 4, ckpt_path="half.ckpt")
    assert resumed.history.index.tolist() == [0, 2, 4]
    pd.testing.assert_frame_equal(resumed.history, unbroken.history)


def test_the_monitor_takes_a_users_labels():
    images, labels = single_objects(Canvas(32, ["red", "blue"]), ["colour", "shape"], 72)
    names = [f"{index}.png" for index in range(72)]
    for index, name in enumerate(names):
        Image.fromarray(images[index]).save(name)
    pd.DataFrame({"file": names, **labels}).to_csv("labels.csv", index=False)
    monitor = probing.BindingMonitor(5, labels="labels.csv", image_size=32)
    fitted(monitor, 1)
    expected = probing.probe(Learner(), labels="labels.csv", image_size=32, mlp=False).layers
    share = monitor.history.loc[0, "binding/conv/conjunction_share"]
    assert share == pytest.approx(expected["conjunction_share"][0])


@pytest.mark.rendered
def test_a_runs_checkpoints_give_the_curves_of_its_monitor(cli):
    every = "--trainer.probe_every=3", "--trainer.keep_every=3"
    cli("train", *TINY, *every, "--trainer.max_steps=3", "--out=run").ok()
    cli("train", "--resume=run", "--trainer.max_steps=6").ok()
    key = "binding/what/conjunction_share"
    logged = pd.read_csv("run/metrics.csv", index_col="step")[key].dropna()
    assert logged.index.tolist() == [0, 3, 6]
    assert "Binding over training" in Path("run/evaluation/report.html").read_text()

    options = "--tasks=objects", "--single_images=576", "--mlp=false", "--surrogates=0"
    cli("probe", "--backbone=run/checkpoints", *options, "--out=out").ok()
    curves = pd.read_csv("out/training.csv", index_col="step")
    assert curves[key].to_dict() == pytest.approx(logged.to_dict(), abs=1e-4)
    assert "Binding over training" in Path("out/report.html").read_text()
